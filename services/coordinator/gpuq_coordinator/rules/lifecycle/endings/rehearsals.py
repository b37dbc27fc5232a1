"""--rehearse: one job of a submit is killed after its first save, and the others wait for its verdict.

If that job ends without one, the next job takes its place; see jobs.py.
"""

from gpuq_coordinator.rules.lifecycle import jobs
from gpuq_coordinator.rules.lifecycle.endings.budgets import Failure
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract import resumes
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending

KILLED = "it was killed to rehearse a resume"
STOPPED = "it was stopped, since its rehearsal has failed"


def begins_with(state: State, job: JobRecord, checkpoint: pb.Snapshot) -> bool:
    """Whether the job is to be killed now that this checkpoint has been stored."""
    is_due = _is_rehearser(state, job) and checkpoint.holds_save
    if not is_due or job.rehearsed_attempt or job.stop:
        return False
    job.rehearsed_attempt = len(job.attempts)
    return True


def observe(state: State, now: float, job: JobRecord) -> bool:
    """Lets the other jobs start after a good verdict. Returns True if the attempt is to be stopped."""
    resume = job.attempts[-1].resume
    if not (_is_judged(state, job) and resume.is_final):
        return False
    if resume.verdict in resumes.BAD_VERDICTS:
        return True
    # A job may read its save and then crash on it. Without a check, only its next save rules that out.
    if resume.verdict != pb.RESUME_VERDICT_WHOLE and not job.attempts[-1].saves:
        return False
    jobs.add_note(state, job, f"its rehearsal has passed: {resumes.describe(resume)}")
    jobs.end_rehearsal(state, now, job)
    return False


def failure(state: State, job: JobRecord, ending: Ending) -> Failure | None:
    """Call when an attempt has been closed, unless it was cancelled or has declined its way."""
    if not _is_judged(state, job):
        return None
    resume = job.attempts[-1].resume
    if resume.verdict in resumes.BAD_VERDICTS:
        what = f"it {resumes.describe(resume)}"
    elif ending.outcome == pb.OUTCOME_FAILED and ending.started:
        what = f"it exited with code {ending.exit_code} when it was to resume"
    else:
        return None
    return Failure(
        pb.REASON_REHEARSAL_FAILED,
        f"in its rehearsal {what}; mend that or give --on-resume, or run it all the same with "
        f"`gpuqctl retry {job.id}`",
    )


def fail(state: State, now: float, job: JobRecord, why: Failure) -> None:
    submission = state.submission(job)
    jobs.finish(state, now, job, pb.JOB_STATE_FAILED, why.reason, why.message)
    message = f"the rehearsal of job {job.id} has failed; `gpuqctl status {job.id}` says why"
    for other in [state.jobs[job_id] for job_id in sorted(submission.unfinished)]:
        if other.state == pb.JOB_STATE_QUEUED:
            jobs.finish(state, now, other, pb.JOB_STATE_FAILED, why.reason, message)


def _is_rehearser(state: State, job: JobRecord) -> bool:
    return state.submission(job).record.rehearser == job.id


def _is_judged(state: State, job: JobRecord) -> bool:
    return 0 < job.rehearsed_attempt < len(job.attempts) and _is_rehearser(state, job)
