"""What a worker is told: the attempts that it should hold, and how to start them."""

from collections.abc import Container

from gpuq_coordinator.rules.lifecycle.endings import unstored
from gpuq_coordinator.rules.model import snapshots, specs
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.records_pb2 import JobRecord

RENTED_IDLE_LIMIT = 3600
# A job that hangs in NCCL keeps its GPU busy.
RENTED_SILENCE_LIMIT = 24 * 3600


def assignments(
    state: State, now: float, worker: Worker, followed: Container[int]
) -> wire.Assignments:
    """The attempts that the worker should hold."""
    seconds_left = state.supplier.seconds_left(now, worker.node)
    message = wire.Assignments(
        dismissed=worker.dismissed, paid_seconds=seconds_left, is_rented=worker.shape.is_rented
    )
    if worker.upgrade_request and not worker.why_not_upgradable:
        message.upgrade_request_id = worker.upgrade_request
    for job_id in sorted(worker.holding):
        job = state.jobs[job_id]
        run = state.runs[job_id]
        member = run.member_on(worker)
        assignment = message.assignments.add(
            fence=wire.Fence(job_id=job_id, generation=len(job.attempts), rank=member.rank),
            stop=job.stop,
            followed=job_id in followed,
            time_limit_seconds=job.time_limit_seconds,
            lost_after_seconds=state.spec(job).lost_after_seconds or state.settings.worker_ttl,
            in_review=job.state == pb.JOB_STATE_PENDING_REVIEW,
            group=run.group,
            exclude=specs.excluded(state.spec(job), job),
            stores_again=bool(worker.record.unstored)
            and member.rank in unstored.holders(state, job),
        )
        if not state.spec(job).HasField("checkpoint_every_seconds"):
            assignment.checkpoint_seconds = state.supplier.checkpoint_seconds(job)
        known = (job_id, len(job.attempts)) in worker.reported
        is_locked = state.submission(job).record.HasField("sealed")
        needs_none = known or assignment.stores_again or member.ending is not None
        if worker is member.lead and not (needs_none or is_locked or assignment.in_review):
            _fill_launch(state, job, member.workers, assignment.launch)
            assignment.launch.declined.extend(job.declined)
            assignment.launch.tracked.extend(job.tracked)
            assignment.launch.trusts_saves = not state.submission(job).record.has_foreign_saves
    for job_id, folder in state.kept.of(worker.name).items():
        fence = wire.Fence(job_id=job_id, generation=folder.generation)
        message.kept.add(fence=fence, seconds=folder.until - now, keeps_node=folder.keeps_node)
    message.kept.extend(worker.record.unstored)
    if worker.next_job:
        _fill_next(state, state.jobs[worker.next_job], worker, message.next)
    return message


def _fill_next(state: State, job: JobRecord, worker: Worker, message: wire.NextJob) -> None:
    """Tells the worker only what it needs to prepare the job: never the command, or a secret."""
    launch = message.launch
    _fill_launch(state, job, [worker], launch)
    message.job_id = job.id
    message.inputs.extend(each for _, each in sorted(launch.inputs.items()) if each.id)
    del launch.checkpoints[1:]
    launch.params.clear()
    spec = launch.spec
    # These decide which of the checkpoint's files are restored.
    part = pb.JobSpec(save=spec.save, exclude=spec.exclude, image=spec.image)
    # A busy worker cannot run an installer, since its keeper runs one command at a time.
    if (spec.requirements or spec.requirements_file) and not worker.on_gpu:
        part.requirements = spec.requirements
        part.requirements_file = spec.requirements_file
        part.git_describe = spec.git_describe
        part.extras.extend(spec.extras)
        part.env.update(spec.env)
        part.secrets.update(dict.fromkeys(spec.secrets, ""))
    else:
        launch.versions = ""
    launch.spec.CopyFrom(part)


def _fill_launch(state: State, job: JobRecord, team: list[Worker], launch: wire.Launch) -> None:
    launch.spec.CopyFrom(specs.resolve(job, state.submission(job).record))
    if team[0].shape.is_rented and not launch.spec.HasField("idle_limit_seconds"):
        launch.spec.idle_limit_seconds = RENTED_IDLE_LIMIT
        launch.spec.silence_limit_seconds = (
            launch.spec.silence_limit_seconds or RENTED_SILENCE_LIMIT
        )
    launch.params.update(job.params)
    launch.confined_user = "" if state.is_admin(job.user) else job.user
    launch.is_clean = job.starts_clean
    launch.user = job.user
    launch.has_metrics = bool(job.metrics)
    record = state.submission(job).record
    launch.versions = record.versions
    launch.pinned_image = record.pinned_image
    if job.params:
        swept = (name for name, value in record.spec.env.items() if value != launch.spec.env[name])
        launch.swept_variables.extend(sorted(swept))
    launch.checkpoints.extend(snapshot for _, snapshot in snapshots.restores_of(state, job))
    if not job.checkpoints:  # Attempt 0 tells the worker that the checkpoints are another job's.
        for borrowed in launch.checkpoints:
            borrowed.attempt = 0
    for name, (_, snapshot) in snapshots.inputs_of(state, job).items():
        launch.inputs[name].CopyFrom(snapshot)
    gpus = [worker.record.info.gpu for worker in team if not worker.shape.cpu_only]
    launch.gpus.extend(sorted(gpus, key=lambda gpu: gpu.index))
