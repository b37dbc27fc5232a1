"""What a worker's stream brings: its hello, its beats, its reports, and its end."""

from gpuq_coordinator.rules import attempts, checkpoints, fleet, jobs
from gpuq_coordinator.rules.specs import check_seconds
from gpuq_coordinator.rules.state import Measure, State, Table, Worker
from gpuq_sdk.contract import BEATS_PER_TTL, WORKER_PROTOCOLS, check_name
from gpuq_sdk.errors import AlreadyExistsError, LimitError, StateError
from gpuq_sdk.units import KIB
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_pb2 import Readings
from gpuq_sdk.v1.records_pb2 import JobRecord, WorkerRecord

MAX_CACHED = 64
MAX_NOTE = 500
MAX_VERSIONS = 64 * KIB
_HAS_PROCESSES = (wire.PHASE_RUNNING, wire.PHASE_STOPPING, wire.PHASE_DISCARDING)


class NameInUse(Exception):
    """Another process has this name, and may or may not be alive."""

    def __init__(self, name: str, heard_at: float) -> None:
        self.name, self.heard_at = name, heard_at


def hello(state: State, now: float, token: str, message: wire.Hello) -> None:
    _check_hello(state, now, token, message)
    if message.cluster_id != state.cluster.id:
        del message.report.attempts[:]
    state.recall(Table.JOBS, (held.fence.job_id for held in message.report.attempts))

    record = WorkerRecord(
        info=message.info, token=token, process_id=message.process_id, node_id=message.node_id
    )
    worker = state.workers.get(record.info.name) or fleet.add_worker(
        state, WorkerRecord(info=record.info)
    )
    restarted = worker.record.process_id != record.process_id
    if worker.record != record:
        worker.record = record
        state.touch(Table.WORKERS, worker.name)
    worker.connected = worker.lease_alive = True
    worker.sequence = -1
    state.changes.hang_up.discard(worker.name)
    state.changes.dispatch.add(worker.name)
    _end_blackout(state, now, worker)
    beat(state, now, worker.name, message.readings)
    fleet.reindex(state, worker)

    reported = {held.fence.job_id for held in message.report.attempts}
    for job_id in sorted(worker.holding - reported) if restarted else ():
        if state.runs[job_id].workers[0] is worker:
            attempts.lose(state, now, state.jobs[job_id], worker, f"{worker.name} was restarted")
    for held in message.report.attempts:
        _take_back(state, now, worker, held)
    worker.orphans.clear()
    for job_id in state.moved & worker.holding:
        jobs.wake_line(state, state.jobs[job_id].target)
    report(state, now, worker.name, message.process_id, message.report)


def beat(state: State, now: float, name: str, readings: Readings) -> None:
    """Changes no record, so it need not wait for a commit."""
    worker = state.workers[name]
    if readings.disk_free_bytes > worker.readings.disk_free_bytes and state.is_idle(worker):
        state.woken[worker] = None
    worker.heard_at, worker.spared_until, worker.readings = now, 0, readings


def report(state: State, now: float, name: str, process_id: str, message: wire.Report) -> None:
    worker = state.workers.get(name)
    if worker is None or not worker.connected or worker.record.process_id != process_id:
        return
    if message.sequence <= worker.sequence:
        return
    worker.sequence = message.sequence
    worker.unhealthy, worker.occupied = message.unhealthy[:500], message.occupied[:500]
    worker.leaving = message.leaving
    worker.reported = {(held.fence.job_id, held.fence.generation) for held in message.attempts}
    fleet.set_cached(state, worker, frozenset(message.cached[:MAX_CACHED]))
    worker.clearing = False
    for held in message.attempts:
        if attempts.is_open(state, held.fence, name):
            _observe(state, now, state.jobs[held.fence.job_id], held)
        elif held.phase in _HAS_PROCESSES:
            worker.clearing = True
    if worker.leaving:
        for job_id in sorted(worker.using):
            why = f"{name} shut down"
            attempts.request_stop(state, now, state.jobs[job_id], wire.STOP_INTERRUPT, why)
        if not worker.holding and not message.attempts:
            worker.record.left = True
            mark_lost(state, worker)
    fleet.refresh(state, worker)


def disconnected(state: State, now: float, name: str) -> None:
    """A closed stream alone requeues nothing; the worker only gets no new job."""
    if worker := state.workers.get(name):
        worker.connected = False
        fleet.refresh(state, worker)


def mark_lost(state: State, worker: Worker) -> None:
    """Hangs up without a last word: told to hold nothing, it would kill what it could keep."""
    if not worker.lost:
        worker.record.lost_at = worker.heard_at
        worker.connected = False
        state.touch(Table.WORKERS, worker.name)
        state.changes.hang_up.add(worker.name)
        fleet.refresh(state, worker)


def evict(state: State, now: float, worker: Worker, why: str) -> None:
    """Loses a worker and its jobs at once."""
    mark_lost(state, worker)
    for job_id in sorted(worker.holding):
        attempts.lose(state, now, state.jobs[job_id], worker, why)


def agreed_protocol(message: wire.Hello) -> int:
    """The newest that both sides speak."""
    newest = min(max(message.protocol, message.newest_protocol), WORKER_PROTOCOLS[-1])
    if newest < max(message.protocol, WORKER_PROTOCOLS[0]):
        older = "the coordinator" if message.protocol > newest else "gpuqctl on the node"
        raise StateError(
            f"this worker speaks protocol {message.protocol}, and the coordinator "
            f"{WORKER_PROTOCOLS[0]} to {WORKER_PROTOCOLS[-1]}; upgrade {older}"
        )
    return newest


def _check_hello(state: State, now: float, token: str, message: wire.Hello) -> None:
    agreed_protocol(message)
    info = message.info
    check_name("worker", info.name)
    check_name("node", info.node)
    check_seconds("--approval-timeout", info.approval_timeout_seconds)
    if info.ByteSize() + len(message.process_id) + len(message.node_id) > 16 * KIB:
        raise LimitError("the worker's description is over 16 KiB; give it fewer classes or users")
    other = state.workers.get(info.name)
    if other is not None and other.record.token != token and other.record.token in state.tokens:
        raise AlreadyExistsError(
            f"the name {info.name} belongs to another token; start this machine with --node NAME, "
            f"or have an admin run `gpuqctl workers forget {info.name}`"
        )
    for peer in (*state.nodes.get(info.node, ()), *([other] if other else [])):
        if peer.lost or peer.record.process_id == message.process_id:
            continue
        beating = now - peer.heard_at < 3 * state.settings.worker_ttl / BEATS_PER_TTL
        elsewhere = peer.record.node_id != message.node_id
        same_name = peer.name == info.name and (elsewhere or (peer.connected and beating))
        # Two machines under one node name would be given the halves of one multi-GPU job.
        same_node = elsewhere and info.HasField("gpu") and not peer.kind.cpu_only
        if same_name or same_node:
            raise NameInUse(peer.name, peer.heard_at)


def _take_back(state: State, now: float, worker: Worker, held: wire.AttemptReport) -> None:
    """Reopens an attempt that was given up during the worker's silence, or refuses it."""
    job, generation = state.jobs.get(held.fence.job_id), held.fence.generation
    if job is None or not 0 < generation <= len(job.attempts):
        return
    if job.attempts[generation - 1].worker != worker.name or held.phase == wire.PHASE_DISCARDING:
        return
    if attempts.can_reopen(job, generation):
        if attempts.reopen(state, job):
            for partner in state.runs[job.id].workers[1:]:
                partner.spared_until = now + state.settings.worker_ttl
            return
        job.reopenable = False
    attempts.record_refusal(state, job, generation)


def _observe(state: State, now: float, job: JobRecord, held: wire.AttemptReport) -> None:
    if job.state == pb.JOB_STATE_PENDING_REVIEW:
        return
    run = state.runs[job.id]
    if run.sent_at and held.phase != wire.PHASE_PREPARING:
        state.measure(Measure.DISPATCH, now - run.sent_at)
        run.sent_at = 0
    if held.phase != wire.PHASE_PREPARING:
        checkpoints.give_back(state, run)
    run.trouble = held.trouble[:MAX_NOTE]
    warnings = _bounded([held.trouble, *held.warnings])
    if (run.phase, run.warnings) != (held.phase, warnings):
        run.phase, run.warnings = held.phase, warnings
        state.changes.observed.add(job.id)
    for note in _bounded([held.note, *held.notes]):
        if note not in job.notes:
            jobs.add_note(job, note)
            state.save(job)
    if held.HasField("silent_seconds"):
        attempts.note_output(run, now, held.silent_seconds)
    checkpoints.note_start(state, job, held.start)
    submission = state.submission(job).record
    if not submission.versions and 0 < len(held.versions.encode()) <= MAX_VERSIONS:
        submission.versions = held.versions
        state.touch(Table.SUBMISSIONS, submission.id)
    for snapshot_id in held.damaged:
        _mark_damaged(state, job, snapshot_id)
    if held.phase == wire.PHASE_DONE:
        attempts.close(state, now, job, held.ending)
    elif held.phase == wire.PHASE_UPLOADING:
        attempts.release(state, job)


def _bounded(notes: list[str]) -> tuple[str, ...]:
    return tuple(note[:MAX_NOTE] for note in notes if note)[: jobs.MAX_NOTES]


def _mark_damaged(state: State, job: JobRecord, snapshot_id: str) -> None:
    if any(each.id == snapshot_id for each in state.submission(job).record.inputs.values()):
        # So that the next submit of the same data uploads it anew.
        if not state.inputs[snapshot_id].snapshot.damaged:
            state.inputs[snapshot_id].snapshot.damaged = True
            state.touch(Table.INPUTS, snapshot_id)
        return
    note = f"snapshot {snapshot_id[:40]} is damaged in the store, and was passed over"
    if note in job.notes:
        return
    jobs.add_note(job, note)
    for checkpoint in job.checkpoints:
        if checkpoint.id == snapshot_id:
            checkpoint.damaged = True
    state.save(job)


def _end_blackout(state: State, now: float, first: Worker) -> None:
    """The first worker back after a blackout must not take the jobs that the others still run."""
    if not state.blackout or is_local(state, first):
        return
    state.blackout = False
    for worker in state.workers.values():
        worker.spared_until = max(worker.spared_until, now + state.settings.worker_ttl)
        for job_id in worker.orphans:
            job = state.jobs.get(job_id)
            if job is not None and job.reopenable:
                jobs.dequeue(state, job)
                job.not_before = max(job.not_before, now + state.settings.worker_ttl)
                state.save(job)
                jobs.enqueue(state, now, job)


def is_local(state: State, worker: Worker) -> bool:
    """It was started beside the coordinator, with the token from the coordinator's settings."""
    token = state.tokens.get(worker.record.token)
    return token is not None and token.configured
