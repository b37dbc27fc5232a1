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
        rig.add_worker("a", env=OFFLINE | dict.fromkeys(homes, str(rig.folder / "settings")))

    def submit(self, line, **options):
        command = line.split() if isinstance(line, str) else line
        options = {"workdir": PROJECTS, "checkpoint_every": 1, **options}
        return self.rig.client.submit(command, **options).id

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

        self.until(job, is_stored)
        self.lose_node()

    def lose_node(self):
        self.rig.kill("a")
        self.rig.start("a")

    def end(self, job):
        ended = self.rig.client.wait(job, timeout=300)
        assert ended.state == "COMPLETED", (ended.message, self.rig.output(job))
        return ended


def verdicts(job):
    return [each.resume and (each.resume.verdict, *each.resume.missing) for each in job.attempts]


@pytest.fixture
def lab(rig):
    return Lab(rig)
