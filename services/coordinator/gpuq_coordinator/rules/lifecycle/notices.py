"""What a job's user is told of. A sweep tells of its end once, and of each other event once."""

from gpuq_coordinator.rules.model import outbox
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.jobs import Submission
from gpuq_sdk.contract import events, resumes
from gpuq_sdk.contract.units import format_dollars
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord, NoticeRecord
from gpuq_sdk.v1.worker_service_pb2 import AttemptReport

MAX_REMEMBERED = 20
# A store that is away for a moment is no news.
UNSTORED_SECONDS = 120
NEARLY_SPENT = 0.9
_ENDINGS = {
    pb.JOB_STATE_COMPLETED: "has completed",
    pb.JOB_STATE_FAILED: "has failed",
    pb.JOB_STATE_CANCELLED: "was cancelled",
}


def ended(state: State, now: float, job: JobRecord, submission: Submission) -> None:
    """The message's sender adds what takes reading: the last lines, or a sweep's tally and best run."""
    record = submission.record
    has_failure = record.has_failure or job.state == pb.JOB_STATE_FAILED
    if record.has_failure != (has_failure and bool(submission.unfinished)):
        record.has_failure = not record.has_failure
        state.touch(Table.SUBMISSIONS, record.id)
    if submission.unfinished or not state.receivers:
        return
    notice = NoticeRecord(event=events.FAILED if has_failure else events.ENDED, job_id=record.id)
    if record.count > 1:
        name = record.spec.name if record.spec.name and "{" not in record.spec.name else job.name
        notice.title = f"Jobs {record.id}-{record.id + record.count - 1} ({name}) have ended"
        notice.count = record.count
    else:
        notice.title = f"Job {job.id} ({job.name}) {_ENDINGS[job.state]}"
        notice.body = job.message
    outbox.tell(state, now, job.user, notice)


def observe(state: State, now: float, job: JobRecord, held: AttemptReport) -> None:
    resume = job.attempts[-1].resume
    if resume.verdict == pb.RESUME_VERDICT_STARTED_OVER:
        once(state, now, job, events.STARTED_OVER, "has started over", resumes.describe(resume))
    if held.idle:
        once(state, now, job, events.IDLE, "is idle", held.idle)


def review(state: State, now: float) -> None:
    for job_id, run in state.runs.items() if state.receivers else ():
        run.troubled_since = (run.troubled_since or now) if run.trouble else 0
        if run.trouble and now - run.troubled_since >= UNSTORED_SECONDS:
            once(
                state,
                now,
                state.jobs[job_id],
                events.UNSTORED,
                "cannot store its files",
                run.trouble,
            )


def note_cost(state: State, now: float, job: JobRecord, cost: float) -> None:
    limit = state.spec(job).max_cost
    if limit and cost >= NEARLY_SPENT * limit:
        body = (
            f"Its submit is held shortly before it has cost {format_dollars(limit)}; "
            f"`gpuqctl update {job.id} --max-cost DOLLARS` raises it."
        )
        once(state, now, job, events.BUDGET, "has nearly spent its --max-cost", body, f"{limit}")


def once(
    state: State, now: float, job: JobRecord, event: str, what: str, body: str, occasion: str = ""
) -> None:
    """Tells it once for each `occasion`. For a job that is no part of a sweep, each attempt is one."""
    if not state.receivers.below(job.user):
        return
    record = state.submission(job).record
    mark = f"{event} {occasion or (len(job.attempts) if record.count == 1 else '')}"
    if mark not in record.told:
        record.told.append(mark)
        del record.told[:-MAX_REMEMBERED]
        state.touch(Table.SUBMISSIONS, record.id)
        title = f"Job {job.id} ({job.name}) {what}"
        outbox.tell(
            state, now, job.user, NoticeRecord(event=event, title=title, body=body, job_id=job.id)
        )
