"""Jobs and workers as callers see them, and assignments as workers do."""

from collections.abc import Container, Iterable

from gpuq_coordinator.rules import lookahead, outputs, reasons, specs
from gpuq_coordinator.rules.schedule import schedule
from gpuq_coordinator.rules.state import State, Table, Worker, set_time
from gpuq_sdk.units import format_duration
from gpuq_sdk.v1 import fleet_pb2
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord


def as_stored(job: JobRecord) -> pb.Job:
    """All that the record alone tells, which for a finished job is everything."""
    view = pb.Job(id=job.id, name=job.name, user=job.user, state=job.state)
    set_time(view.submitted_at, job.submitted_at)
    params = job.params
    for key in params:
        view.params[key] = params[key]
    if job.attempts:
        view.attempts.extend(job.attempts)
        view.checkpoints.extend(job.checkpoints)
        view.notes.extend(job.notes)
        # While a later attempt is under way, its checkpoints are what a fetch should bring.
        if job.HasField("result") and (job.finished_at or not job.result_is_earlier):
            view.result.CopyFrom(job.result)
    if job.finished_at:
        set_time(view.finished_at, job.finished_at)
        view.reason, view.message = job.reason, job.message
    return view


def describe_all(state: State, now: float, records: Iterable[JobRecord]) -> list[pb.Job]:
    memo = reasons.Memo()
    described = []
    for job in records:
        view = as_stored(job)
        view.reason, view.message = reasons.explain(state, now, job, memo)
        if run := state.runs.get(job.id):
            view.notes.extend(each for each in run.warnings if each not in job.notes)
            if run.last_output_at:
                set_time(view.attempts[-1].last_output_at, run.last_output_at)
        described.append(view)
    return described


def after_change(state: State, now: float, records: Iterable[JobRecord]) -> list[pb.Job]:
    """Describes jobs that a rule has just changed, once those that can start have started."""
    schedule(state, now)
    return describe_all(state, now, records)


def describe(state: State, now: float, job_id: int, with_spec: bool = False) -> pb.Job:
    job = state.job(job_id)
    (view,) = describe_all(state, now, [job])
    if with_spec:
        view.spec.CopyFrom(_public_spec(job, state.submission(job).record))
        if (workdir := outputs.workdir_of(state, job)[1]).id:
            view.workdir.CopyFrom(workdir)
    return view


def add_specs(state: State, now: float, page: list[pb.Job], most_bytes: int) -> list[pb.Job]:
    """The first jobs of a listing that fit in `most_bytes`, with their specs less the long texts."""
    state.recall(Table.JOBS, (view.id for view in page))
    records = {view.id: state.jobs[view.id] for view in page if view.id in state.jobs}
    state.recall(Table.SUBMISSIONS, (job.submission_id for job in records.values()))
    for count, view in enumerate(page, 1):
        if job := records.get(view.id):  # Unless it has been removed since it was listed.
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
        "QUEUED": len(state.unfinished) - len(state.runs),
        "PENDING_REVIEW": len(state.in_review),
        "RUNNING": len(state.runs) - len(state.in_review),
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


def describe_worker(state: State, now: float, worker: Worker) -> fleet_pb2.Worker:
    view = fleet_pb2.Worker(
        info=worker.record.info,
        readings=worker.readings,
        job_id=max(worker.using, default=0),
        pinned_jobs=len(state.lines.get(worker.name, ())),
        node_pinned_jobs=len(state.lines.get(worker.node, ())),
    )
    view.info.classes[:] = worker.kind.classes
    view.state, view.message = worker_state(now, worker)
    set_time(view.heartbeat_at, worker.heard_at)
    return view


def worker_state(now: float, worker: Worker) -> tuple[fleet_pb2.WorkerState.ValueType, str]:
    if worker.lost:
        silence = f"silent for {format_duration(now - worker.heard_at)}"
        return fleet_pb2.WORKER_STATE_LOST, "shut down" if worker.record.left else silence
    if worker.drained or worker.leaving:
        if worker.holding or worker.clearing:
            return fleet_pb2.WORKER_STATE_DRAINING, ""
        return fleet_pb2.WORKER_STATE_DRAINED, ""
    if worker.unhealthy:
        return fleet_pb2.WORKER_STATE_UNHEALTHY, worker.unhealthy
    if worker.using:
        return fleet_pb2.WORKER_STATE_BUSY, "" if worker.connected else "not connected"
    if not worker.connected:
        return fleet_pb2.WORKER_STATE_UNHEALTHY, "not connected"
    if worker.aside_until:
        pause = format_duration(worker.aside_until - now)
        return fleet_pb2.WORKER_STATE_UNHEALTHY, f"set aside for {pause}: {worker.aside_message}"
    if worker.clearing:
        return fleet_pb2.WORKER_STATE_BUSY, "ending a copy that was fenced off"
    if worker.occupied:
        return fleet_pb2.WORKER_STATE_OCCUPIED, worker.occupied
    return fleet_pb2.WORKER_STATE_IDLE, ""


def assignments(state: State, worker: Worker, followed: Container[int]) -> wire.Assignments:
    """The attempts that the worker should hold."""
    message = wire.Assignments()
    for job_id in sorted(worker.holding):
        job, team = state.jobs[job_id], state.runs[job_id].workers
        assignment = message.assignments.add(
            fence=wire.Fence(job_id=job_id, generation=len(job.attempts)),
            stop=job.stop,
            followed=job_id in followed,
            time_limit_seconds=job.time_limit_seconds,
            lost_after_seconds=state.spec(job).lost_after_seconds or state.settings.worker_ttl,
            in_review=job.state == pb.JOB_STATE_PENDING_REVIEW,
        )
        known = (job_id, len(job.attempts)) in worker.reported
        if worker is team[0] and not known and not assignment.in_review:
            _fill_launch(state, job, team, assignment.launch)
    if worker.next_job:
        message.next.job_id = worker.next_job
        message.next.inputs.extend(lookahead.inputs_to_fetch(state, worker.next_job))
    return message


def _fill_launch(state: State, job: JobRecord, team: list[Worker], launch: wire.Launch) -> None:
    launch.spec.CopyFrom(specs.resolve(job, state.submission(job).record))
    launch.params.update(job.params)
    launch.versions = state.submission(job).record.versions
    launch.checkpoints.extend(snapshot for _, snapshot in outputs.restores_of(state, job))
    for borrowed in () if job.checkpoints else launch.checkpoints:
        borrowed.attempt = 0
    for name, (_, snapshot) in outputs.inputs_of(state, job).items():
        launch.inputs[name].CopyFrom(snapshot)
    gpus = [worker.record.info.gpu for worker in team if not worker.kind.cpu_only]
    launch.gpus.extend(sorted(gpus, key=lambda gpu: gpu.index))
