"""Drains nodes, and takes those that have departed out of memory. Their history stays in etcd."""

from gpuq_coordinator.rules.lifecycle import attempts, liveness
from gpuq_coordinator.rules.lifecycle.endings import kept, unstored
from gpuq_coordinator.rules.model.records import Table, set_time
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.v1.fleet_pb2 import Node, WorkerInfo
from gpuq_sdk.v1.records_pb2 import TargetRecord
from gpuq_sdk.v1.worker_service_pb2 import STOP_INTERRUPT

DEPART_AFTER_SECONDS = 3600


def drain(state: State, node: str) -> None:
    if not (node in state.targets and state.targets[node].drained):
        target(state, node).drained = True
        for worker in list(state.workers.nodes.get(node, ())):
            state.workers.apply_targets(worker)


def target(state: State, name: str) -> TargetRecord:
    """Returns what admins have set for this worker or node, to be changed."""
    state.touch(Table.TARGETS, name)
    return state.targets.setdefault(name, TargetRecord(name=name))


def move_jobs(state: State, now: float, workers: list[Worker], why: str) -> None:
    for job_id in sorted({job_id for worker in workers for job_id in worker.on_gpu}):
        attempts.request_stop(state, now, state.jobs[job_id], STOP_INTERRUPT, why)


def is_empty(state: State, node: str) -> bool:
    """No job runs there, and all that has run there is stored."""
    workers = state.workers.nodes.get(node, ())
    return not any(worker.holding or unstored.holds(worker) for worker in workers)


def is_in_use(state: State, now: float, node: str) -> bool:
    return not is_empty(state, node) or kept.keeps_node(state, now, node)


def remove_workers(state: State, now: float, workers: list[Worker], why: str) -> list[WorkerInfo]:
    """Requeues the workers' jobs, and forgets the workers with their drains and classes."""
    workers = list(workers)
    for worker in workers:
        liveness.evict(state, now, worker, why)
    for worker in workers:
        state.workers.remove(worker)
        state.kept.pop(worker.name, None)
        state.touch(Table.WORKERS, worker.name)
        for name in (worker.name, worker.node):
            if name in state.targets and not state.workers.of_target(name):
                del state.targets[name]
                state.touch(Table.TARGETS, name)
    return [worker.record.info for worker in workers]


def record_departure(state: State, now: float, node: Node) -> None:
    set_time(node.departed_at, now)
    key = f"{int(now * 1000):015d}-{node.name}"
    state.remember((Table.NODES, key), node)
    state.touch(Table.NODES, key)


def depart_long_lost(state: State, now: float) -> None:
    """Takes out the nodes whose workers have all been lost for long.

    One with pinned jobs stays, since their status names it. So does one that an admin has put in a
    class, since its record is what keeps another token from taking its name. A drain is kept.
    """
    for node, workers in list(state.workers.nodes.items()):
        if not all(w.lost and now - w.heard_at >= DEPART_AFTER_SECONDS for w in workers):
            continue
        names = {node, *(worker.name for worker in workers)}
        targets = {name: state.targets[name] for name in names if name in state.targets}
        is_wanted = names & state.queue.pinned.keys() or any(t.classes for t in targets.values())
        if is_wanted or state.supplier.owns(node) or not is_empty(state, node):
            continue
        silence = f"it was silent for {format_duration(DEPART_AFTER_SECONDS)}"
        why = "it was shut down" if all(w.record.left for w in workers) else silence
        infos = remove_workers(state, now, workers, why)
        state.targets.update({name: each for name, each in targets.items() if each.drained})
        record_departure(state, now, Node(name=node, workers=infos, message=why))
