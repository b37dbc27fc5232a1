"""Keeps the indexes over workers true: kinds, nodes, the idle sets and reservations."""

from gpuq_coordinator.rules.lanes import Kind, Lane
from gpuq_coordinator.rules.state import State, Worker
from gpuq_sdk import features
from gpuq_sdk.contract import MIG_PREFIX
from gpuq_sdk.units import MIB
from gpuq_sdk.v1.records_pb2 import WorkerRecord

# Uploads go on beside the next job; on a slow link they must not pile up without end.
MAX_HELD = 4


def add_worker(state: State, record: WorkerRecord) -> Worker:
    info = record.info
    worker = Worker(record, info.name, info.node, _kind(state, record))
    state.workers[worker.name] = worker
    _index(state, worker)
    return worker


def remove_worker(state: State, worker: Worker) -> None:
    _unindex(state, worker)
    set_cached(state, worker, frozenset())
    del state.workers[worker.name]
    state.present.pop(worker, None)


def reindex(state: State, worker: Worker) -> None:
    """Call after a change to its record, or to its own or its node's target record."""
    _unindex(state, worker)
    worker.node, worker.kind = worker.record.info.node, _kind(state, worker.record)
    _index(state, worker)


def refresh(state: State, worker: Worker) -> None:
    """Call after any change to what a worker holds or reports."""
    if worker.lost and not (worker.holding or worker.aside_until):
        state.present.pop(worker, None)
    else:
        state.present[worker] = None
    worker.patience = state.settings.worker_ttl
    for job_id in worker.holding:
        if lost_after := state.spec(state.jobs[job_id]).lost_after_seconds:
            worker.patience = min(worker.patience, lost_after)
    free = not (worker.using or worker.clearing) and len(worker.holding) < MAX_HELD
    if not (worker.usable and free):
        _leave_idle(state, worker)
    elif not state.is_idle(worker):
        state.idle.setdefault(worker.kind, {})[worker] = None
        state.woken[worker] = None
    if worker.usable and any(state.spec(state.jobs[i]).preemptible for i in worker.using):
        state.woken[worker] = None
    if not worker.usable and (lane := state.reservations.get(worker.node)):
        state.lanes.woken[lane] = None
    if worker.next_job and not (worker.usable and worker.using):
        withdraw_next(state, worker)


def withdraw_next(state: State, worker: Worker) -> None:
    worker.next_job = 0
    state.changes.dispatch.add(worker.name)


def set_cached(state: State, worker: Worker, digests: frozenset[bytes]) -> None:
    for digest in worker.cached - digests:
        state.holders[digest].remove(worker)
        if not state.holders[digest]:
            del state.holders[digest]
    for digest in digests - worker.cached:
        state.holders.setdefault(digest, set()).add(worker)
    worker.cached = digests


def reserve(state: State, lane: Lane, node: str) -> None:
    if lane.reserved_node == node:
        return
    unreserve(state, lane)
    if other := state.reservations.get(node):
        unreserve(state, other)
        state.lanes.woken[other] = None
    lane.reserved_node = node
    state.reservations[node] = lane


def unreserve(state: State, lane: Lane) -> None:
    if lane.reserved_node:
        del state.reservations[lane.reserved_node]
        state.woken.update(dict.fromkeys(state.nodes.get(lane.reserved_node, ())))
        lane.reserved_node = ""


def _kind(state: State, record: WorkerRecord) -> Kind:
    info = record.info
    member = dict.fromkeys(info.classes, True)
    for name in (info.node, info.name):
        if name in state.targets:
            member.update(state.targets[name].classes)
    return Kind(
        cpu_only=not info.HasField("gpu"),
        reviewed=info.approval_timeout_seconds > 0,
        lacks=tuple(sorted(features.OF_WORKERS.difference(info.features))),
        vram=info.gpu.memory_bytes,
        # Like machines differ by a few pages, which must not make each a kind of its own.
        ram=info.ram_bytes // (64 * MIB) * (64 * MIB),
        classes=tuple(sorted(name for name in member if member[name])),
        allowed_users=tuple(sorted(info.allowed_users)),
        is_mig=info.gpu.uuid.startswith(MIG_PREFIX),
    )


def _index(state: State, worker: Worker) -> None:
    targets = (state.targets.get(worker.name), state.targets.get(worker.node))
    worker.drained = any(target is not None and target.drained for target in targets)
    state.nodes.setdefault(worker.node, []).append(worker)
    state.kind_sizes[worker.kind] += 1
    state.lanes.add_kind(worker.kind)
    refresh(state, worker)


def _unindex(state: State, worker: Worker) -> None:
    _leave_idle(state, worker)
    if lane := state.reservations.get(worker.node):
        state.lanes.woken[lane] = None
    state.nodes[worker.node].remove(worker)
    if not state.nodes[worker.node]:
        del state.nodes[worker.node]
    state.kind_sizes[worker.kind] -= 1
    if not state.kind_sizes[worker.kind]:
        del state.kind_sizes[worker.kind]
        state.lanes.remove_kind(worker.kind)


def _leave_idle(state: State, worker: Worker) -> None:
    if state.is_idle(worker):
        del state.idle[worker.kind][worker]
        if not state.idle[worker.kind]:
            del state.idle[worker.kind]
