"""A job's list of checkpoints: their numbers, which of them are kept, and which is tried first."""

import re
from copy import deepcopy

from gpuq_coordinator.rules.lifecycle import dependencies, jobs
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.runs import Run
from gpuq_sdk.contract.checkpoints import find_checkpoint
from gpuq_sdk.v1.job_pb2 import JOB_STATE_COMPLETED, OUTCOME_FAILED, JobSpec, Snapshot
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_REDONE, VERDICT_RESULTS, VERDICT_SAVED, Verdict
from gpuq_sdk.v1.worker_service_pb2 import Ending, StartingPoint

NEW_SAVE = (VERDICT_SAVED, VERDICT_REDONE)
"""Such a checkpoint gets a number of its own. Any other takes the place of the newest."""
PROGRESS = (VERDICT_SAVED, VERDICT_RESULTS)
"""Such a checkpoint resets the job's count of losses."""
DEFAULT_KEPT = 3
MAX_UNREAD = MAX_SPARE = 3
FAILED_RESUMES_BEFORE_FALLING_BACK = 2


def add(
    state: State,
    job: JobRecord,
    snapshot: Snapshot,
    verdict: Verdict.ValueType,
    start: StartingPoint,
) -> None:
    """Puts a new checkpoint first, gives it its number, and drops those that are too old.

    Without a new save, it replaces the newest checkpoint and takes its number, unless that is unread
    or may still turn out to be.
    """
    newest = next(iter(snapshots.resume_points(job)), None)
    if newest and newest.attempt != snapshot.attempt and state.spec(job).start_over:
        note_start(state, job, StartingPoint(number=newest.number, ignored=True))
    older = snapshots.resume_points(job)
    is_built_on = older and not older[0].unread and older[0].number != start.number
    if is_built_on and verdict not in NEW_SAVE:
        snapshot.number = older.pop(0).number
    else:
        snapshot.number = job.last_checkpoint = job.last_checkpoint + 1
    # An attempt that starts over by mistake must not push out the work that it ignored.
    held = {start.number, job.passed_over_checkpoint, *_awaited_numbers(state, job)}
    room = (state.spec(job).keep_checkpoints or DEFAULT_KEPT) - 1
    recent = {each.number for each in older[:room]}
    _replace(job, [snapshot, *(e for e in older if e.unread or e.number in held | recent)])


def note_start(state: State, job: JobRecord, start: StartingPoint) -> None:
    """Marks a checkpoint that an attempt ignored as unread, so that newer ones do not evict it.

    Of too many, the first is spared, with those that took longest to make.
    """
    if not start.ignored:
        return
    state.runs[job.id].ignored_checkpoint = start.number
    chosen = next((each for each in job.checkpoints if each.number == start.number), None)
    if chosen is None or chosen.unread:
        return
    others = sorted((each for each in job.checkpoints if each.unread), key=lambda each: each.number)
    if len(others) >= MAX_UNREAD:
        min(others[1:], key=lambda each: each.run_seconds).unread = False
    chosen.unread = True
    state.save(job)


def undo_false_start(state: State, job: JobRecord) -> None:
    """Call when an attempt ends without success. If it started over and has far less to show than
    the checkpoint that it ignored, that is again what a fetch brings and the job resumes from.
    """
    number = state.runs[job.id].ignored_checkpoint
    ignored = next((each for each in snapshots.resume_points(job) if each.number == number), None)
    if ignored is None:
        return
    if not job.result_is_earlier and 2 * job.result.bytes < ignored.bytes:
        keep_as_spare(state, job, job.result)
        snapshots.drop_result(state, job)
    if 2 * job.checkpoints[0].bytes < ignored.bytes:
        put_first(job, number)


def keep_as_spare(state: State, job: JobRecord, result: Snapshot) -> None:
    """Call for an attempt's result that gives way to a larger snapshot, since size is only a hint."""
    if not result.id or any(
        each.id == result.id for each in (*job.checkpoints, *job.spare_results)
    ):
        return
    spare = deepcopy(result)
    spare.number = job.last_checkpoint = job.last_checkpoint + 1
    job.spare_results.insert(0, spare)
    del job.spare_results[MAX_SPARE:]
    jobs.add_note(
        state,
        job,
        f"attempt {spare.attempt} left much less than an earlier one, whose files a fetch brings; "
        f"`gpuqctl fetch {job.id} --checkpoint {spare.number}` brings its own",
    )


def should_run_clean(job: JobRecord, spec: JobSpec, ending: Ending) -> bool:
    """Whether an attempt that has failed on its restored files gets another without them.

    A job that has read its save can resume, so its retries come first. If it had already failed
    when it wrote that save, the restored files are not the cause.
    """
    if not ending.failed_on_restored_files or ending.outcome != OUTCOME_FAILED or spec.no_requeue:
        return False
    if not ending.read_checkpoint:
        return True
    saver = job.attempts[-1].resumed_from.attempt
    had_failed = saver and job.attempts[saver - 1].outcome == OUTCOME_FAILED
    return job.failures >= spec.retries and not had_failed


def drop_all(state: State, job: JobRecord) -> None:
    """Drops a finished job's checkpoints, and keeps what a fetch would bring as its result.

    A job that did not complete may have ended in the middle of a save, so its best checkpoint stays.
    """
    is_torn = job.state != JOB_STATE_COMPLETED and job.HasField("result")
    spared = [e for e in snapshots.resume_points(job)[:1] if is_torn and e.id != job.result.id]
    if (output := snapshots.output_of(job)) is not None:
        job.result.CopyFrom(deepcopy(output))
        job.result.number = 0
        job.result.unread = False
    _replace(job, spared)
    del job.spare_results[:]
    job.notes[:] = [note for note in job.notes if not re.search("heckpoint [0-9]", note)]
    state.changes.jobs_to_collect.add(job.id)
    state.save(job)


def put_first(job: JobRecord, number: int) -> None:
    """Makes the next attempt resume from checkpoint `number`. The other checkpoints are kept."""
    chosen = find_checkpoint(job.id, job.checkpoints, number)
    job.failed_resumes = 0
    chosen.damaged = False  # It is worth another try, since the store may have been repaired.
    _replace(job, [chosen, *(each for each in job.checkpoints if each.number != number)])


def judge_resume(state: State, job: JobRecord, ending: Ending) -> None:
    """A checkpoint can be whole and still unusable. After two failures on it, the one before is tried."""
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
            state,
            job,
            f"two attempts read checkpoint {suspect} and failed without saving, so the next takes "
            f"checkpoint {earlier}; `gpuqctl retry {job.id} --checkpoint {suspect}` goes back",
        )


def borrow(state: State, job: JobRecord) -> None:
    """Keeps the checkpoints of a --resume-from job in the store until the new attempt has restored one."""
    source = snapshots.resume_source(state, job, state.spec(job))
    if source is not job:
        run = state.runs[job.id]
        run.borrowed = [deepcopy(each) for _, each in snapshots.restores_of(state, job)]
        run.borrowed_from = source.id


def give_back(state: State, run: Run) -> None:
    """The attempt no longer needs the checkpoints that it borrowed."""
    if run.borrowed_from:
        state.changes.jobs_to_collect.add(run.borrowed_from)
        run.borrowed_from = 0
        run.borrowed = []


def _awaited_numbers(state: State, job: JobRecord) -> list[int]:
    """The numbers of this job's checkpoints that unfinished jobs have asked to resume from."""
    specs = (each.record.spec for each in dependencies.submissions_naming(state, job.id))
    return [spec.resume_checkpoint for spec in specs if spec.resume_from == job.id]


def _replace(job: JobRecord, checkpoints: list[Snapshot]) -> None:
    copies = JobRecord(checkpoints=checkpoints).checkpoints
    del job.checkpoints[:]
    job.checkpoints.extend(copies)
