"""Jobs as callers see them."""

from collections.abc import Iterable

from gpuq_coordinator.rules.lifecycle import dependencies, halving
from gpuq_coordinator.rules.lifecycle.endings import kept, unstored
from gpuq_coordinator.rules.lifecycle.jobs import MAX_NOTES
from gpuq_coordinator.rules.model import snapshots, specs
from gpuq_coordinator.rules.model.records import Caller, Table, set_time
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import access, privacy, reasons
from gpuq_sdk.contract.units import format_dollars, format_duration
from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord


def as_stored(job: JobRecord) -> pb.Job:
    """All that the record alone tells, which for a finished job is everything."""
    view = pb.Job(id=job.id, name=job.name, user=job.user, state=job.state, shared=job.is_shared)
    set_time(view.submitted_at, job.submitted_at)
    params = job.params
    for key in params:
        view.params[key] = params[key]
    if job.HasField("export"):
        view.export.CopyFrom(job.export)
    if job.attempts:
        view.attempts.extend(job.attempts)
        view.checkpoints.extend(job.checkpoints)
        view.spare_results.extend(job.spare_results)
        view.notes.extend([*job.notes, *job.attempt_notes])
        view.readings.MergeFrom(job.readings)
        view.resumes = job.resumes
        view.stored_bytes = job.stored_bytes
        view.metrics.MergeFrom(job.metrics)
        # While a later attempt is under way, its checkpoints are what a fetch should bring.
        if job.HasField("result") and (job.finished_at or not job.result_is_earlier):
            view.result.CopyFrom(job.result)
    if job.finished_at:
        set_time(view.finished_at, job.finished_at)
        view.reason = job.reason
        view.message = job.message
    return view


def with_reasons(state: State, now: float, records: Iterable[JobRecord]) -> list[pb.Job]:
    """These jobs, each with the reason why it waits or has failed."""
    memo = reasons.Memo()
    described = []
    for job in records:
        view = as_stored(job)
        view.reason, view.message = reasons.explain(state, now, job, memo)
        if run := state.runs.get(job.id):
            warnings = [each for member in run.members for each in member.warnings]
            view.notes.extend(each for each in warnings[:MAX_NOTES] if each not in job.notes)
            view.notes.extend(_about_interval(state, job))
            view.metrics.update(run.metrics)
            view.readings.update(run.readings)
            if lacking := halving.lacking_metric(state.spec(job), job, run):
                view.notes.append(lacking)
            if run.last_output_at:
                set_time(view.attempts[-1].last_output_at, run.last_output_at)
        elif job.finished_at:
            view.unstored_ranks.extend(unstored.holders(state, job))
            view.result_is_unstored = job.result_is_unstored and bool(view.unstored_ranks)
            if kept_until := kept.until(state, now, job):
                set_time(view.kept_until, kept_until)
        described.append(view)
    return described


def _about_interval(state: State, job: JobRecord) -> list[str]:
    seconds = state.supplier.checkpoint_seconds(job)
    is_auto = not state.spec(job).HasField("checkpoint_every_seconds")
    if not is_auto or seconds < 2 * specs.DEFAULT_CHECKPOINT_EVERY:
        return []
    cost = format_dollars(state.supplier.checkpoint_cost(job))
    return [
        f"a checkpoint costs {cost} in traffic, so one is taken every {format_duration(seconds)}"
    ]


def job_by_id(state: State, now: float, job_id: int, *, with_spec: bool = False) -> pb.Job:
    job = state.job(job_id)
    (view,) = with_reasons(state, now, [job])
    if with_spec:
        view.spec.CopyFrom(_public_spec(job, state.submission(job).record))
        if (workdir := snapshots.workdir_of(state, job)[1]).id:
            view.workdir.CopyFrom(workdir)
    return view


def add_specs(state: State, now: float, page: list[pb.Job], most_bytes: int) -> list[pb.Job]:
    """Adds their specs, without scripts and requirements, to as many listed jobs as fit in `most_bytes`."""
    state.recall(Table.JOBS, (view.id for view in page))
    records = {view.id: state.jobs[view.id] for view in page if view.id in state.jobs}
    state.recall(Table.SUBMISSIONS, (job.submission_id for job in records.values()))
    for count, view in enumerate(page, 1):
        if job := records.get(view.id):  # A job that was removed since it was listed gets no spec.
            view.spec.CopyFrom(_public_spec(job, state.submission(job).record))
            view.spec.requirements = view.spec.requirements and "..."
            if view.spec.HasField("script"):
                view.spec.script.content = b""
        if (most_bytes := most_bytes - view.spec.ByteSize()) < 0:
            return page[:count]
    return page


def state_name(job: JobRecord) -> str:
    return pb.JobState.Name(job.state).removeprefix("JOB_STATE_")


def job_counts(state: State, now: float) -> dict[str, int]:
    """Unfinished jobs by state."""
    return {
        "QUEUED": len(state.jobs.unfinished) - len(state.runs),
        "PENDING_REVIEW": len(state.runs.in_review),
        "RUNNING": len(state.runs) - len(state.runs.in_review),
    }


def preview(job: JobRecord, submission: SubmissionRecord) -> pb.Job:
    """A job that a dry run would make. Scripts are left out: a sweep would repeat them."""
    view = as_stored(job)
    view.id = 0
    spec = specs.resolve(job, submission)
    view.spec.command.extend(spec.command)
    if spec.HasField("script"):
        view.spec.script.name = spec.script.name
    return view


def _public_spec(job: JobRecord, submission: SubmissionRecord) -> pb.JobSpec:
    spec = specs.resolve(job, submission)
    spec.secrets.update(dict.fromkeys(spec.secrets, ""))
    return spec


def awaiting_review(state: State, now: float, caller: Caller) -> list[pb.Job]:
    """The jobs in PENDING_REVIEW that the caller may decide."""
    mine = (
        i for i in sorted(state.runs.in_review) if access.to_decide(state, caller, state.jobs[i])
    )
    return [job_by_id(state, now, job_id, with_spec=True) for job_id in mine]


def check_rank(state: State, job: JobRecord, rank: int) -> None:
    if rank and rank >= (count := max(state.spec(job).nodes, 1)):
        ranks = f"its ranks are 0 to {count - 1}" if count > 1 else "it runs on one node"
        raise NotFoundError(f"job {job.id} has no rank {rank}; {ranks}")


def attempts_of(state: State, now: float, job_id: int, rank: int = 0) -> JobRecord:
    """A copy of as much of a job's record as a reader of its log or its series needs."""
    job = state.job(job_id)
    check_rank(state, job, rank)
    copy = JobRecord(id=job.id, area=job.area, state=job.state, attempts=job.attempts)
    copy.reopenable = job.reopenable
    copy.void_attempts = job.void_attempts
    if (run := state.runs.get(job.id)) and run.program_started_at:
        set_time(copy.attempts[-1].program_started_at, run.program_started_at)
    return copy


def log_of(state: State, now: float, caller: Caller, job_id: int, rank: int = 0) -> JobRecord:
    privacy.check_readable(caller, state.job(job_id))
    return attempts_of(state, now, job_id, rank)


def sweep_of(state: State, now: float, job_id: int) -> str:
    """The range of ids that the job's submit made, or "" if it made only this job."""
    record = state.submission(state.job(job_id)).record
    return f"{record.id}-{record.id + record.count - 1}" if record.count > 1 else ""


def waiting_for(state: State, now: float, ids: list[int]) -> list[int]:
    """The other unfinished jobs that would fail if these were cancelled."""
    doomed = set(ids)
    front = ids
    while front:
        found = {each for job_id in front for each in state.jobs.successors.get(job_id, ())}
        for job_id in front:
            for submission in dependencies.submissions_naming(state, job_id):
                if job_id in specs.must_succeed(submission.record.spec):
                    found |= submission.unfinished
        front = list(found - doomed)
        doomed |= found
    return sorted(doomed.difference(ids))
