"""A job, with its attempts and its checkpoints."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from gpuq_sdk.contract import resumes
from gpuq_sdk.contract.holdings import cost_of
from gpuq_sdk.contract.members import members_of
from gpuq_sdk.contract.options import set_in
from gpuq_sdk.contract.units import plural
from gpuq_sdk.models.wire import OpenEnum, name_of, optional, time_of
from gpuq_sdk.v1 import job_pb2 as pb


class JobState(OpenEnum):
    """Where a job is in its life. Only a retry takes it out of a final state."""

    QUEUED = "QUEUED"
    PENDING_REVIEW = "PENDING_REVIEW"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"

    @property
    def final(self) -> bool:
        return self in (JobState.COMPLETED, JobState.FAILED, JobState.CANCELLED)


class Outcome(OpenEnum):
    """How an attempt ended."""

    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED_OUT"
    CANCELLED = "CANCELLED"
    LOST = "LOST"
    INTERRUPTED = "INTERRUPTED"
    REJECTED = "REJECTED"


@dataclass(frozen=True)
class Member:
    """The workers that an attempt has on one node."""

    rank: int
    worker: str
    partners: list[str]


@dataclass(frozen=True)
class Resume:
    """The check of an attempt's training state against the save that it was to go on from."""

    verdict: str
    """One of "whole", "partial", "started_over" or "unchecked"."""
    step: int | None
    how: str
    missing: list[str]
    """Of "weights", "optimizer", "learning rate" and "step count", those that differed."""
    sentence: str = field(default="", metadata={"json": False})

    @classmethod
    def of(cls, resume: pb.Resume) -> "Resume":
        verdict = (name_of(pb.ResumeVerdict, resume.verdict, "RESUME_VERDICT_") or "").lower()
        step = optional(resume, "step")
        return cls(verdict, step, resume.how, list(resume.missing), resumes.describe(resume))


@dataclass(frozen=True)
class Attempt:
    """One run of a job. `worker` and `partners` are those of rank 0."""

    number: int
    worker: str
    partners: list[str]
    outcome: Outcome | None
    exit_code: int | None
    signal: int | None
    message: str
    refused_writes: int
    started_at: datetime | None
    finished_at: datetime | None
    last_output_at: datetime | None = None
    entered_by: dict[str, int] = field(default_factory=dict)
    """How often each user has connected with exec, forward or ssh."""
    members: list[Member] = field(default_factory=list)
    first_rank: int | None = None
    """Of an attempt on several nodes that did not complete, the rank that went first."""
    lost_seconds: float = 0
    """The time from `unsaved_since` until it gave up its GPUs, and the next attempt's preparation."""
    unsaved_since: datetime | None = None
    """Its work from then on was not kept. It is set only if the attempt was lost or requeued."""
    waited_seconds: float = 0
    """How long the job then had no GPU. It is 0 until that wait is over."""
    gpu_seconds: float = 0
    cost: float = 0
    """In dollars, with its traffic. This and `gpu_seconds` are 0 until the attempt has ended."""
    resume: Resume | None = None
    """None for a first attempt that was given no checkpoint, and while the verdict is awaited."""
    stored: pb.Attempt = field(default_factory=pb.Attempt, repr=False, metadata={"json": False})
    """The message that it was made from."""

    @property
    def ending(self) -> str:
        """How it ended, such as "FAILED, rc=1" or "LOST: node2-gpu0 was silent for 15s"."""
        text = f"{self.outcome or 'open'}"
        if self.exit_code is not None:
            text += f", rc={self.exit_code}"
        if self.signal and "signal" not in self.message:
            text += f" (signal {self.signal})"
        if self.message:
            text += f": {self.message}"
        if self.first_rank is not None:
            text += f"; rank {self.first_rank} went first"
        if self.refused_writes:
            text += f"; {plural(self.refused_writes, 'late write')} refused"
        return text

    @classmethod
    def of(cls, attempt: pb.Attempt) -> "Attempt":
        outcome = name_of(pb.Outcome, attempt.outcome, "OUTCOME_")
        return cls(
            number=attempt.number,
            worker=attempt.worker,
            partners=list(attempt.partners),
            outcome=Outcome(outcome) if outcome else None,
            exit_code=optional(attempt, "exit_code"),
            signal=attempt.signal or None,
            message=attempt.message,
            refused_writes=attempt.refused_writes,
            started_at=time_of(attempt, "started_at"),
            finished_at=time_of(attempt, "finished_at"),
            last_output_at=time_of(attempt, "last_output_at"),
            entered_by=dict(sorted(attempt.entered_by.items())),
            members=[
                Member(rank, each.worker, list(each.partners))
                for rank, each in enumerate(members_of(attempt))
            ],
            first_rank=optional(attempt, "first_rank"),
            lost_seconds=round(attempt.lost_seconds, 3),
            unsaved_since=time_of(attempt, "unsaved_since"),
            waited_seconds=round(attempt.waited_seconds, 3),
            resume=Resume.of(attempt.resume) if attempt.HasField("resume") else None,
            stored=attempt,
            gpu_seconds=round(sum(each.gpus * each.seconds for each in attempt.shares), 3),
            cost=cost_of(attempt) if attempt.outcome else 0,
        )


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint or a result."""

    attempt: int
    created_at: datetime | None
    files: int
    bytes: int
    uploaded_bytes: int
    open_files: int
    damaged: bool
    number: int | None = None
    """A checkpoint's number in its job, for `fetch` and `retry`."""
    unread: bool = False
    """Whether an attempt started from this checkpoint but never read it. If so, it is kept."""

    @classmethod
    def of(cls, each: pb.Snapshot) -> "Snapshot":
        created_at = time_of(each, "created_at")
        sizes = (each.files, each.bytes, each.uploaded_bytes, each.open_files)
        return cls(each.attempt, created_at, *sizes, each.damaged, each.number or None, each.unread)


@dataclass(frozen=True)
class Export:
    """The copy of a job's result in its user's bucket."""

    url: str
    state: str
    """One of "pending", "failing" or "done"."""
    message: str

    @classmethod
    def of(cls, export: pb.Export) -> "Export":
        state = (name_of(pb.ExportState, export.state, "EXPORT_STATE_") or "").lower()
        return cls(export.url, state, export.message)

    @property
    def trouble(self) -> str:
        is_failing = self.state == "failing"
        return f"its export fails, and is tried again: {self.message}" if is_failing else ""


@dataclass(frozen=True)
class Job:
    """A job as it was at one moment."""

    id: int
    name: str
    user: str
    params: dict[str, str]
    state: JobState
    reason: str | None
    message: str
    worker: str | None
    """Where it runs, or where it ended."""
    attempt: int | None
    exit_code: int | None
    submitted_at: datetime | None
    started_at: datetime | None
    """When its first attempt began."""
    finished_at: datetime | None
    attempts: list[Attempt]
    checkpoint: Snapshot | None
    """The checkpoint that the job would resume from."""
    checkpoints: list[Snapshot]
    result: Snapshot | None
    notes: list[str]
    spec: pb.JobSpec | None = field(default=None, metadata={"json": False})
    """Only Client.get, Client.reviews, dry runs, and Client.jobs with `with_specs` fill this in."""
    last_output_at: datetime | None = None
    """When its last attempt last printed."""
    command: list[str] | None = None
    """The command, starting with the script's name if there is one.

    This field, `git_commit` and `options` are set only when `spec` is.
    """
    git_commit: str | None = None
    options: dict[str, Any] | None = None
    """The options that are set, by their names in the SDK. Secrets have no values."""
    kept_until: datetime | None = None
    """Until when a failed job's folder is open to exec. Only Client.get and Client.watch tell."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The last value of each metric."""
    shared: bool = False
    """Every user may read its files and its log."""
    redacted: bool = False
    """It is another user's, so this has only what every user may see."""
    stored_bytes: int = 0
    """What its checkpoints and its result take in the store."""
    has_unstored_files: bool = False
    """Its node has files that could not be stored. Only Client.get and Client.watch tell."""
    result_is_unstored: bool = False
    """Its result is among those files, so a fetch brings it from the node."""
    resumes: str = ""
    """How it would resume. Empty until it has saved."""
    export: Export | None = None
    readings: dict[str, float] = field(default_factory=dict)
    """The last value of each series that gpuq measures itself, such as gpu/utilization."""

    @property
    def was_stopped_early(self) -> bool:
        return self.reason == "STOPPED_EARLY"

    @property
    def is_settled(self) -> bool:
        """It has ended, and so has the first try at its export."""
        is_exporting = self.export is not None and self.export.state == "pending"
        return self.state.final and not (is_exporting and self.state is JobState.COMPLETED)

    @classmethod
    def of(cls, job: pb.Job) -> "Job":
        state = JobState(name_of(pb.JobState, job.state, "JOB_STATE_") or "0")
        attempts = [Attempt.of(attempt) for attempt in job.attempts]
        checkpoints = [Snapshot.of(checkpoint) for checkpoint in job.checkpoints]
        last = attempts[-1] if attempts and state is not JobState.QUEUED else None
        spec = optional(job, "spec")
        return cls(
            id=job.id,
            name=job.name,
            user=job.user,
            params=dict(sorted(job.params.items())),
            state=state,
            reason=name_of(pb.Reason, job.reason, "REASON_"),
            message=job.message,
            worker=last.worker if last else None,
            attempt=len(attempts) or None,
            exit_code=last.exit_code if last else None,
            submitted_at=time_of(job, "submitted_at"),
            started_at=attempts[0].started_at if attempts else None,
            finished_at=time_of(job, "finished_at"),
            attempts=attempts,
            checkpoint=next((each for each in checkpoints if not each.damaged), None),
            checkpoints=checkpoints,
            result=Snapshot.of(job.result) if job.HasField("result") else None,
            notes=list(job.notes),
            spec=spec,
            last_output_at=attempts[-1].last_output_at if attempts else None,
            command=command_of(spec) if spec and not job.redacted else None,
            git_commit=job.spec.git_commit or None,
            options=set_in(spec) if spec else None,
            kept_until=time_of(job, "kept_until"),
            metrics=dict(sorted(job.metrics.items())),
            shared=job.shared,
            redacted=job.redacted,
            stored_bytes=job.stored_bytes,
            result_is_unstored=job.result_is_unstored,
            has_unstored_files=bool(job.unstored_ranks),
            resumes=job.resumes,
            readings=dict(sorted(job.readings.items())),
            export=Export.of(job.export) if job.HasField("export") else None,
        )


def command_of(spec: pb.JobSpec) -> list[str]:
    return [spec.script.name, *spec.command] if spec.HasField("script") else list(spec.command)
