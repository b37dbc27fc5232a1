"""What a job's record keeps about resuming: each attempt's verdict, and what the next one must know."""

from gpuq_coordinator.rules.lifecycle import checkpoints
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract import resumes
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.worker_service_pb2 import AttemptReport, Ending

MAX_TEXT = 400
MAX_DECLINED = 20
MAX_TRACKED = 200
MAX_TRACKED_BYTES = 200


def observe(state: State, job: JobRecord, held: AttemptReport) -> None:
    """Rank 0 speaks for the attempt, unless another rank has found more at fault."""
    attempt = job.attempts[-1]
    run = state.runs[job.id]
    if held.HasField("resume"):
        run.members[held.fence.rank].resume = _bounded(held.resume)
    if (own := run.members[0].resume) is not None:
        others = (each.resume for each in run.members[1:] if each.resume is not None)
        bad = [each for each in others if each.verdict in resumes.BAD_VERDICTS]
        if (worst := max([own, *bad], key=resumes.severity)) != attempt.resume:
            attempt.resume.CopyFrom(worst)
            state.save(job)
    if not held.fence.rank and held.resumes[:MAX_TEXT] not in ("", job.resumes):
        job.resumes = held.resumes[:MAX_TEXT]
        state.save(job)
    if not held.fence.rank and held.resumes:
        job.can_resume = held.can_resume
    known = {each.id for each in job.tracked} if held.tracked else set()
    for tracked in held.tracked[:MAX_TRACKED]:
        has_room = len(job.tracked) < MAX_TRACKED and tracked.ByteSize() <= MAX_TRACKED_BYTES
        if tracked.id not in known and has_room:
            job.tracked.append(tracked)
            state.save(job)


def close(job: JobRecord, ending: Ending) -> bool:
    """Returns whether the attempt has declined its way to resume, so that the next is tried for free."""
    attempt = job.attempts[-1]
    if attempt.number > 1 and ending.started and not attempt.HasField("resume"):
        attempt.resume.verdict = pb.RESUME_VERDICT_UNCHECKED
        attempt.resume.how = "it ended before anything could be compared"
    if not ending.HasField("declined"):
        if (
            attempt.saves
        ):  # The fault may have been the save's, so a new one gives every way another try.
            del job.declined[:]
        return False
    said = ending.declined
    if any(each.way == said.way[:MAX_TEXT] for each in job.declined):
        return False
    job.declined.add(way=said.way[:MAX_TEXT], why=said.why[:MAX_TEXT])
    del job.declined[:-MAX_DECLINED]
    if any(each.number == said.checkpoint for each in job.checkpoints):
        checkpoints.put_first(job, said.checkpoint)
    return True


def reset(job: JobRecord, *, fresh: bool) -> None:
    """A retry gives every way another try, since the cause may have been mended."""
    del job.declined[:]
    if fresh:
        del job.tracked[:]


def _bounded(resume: pb.Resume) -> pb.Resume:
    found = pb.Resume(verdict=resume.verdict, how=resume.how[:MAX_TEXT], is_final=resume.is_final)
    found.missing.extend(part[:20] for part in resume.missing[:4])
    found.matched.extend(part[:20] for part in resume.matched[:3])
    if resume.HasField("step"):
        found.step = resume.step
    return found
