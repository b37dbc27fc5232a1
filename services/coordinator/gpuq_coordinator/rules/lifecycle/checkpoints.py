"""A job's list of checkpoints: their numbers, which of them are kept, and which is tried first."""

from gpuq_coordinator.rules.lifecycle import dependencies, jobs
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.run_table import Run
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk import features
from gpuq_sdk.checkpoints import find_checkpoint
from gpuq_sdk.v1.job_pb2 import OUTCOME_FAILED, Snapshot
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending, StartingPoint

DEFAULT_KEPT = 3
FAILED_RESUMES_BEFORE_FALLING_BACK = 2


def add(
    state: State, job: JobRecord, snapshot: Snapshot, logs_only: bool, start: StartingPoint
) -> None:
    """Puts a new checkpoint first, gives it its number, and drops those that are too old.

    With `logs_only`, it replaces the newest checkpoint and takes its number, unless that is unread.
    """
    older = [each for each in job.checkpoints if not each.damaged]
    if logs_only and older and not older[0].unread:
        snapshot.number = older.pop(0).number
    else:
        snapshot.number = job.last_checkpoint = job.last_checkpoint + 1
    # An attempt that starts over by mistake must not push out the work that it ignored.
    held = {start.number, job.passed_over_checkpoint, *_awaited_numbers(state, job)}
    room = (state.spec(job).keep_checkpoints or DEFAULT_KEPT) - 1
    recent = {each.number for each in older[:room]}
    _replace(job, [snapshot, *(e for e in older if e.unread or e.number in held | recent)])


def note_start(state: State, job: JobRecord, start: StartingPoint) -> None:
    """Marks a checkpoint that an attempt ignored as unread, so that newer ones never evict it."""
    for checkpoint in job.checkpoints:
        if start.ignored and checkpoint.number == start.number and not checkpoint.unread:
            checkpoint.unread = True
            state.use_features({features.CHECKPOINT_NUMBERS})
            state.save(job)


def put_first(job: JobRecord, number: int) -> None:
    """Makes the next attempt resume from checkpoint `number`. The other checkpoints are kept."""
    chosen = find_checkpoint(job.id, job.checkpoints, number)
    job.failed_resumes = 0
    chosen.damaged = False  # It is worth another try, since the store may have been repaired.
    _replace(job, [chosen, *(each for each in job.checkpoints if each.number != number)])


def judge_resume(state: State, job: JobRecord, ending: Ending) -> None:
    """A checkpoint can be whole and still unusable. After two failures on it, the one before is
    tried.
    """
    if ending.outcome != OUTCOME_FAILED or not ending.read_checkpoint:
        return
    points = snapshots.resume_points(job)
    if state.runs[job.id].has_saved or not points:
        return
    job.failed_resumes += 1
    earlier = max((each.number for each in points if each.number < points[0].number), default=0)
    if job.failed_resumes >= FAILED_RESUMES_BEFORE_FALLING_BACK and earlier:
        suspect = points[0].number
        job.passed_over_checkpoint = max(job.passed_over_checkpoint, suspect)
        put_first(job, earlier)
        jobs.add_note(
            job,
            f"two attempts read checkpoint {suspect} and failed without saving, so the next takes "
            f"checkpoint {earlier}; `gpuqctl retry {job.id} --checkpoint {suspect}` goes back",
        )


def borrow(state: State, job: JobRecord) -> None:
    """Keeps the checkpoints of a --resume-from job in the store until the new attempt has restored
    one.
    """
    source = snapshots.resume_source(state, job, state.spec(job))
    if source is not job:
        run, chosen = state.runs[job.id], [each for _, each in snapshots.restores_of(state, job)]
        run.borrowed_from, run.borrowed = source.id, [*JobRecord(checkpoints=chosen).checkpoints]


def give_back(state: State, run: Run) -> None:
    """The attempt no longer needs the checkpoints that it borrowed."""
    if run.borrowed_from:
        state.changes.jobs_to_collect.add(run.borrowed_from)
        run.borrowed_from, run.borrowed = 0, []


def _awaited_numbers(state: State, job: JobRecord) -> list[int]:
    """The numbers of this job's checkpoints that unfinished jobs have asked to resume from."""
    specs = (each.record.spec for each in dependencies.submissions_naming(state, job.id))
    return [spec.resume_checkpoint for spec in specs if spec.resume_from == job.id]


def _replace(job: JobRecord, checkpoints: list[Snapshot]) -> None:
    copies = JobRecord(checkpoints=checkpoints).checkpoints
    del job.checkpoints[:]
    job.checkpoints.extend(copies)
