"""What a worker sends: its hello, its beats and its reports, and its jobs' logs."""

import math

from gpuq_coordinator.rules.lifecycle import (
    accounting,
    attempts,
    checkpoints,
    fencing,
    jobs,
    liveness,
    members,
    notices,
    rounds,
)
from gpuq_coordinator.rules.lifecycle.endings import (
    kept,
    rehearsals,
    resumes,
    second_chances,
    unstored,
)
from gpuq_coordinator.rules.model.changes import Measure
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.specs import check_seconds
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.limits import BEATS_PER_TTL, MAX_REQUEST_ID, WORKER_PROTOCOLS, check_name
from gpuq_sdk.contract.members import worker_of
from gpuq_sdk.contract.units import KIB
from gpuq_sdk.errors import AlreadyExistsError, InvalidArgumentError, LimitError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_pb2 import Readings, Upgrade
from gpuq_sdk.v1.records_pb2 import JobRecord, WorkerRecord

MAX_CACHED = 64
MAX_NOTE = 500
_HAS_PROCESSES = (wire.PHASE_RUNNING, wire.PHASE_STOPPING, wire.PHASE_DISCARDING)


class NameInUse(Exception):
    """Another process has this name, and may or may not be alive."""

    def __init__(self, name: str, heard_at: float) -> None:
        self.name = name
        self.heard_at = heard_at


def on_hello(state: State, now: float, token: str, message: wire.Hello) -> None:
    """A worker has connected. Raises NameInUse if its name may belong to another live process."""
    _check_hello(state, now, token, message)
    if message.cluster_id != state.cluster.id:
        del message.report.attempts[:], message.report.kept[:]
    fences = (*message.report.kept, *(held.fence for held in message.report.attempts))
    state.recall(Table.JOBS, (fence.job_id for fence in fences))

    record = WorkerRecord(
        info=message.info, token=token, process_id=message.process_id, node_id=message.node_id
    )
    state.supplier.note_hello(now, record)
    worker = state.workers.get(record.info.name)
    if worker is None:
        worker = state.workers.add(WorkerRecord(info=record.info))
    record.unstored.extend(worker.record.unstored)
    has_restarted = worker.record.process_id != record.process_id
    if worker.record != record:
        state.touch(Table.WORKERS, worker.name)
    state.workers.set_record(worker, record)
    state.workers.set_connected(worker, connected=True)
    worker.lease_alive = True
    worker.sequence = -1
    if not worker.shape.is_outdated:
        worker.upgrade_request = ""
    if has_restarted:
        worker.dismissed = False
    state.changes.hang_up.discard(worker.name)
    state.dispatch(worker.name)
    liveness.end_blackout(state, now, worker)
    on_beat(state, now, worker.name, message.readings)

    if has_restarted:
        _lose_unreported(state, now, worker, message.report)
    for held in message.report.attempts:
        _take_back(state, now, worker, held)
    worker.reopenable_jobs.clear()
    kept.on_return(state, now, worker, message.report)
    # These jobs stay here after all, so they no longer hold up the workers they were moved to.
    for job_id in state.runs.moved & worker.holding.keys():
        state.queue.wake_pinned(state.jobs[job_id].target)
    on_report(state, now, worker.name, message.process_id, message.report)


def on_beat(state: State, now: float, name: str, readings: Readings) -> None:
    """Records a heartbeat. It changes no record, so it need not go through the engine."""
    worker = state.workers[name]
    state.workers.set_heard(worker, now)
    state.workers.set_readings(worker, readings)


def on_report(state: State, now: float, name: str, process_id: str, message: wire.Report) -> None:
    """Applies a worker's report. Each holds the worker's whole state, so stale ones are ignored."""
    worker = state.workers.get(name)
    if worker is None or not worker.connected or worker.record.process_id != process_id:
        return
    if message.sequence <= worker.sequence:
        return
    worker.sequence = message.sequence
    worker.reported = {(held.fence.job_id, held.fence.generation) for held in message.attempts}
    _note_upgrade(worker, message)
    present = {(fence.job_id, fence.generation) for fence in message.kept} | worker.reported
    kept.forget_deleted(state, worker, present)
    unstored.forget_deleted(state, worker, present)
    state.workers.set_cached(worker, frozenset(message.cached[:MAX_CACHED]))
    closed = [held for held in message.attempts if not fencing.is_open(state, held.fence, name)]
    state.workers.set_condition(
        worker,
        unhealthy=message.unhealthy[:MAX_NOTE],
        occupied=message.occupied[:MAX_NOTE],
        leaving=message.leaving,
        discarding=any(held.phase in _HAS_PROCESSES for held in closed),
    )
    if message.HasField("traffic"):
        state.supplier.note_traffic(now, worker.node, message.traffic)
    for held in message.attempts:
        if fencing.is_open(state, held.fence, name):
            _observe(state, now, state.jobs[held.fence.job_id], held)
    if worker.leaving:
        for job_id in sorted(worker.holding):
            job = state.jobs[job_id]
            member = state.runs[job_id].member_on(worker)
            if member.ending is not None:  # It would only wait for the job's other nodes.
                state.runs.dismiss(job, state.submission(job), member)
        for job_id in sorted(worker.on_gpu):
            why = f"{name} shut down"
            attempts.request_stop(state, now, state.jobs[job_id], wire.STOP_INTERRUPT, why)
        if not worker.holding and not message.attempts:
            worker.record.left = True
            liveness.mark_lost(state, worker)


def _note_upgrade(worker: Worker, message: wire.Report) -> None:
    worker.upgrade = None
    if message.HasField("upgrade"):
        said = message.upgrade
        request_id = said.request_id[:MAX_REQUEST_ID]
        text = said.message[:MAX_NOTE]
        worker.upgrade = Upgrade(request_id=request_id, message=text, failed=said.failed)
        if request_id == worker.upgrade_request:
            worker.upgrade_request = ""


def on_disconnect(state: State, now: float, name: str) -> None:
    """A closed stream alone requeues nothing. The worker only gets no new job."""
    if worker := state.workers.get(name):
        state.workers.set_connected(worker, connected=False)


def on_log(state: State, now: float, token: str, request: wire.AppendLogRequest) -> JobRecord:
    """Checks the fence of an addition to a log, and notes that the job has printed."""
    job = fencing.check_fence(state, now, token, request.fence)
    attempts.note_output(state.runs[job.id], now, request.silent_seconds)
    return job


def on_followers_changed(state: State, now: float, job_id: int) -> None:
    """Resends the job's assignment, which tells its worker whether to send the log live."""
    if job_id in state.runs:
        attempts.redispatch(state, state.jobs[job_id])


def _check_hello(state: State, now: float, token: str, message: wire.Hello) -> None:
    if message.protocol not in WORKER_PROTOCOLS:
        older = (
            "the coordinator" if message.protocol > WORKER_PROTOCOLS[-1] else "gpuqctl on the node"
        )
        raise StateError(f"this worker speaks protocol {message.protocol}; upgrade {older}")
    info = message.info
    check_name("worker", info.name)
    check_name("node", info.node)
    if info.network:
        check_name("network", info.network)
    check_seconds("--approval-timeout", info.approval_timeout_seconds)
    if info.ByteSize() + len(message.process_id) + len(message.node_id) > 16 * KIB:
        raise LimitError("the worker's description is over 16 KiB; give it fewer classes or users")
    if not math.isfinite(info.gpu.compute_capability):
        raise InvalidArgumentError("the GPU's compute capability is no number")
    if not 0 <= info.price < math.inf:
        raise InvalidArgumentError("--price must be 0 or more")
    state.supplier.check_hello(token, info.node)
    other = state.workers.get(info.name)
    if other is not None and other.record.token != token and other.record.token in state.tokens:
        raise AlreadyExistsError(
            f"the name {info.name} belongs to another token; start this machine with --node NAME, "
            f"or have an admin run `gpuqctl workers forget {info.name}`"
        )
    rivals = list(state.workers.nodes.get(info.node, ()))
    if other is not None:
        rivals.append(other)
    for peer in rivals:
        if peer.lost or peer.record.process_id == message.process_id:
            continue
        beating = now - peer.heard_at < 3 * state.settings.worker_ttl / BEATS_PER_TTL
        elsewhere = peer.record.node_id != message.node_id
        same_name = peer.name == info.name and (elsewhere or (peer.connected and beating))
        # Two machines under one node name would be given the halves of one multi-GPU job.
        same_node = elsewhere and info.HasField("gpu") and not peer.shape.cpu_only
        if same_name or same_node:
            raise NameInUse(peer.name, peer.heard_at)


def _lose_unreported(state: State, now: float, worker: Worker, report: wire.Report) -> None:
    """Closes as lost the attempts that a restarted worker no longer reports."""
    fences = (held.fence for held in report.attempts)
    reported = {fence.job_id for fence in fences if fencing.is_open(state, fence, worker.name)}
    for job_id in sorted(worker.holding.keys() - reported):
        if state.runs[job_id].member_on(worker).lead is worker:
            attempts.lose(state, now, state.jobs[job_id], worker, f"{worker.name} was restarted")


def _take_back(state: State, now: float, worker: Worker, held: wire.AttemptReport) -> None:
    """Reopens an attempt that was given up during the worker's silence, or refuses it."""
    job = state.jobs.get(held.fence.job_id)
    generation = held.fence.generation
    if job is None or not 0 < generation <= len(job.attempts):
        return
    is_its_own = worker_of(job.attempts[generation - 1], held.fence.rank) == worker.name
    if not is_its_own or held.phase == wire.PHASE_DISCARDING:
        return
    if fencing.can_reopen(job, generation):
        if attempts.reopen(state, job, worker):
            for other in state.runs[job.id].workers:
                if other is not worker:
                    other.grace_until = now + state.settings.worker_ttl
            return
        job.reopenable = False
    fencing.record_refusal(state, job, generation)


def _observe(state: State, now: float, job: JobRecord, held: wire.AttemptReport) -> None:
    """Takes over what a worker says about an open attempt, and closes the attempt if it is done."""
    if job.state == pb.JOB_STATE_PENDING_REVIEW:
        return
    run = state.runs[job.id]
    member = run.members[held.fence.rank]
    if run.sent_at and held.phase != wire.PHASE_PREPARING:
        state.measure(Measure.DISPATCH, now - run.sent_at)
        run.sent_at = 0
    # What rank 0 says stands for the whole job, so only the other ranks are named.
    prefix = f"rank {member.rank}: " if member.rank else ""
    member.trouble = held.trouble and prefix + held.trouble[:MAX_NOTE]
    warnings = _bounded(prefix, [held.trouble, *held.warnings])
    progress = held.progress and prefix + held.progress[:MAX_NOTE]
    if (member.phase, member.warnings, member.progress) != (held.phase, warnings, progress):
        member.progress = progress
        member.phase = held.phase
        member.warnings = warnings
        state.changes.observed.add(job.id)
    if all(each.phase > wire.PHASE_PREPARING for each in run.members):
        checkpoints.give_back(state, run)
    for note in _bounded(prefix, [held.note, *held.notes]):
        jobs.add_note(state, job, note)
    for note in _bounded(prefix, list(held.attempt_notes)):
        if note not in job.attempt_notes and len(job.attempt_notes) < jobs.MAX_NOTES:
            job.attempt_notes.append(note)
    if held.HasField("silent_seconds"):
        attempts.note_output(run, now, held.silent_seconds)
    checkpoints.note_start(state, job, held.start)
    if not member.rank:
        accounting.note_start(state, now, job, held)
    if held.ending.HasField("gpu_needs"):
        second_chances.learn(state, now, job, held.ending.gpu_needs)
    member.peak_ram = held.peak_ram_bytes
    member.peak_vram = held.peak_vram_bytes
    for snapshot_id in held.damaged:
        _mark_damaged(state, job, snapshot_id)
    resumes.observe(state, job, held)
    notices.observe(state, now, job, held)
    if rehearsals.observe(state, now, job):
        attempts.request_stop(state, now, job, wire.STOP_REHEARSAL, rehearsals.STOPPED)
    rounds.observe(state, now, run, member, held.member)
    members.observe(state, now, job, member, held)


def _bounded(prefix: str, notes: list[str]) -> tuple[str, ...]:
    return tuple(prefix + note[:MAX_NOTE] for note in notes if note)[: jobs.MAX_NOTES]


def _mark_damaged(state: State, job: JobRecord, snapshot_id: str) -> None:
    if any(each.id == snapshot_id for each in state.submission(job).record.inputs.values()):
        # With this mark, the next submit of the same data uploads it anew.
        if not state.inputs[snapshot_id].snapshot.damaged:
            state.inputs[snapshot_id].snapshot.damaged = True
            state.touch(Table.INPUTS, snapshot_id)
        return
    note = f"snapshot {snapshot_id[:40]} is damaged in the store, and was passed over"
    jobs.add_note(state, job, note)
    for checkpoint in job.checkpoints:
        if checkpoint.id == snapshot_id and not checkpoint.damaged:
            checkpoint.damaged = True
            state.save(job)
