"""Real frameworks under the hook. The programs in projects/ know nothing of gpuq."""

from pathlib import Path

import pytest

from tests.rig import until

PROJECTS = Path(__file__).with_name("projects")
# No framework may reach the network, or report home.
OFFLINE = {
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "KERAS_BACKEND": "torch",
}


class Lab:
    """A cluster with one node."""

    def __init__(self, rig):
        self.rig = rig
        homes = (
            "YOLO_CONFIG_DIR",
            "KERAS_HOME",
            "MPLCONFIGDIR",
            "WANDB_CACHE_DIR",
            "WANDB_CONFIG_DIR",
        )
        (rig.folder / "settings").mkdir()
        self._held = rig.flag("held")  # See projects/pace.py.
        settings = dict.fromkeys(homes, str(rig.folder / "settings"))
        rig.add_worker("a", env=OFFLINE | settings | {"HELD_BY": str(self._held)})

    def submit(self, line, **options):
        command = line.split() if isinstance(line, str) else line
        options = {"workdir": PROJECTS, "checkpoint_every": 1, **options}
        return self.rig.client.submit(command, **options).id

    def rehearse(self, line, **options):
        """Returns the job once its first attempt has been stopped."""
        self._held.touch()
        job = self.submit(line, rehearse=True, **options)
        self.until(job, lambda found: found.attempt > 1)
        self._held.unlink()
        return job

    def until(self, job, condition):
        def holds():
            found = self.rig.job(job)
            is_met = condition(found)
            assert is_met or not found.state.final, self.rig.output(job)
            return is_met

        return until(holds, 200)

    def lose_node_after(self, job, file):
        """Kills the worker once the job's checkpoint has a file with this in its path."""

        def is_stored(found):
            return found.checkpoint and any(file in each for each in self.rig.client.files(job))

        self._held.touch()
        self.until(job, is_stored)
        self.lose_node()

    def lose_node(self):
        self.rig.kill("a")
        self.rig.start("a")

    def end(self, job):
        self._held.unlink(missing_ok=True)
        ended = self.rig.client.wait(job, timeout=300)
        assert ended.state == "COMPLETED", (ended.message, self.rig.output(job))
        return ended


def verdicts(job):
    return [each.resume and (each.resume.verdict, *each.resume.missing) for each in job.attempts]


@pytest.fixture
def lab(rig):
    return Lab(rig)
