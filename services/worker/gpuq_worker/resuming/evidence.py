"""What the hook has told of one attempt so far. Without the hook, it stays as it was made."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuq_sdk.contract import resumes
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.manifest_pb2 import HookRecord
from gpuq_sdk.v1.worker_service_pb2 import DeclinedWay, TrackedRun
from gpuq_worker.resuming.events import Event, EventFile
from gpuq_worker.resuming.records import TICK_NS, Records, is_fingerprint

# A program may load its data for this long before its first step.
FIRST_STEP_SECONDS = 900
# A save that no step has followed for this long has ended, or else its files are still open.
SAVING_SECONDS = 60
TICK = TICK_NS / 1e9
MAX_HELD = 256
MAX_TEXT = 300
MAX_GPU_NOTES = 3
MAX_READS_AT_END = 16


@dataclass(frozen=True)
class Trial:
    """A way to resume that gpuq has chosen, and that no verdict has cleared yet."""

    how: str
    since: float
    needs_step: bool
    """The job had gone on after this save, so a way after which it takes no step is wrong."""


@dataclass(frozen=True)
class StoredSave:
    """A save of the attempt's own that a checkpoint holds."""

    path: bytes
    number: int | None
    written_ns: int


class Evidence:
    """Only the event loop calls read()."""

    def __init__(self, attempt: int) -> None:
        self._attempt = attempt
        self._file: EventFile | None = None
        self.started_at = 0.0
        self.records = Records()
        self._has_fingerprints = self._may_choose = False
        self.is_stopping = False
        self.trials: dict[str, Trial] = {}
        self.verdict: pb.Resume | None = None
        self.resumed_from: HookRecord | None = None
        self.declined: DeclinedWay | None = None
        self.plan = self.warning = self.aside = ""
        self.is_plan_a_warning = False
        self.tracked: dict[str, TrackedRun] = {}
        self.framework_at = self.training_at = 0.0
        """When the job imported a framework that the hook knows, and when it took its first step."""
        self.listeners: set[int] = set()
        """The processes that will save on request, and have not done so for the last time yet."""
        self.is_answering = False
        self.first_save: StoredSave | None = None
        self.gpu_needs: pb.GpuNeeds | None = None
        """What its PyTorch needs, if the hook has found that the job's GPU lacks that."""
        self.gpu_notes: list[str] = []
        self.is_on_cpu = False
        self._is_stored_whole = False
        self._first_saving_at = math.inf
        self._saving: dict[int, float] = {}
        self._saved_at = 0.0
        self._saves_in_background = False

    def open(self, file: Path, restored: Sequence[HookRecord], *, may_choose: bool) -> None:
        """`restored` are the records that the job is to be checked against."""
        self._file = EventFile(file)
        self._may_choose = may_choose
        self._has_fingerprints = any(map(is_fingerprint, restored))

    def read(self) -> bool:
        """Takes in new events. Returns whether there may be more."""
        if self._file is None:
            return False
        for event in self._file.read():
            self._take(event)
        return self._file.has_more

    def read_to_end(self) -> None:
        for _ in range(MAX_READS_AT_END):
            if not self.read():
                return

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    @property
    def save_ended_at(self) -> float:
        """The job's saves were whole at this time, since it then went on training. 0 if unknown."""
        is_saving = any(time.time() - at < SAVING_SECONDS for at in list(self._saving.values()))
        return 0 if is_saving or self._saves_in_background else self._saved_at

    @property
    def is_on_trial(self) -> bool:
        """What the job writes now may be the work of a wrong guess, and must not become a checkpoint."""
        recent = (
            time.time() - each.since < FIRST_STEP_SECONDS for each in list(self.trials.values())
        )
        return self.declined is not None or any(recent)

    @property
    def is_verdict_awaited(self) -> bool:
        is_early = not self.training_at and time.time() - self.started_at < FIRST_STEP_SECONDS
        return self._has_fingerprints and is_early

    def has_first_save_since(self, moment: float) -> bool:
        """Whether the job has saved since then, while no checkpoint has all of its state yet."""
        return self._saved_at > moment and not self._is_stored_whole

    def note_stored_save(self, save: StoredSave) -> None:
        self.first_save = self.first_save or save
        self._is_stored_whole = not self.is_plan_a_warning

    def is_training_state(self, is_model: bool, written_at: float) -> bool | None:
        """Whether a file that was written then was saved by the training. None if the hook cannot tell."""
        if self.training_at:
            return written_at >= (self.training_at if is_model else self._first_saving_at) - TICK
        is_awaited = self.framework_at and time.time() - self.framework_at < FIRST_STEP_SECONDS
        return False if is_awaited else None

    def _take(self, event: Event) -> None:
        at = min(event.at / 1e9, time.time())
        match event.event:
            case "record" if self.is_stopping and event.series.startswith("end"):
                pass  # A program that ends now has not finished.
            case "record":
                record = HookRecord(id=event.id, series=event.series, at_ns=event.at)
                record.attempt, record.run_seconds = self._attempt, max(at - self.started_at, 0)
                record.data = json.dumps(event.data, separators=(",", ":")).encode()
                self.records.add(record)
            case "trying" if self._may_choose and len(self.trials) < MAX_HELD:
                self.trials.setdefault(event.way, Trial(event.how[:MAX_TEXT], at, event.needs_step))
            case "passed":
                self.trials.pop(event.way, None)
            case "verdict":
                self._take_verdict(event)
            case "declined":
                how = self.trials[event.way].how if event.way in self.trials else ""
                self._decline(event.way, f"{how}, {event.why[:MAX_TEXT]}")
            case "plan":
                self.plan, self.is_plan_a_warning = event.text[:MAX_TEXT], event.is_warning
            case "warning":
                self.warning = event.text[:MAX_TEXT]
            case "aside":
                self.aside = self.aside or event.why[:MAX_TEXT]
            case "tracked" if len(self.tracked) < MAX_HELD:
                run = TrackedRun(owner=event.owner, settings=event.settings, id=event.id)
                self.tracked[event.id] = run
            case "unfit":
                self.gpu_needs = pb.GpuNeeds(
                    cuda_version=event.cuda_version,
                    least_capability=event.least_capability,
                    most_capability=event.most_capability,
                )
            case "on_cpu" | "moved":
                self.is_on_cpu |= event.event == "on_cpu"
                note = event.text[:MAX_TEXT]
                if note not in self.gpu_notes and len(self.gpu_notes) < MAX_GPU_NOTES:
                    self.gpu_notes.append(note)
            case "framework":
                self.framework_at = self.framework_at or at
            case "training":
                self.training_at = self.training_at or at
            case _:
                self._take_saving(event, at)

    def _take_saving(self, event: Event, at: float) -> None:
        match event.event:
            case "saving":
                self._first_saving_at = min(self._first_saving_at, at)
                recent = {pid: t for pid, t in self._saving.items() if at - t < SAVING_SECONDS}
                self._saving = dict(list(recent.items())[-MAX_HELD:]) | {event.pid: at}
            case "saved" | "answered":
                self._saving.pop(event.pid, None)
                self._saved_at = at
            case "unsure":
                self._saves_in_background = True
            case "answering":
                self.is_answering = True
        if event.event == "listening" and event.is_on and len(self.listeners) < MAX_HELD:
            self.listeners.add(event.pid)
        elif event.event in ("listening", "answered"):
            self.listeners.discard(event.pid)

    def _take_verdict(self, event: Event) -> None:
        resume = pb.Resume(
            verdict=pb.ResumeVerdict.Value(f"RESUME_VERDICT_{event.verdict.upper()}"),
            step=event.step,
            how=event.how[:MAX_TEXT],
            missing=event.missing,
            matched=event.matched,
            is_final=event.is_final,
        )
        if event.way and event.missing:
            self._decline(event.way, f"{resume.how}, it lacked its {resumes.listed(event.missing)}")
        self.trials.pop(event.way, None)
        if self.verdict is None or resumes.severity(resume) >= resumes.severity(self.verdict):
            self.verdict = resume
            self.resumed_from = self.records.find(event.fingerprint)

    def _decline(self, way: str, why: str) -> None:
        if self._may_choose and self.declined is None:
            self.declined = DeclinedWay(way=way, why=why)
