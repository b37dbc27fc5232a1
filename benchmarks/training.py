"""Submits trainer.py, reads its trace, and splits the time that a move between nodes took."""

import json
import re
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from tests.rig import Rig

TRAINER = Path(__file__).with_name("trainer.py")
Event = SimpleNamespace


@dataclass
class Move:
    """Seconds, in the order in which they passed. Work that was done ahead costs none of them."""

    wait: float
    """From the fault, or the job's exit, until the next attempt was opened."""
    download: float
    environment: float
    """What remained of the preparation once the checkpoint and the inputs had arrived."""
    start: float
    """From the program's first line until it had loaded its checkpoint."""
    again: float
    """The steps that were done a second time."""

    @property
    def to_program(self) -> float:
        return self.wait + self.download + self.environment

    def __str__(self) -> str:
        return ", ".join(f"{name} {seconds:.1f} s" for name, seconds in vars(self).items())


class Training:
    """Runs of one configuration of the trainer."""

    def __init__(self, rig: Rig, **flags: float) -> None:
        self._rig, self._trace = rig, rig.flag("trace")
        self.arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        self._trace.touch()

    def submit(self, *arguments: str, **options: object) -> int:
        # A job with requirements does not see the node's packages, and PyTorch is one of those.
        variables = {"PYTHONPATH": sysconfig.get_path("purelib")}
        return self._rig.client.submit(
            [f"--trace={self._trace}", *self.arguments, *arguments],
            script=TRAINER,
            env=variables,
            **options,
        ).id

    def events(self, kind: str, job: int = 0, attempt: int = 0) -> list[Event]:
        lines = self._trace.read_text().split("\n")[:-1]
        found = (Event(**json.loads(line)) for line in lines)
        return [
            each
            for each in found
            if each.event == kind
            and job in (0, int(each.job_id))
            and attempt in (0, int(each.attempt))
        ]

    def split(self, job: int, attempt: int, since: float) -> Move:
        """The move to this attempt, after a fault or an exit at the time `since`."""
        opened = self._rig.job(job).attempts[attempt - 1]
        (program,), (ready,) = (self.events(kind, job, attempt) for kind in ("program", "ready"))
        log = self._rig.log(opened.worker)
        said = re.findall(rf"job {job}, attempt {attempt} was .* inputs took ([\d.]+) s", log)
        preparation = program.at - opened.started_at.timestamp()
        download = float(said[0]) if said else preparation
        before = self.events("step", job, attempt - 1)
        again = sum(e.at - e.began for e in before if e.step > ready.step and e.at <= since)
        wait = opened.started_at.timestamp() - since
        return Move(wait, download, preparation - download, ready.at - program.at, again)

    def check_result(self, job: int, *arguments: str) -> None:
        """Fails unless the job's weights are those of a run that was never interrupted."""
        last = self.events("exit", job)[-1]
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "output").mkdir()
            never_saving = [f"--steps={last.step}", "--step-seconds=0", "--save-every=1000000"]
            command = [sys.executable, TRAINER, "--trace=trace", *self.arguments, *arguments]
            subprocess.run([*command, *never_saving], cwd=folder, check=True)
            undisturbed = json.loads((Path(folder) / "trace").read_text().splitlines()[-1])
        assert last.weights == undisturbed["weights"], f"job {job} has other weights"
