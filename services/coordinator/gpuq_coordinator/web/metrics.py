"""Prometheus metrics. None has a label for a job."""

from collections import Counter as Tally
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from gpuq_coordinator.api.gate import Gate
from gpuq_coordinator.pools.rules import views as pools
from gpuq_coordinator.pools.rules.market import PoolState
from gpuq_coordinator.rules.model.changes import Changes, Measure
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import describe, roster
from gpuq_host import clock
from gpuq_sdk.v1.fleet_pb2 import WorkerState
from gpuq_sdk.v1.pool_pb2 import RentalState

_WAITS = (0.01, 0.1, 1, 10, 60, 300, 1800, 3600, 4 * 3600, 86400)
_STARTS = (0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1800)
_COMMITS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Metrics(Collector):
    """The coordinator's metrics. Counters span terms, and count this process's own commits."""

    def __init__(self, gate: Gate) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._gate = gate
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ours: dict[str, Any] = {"namespace": "gpuq", "registry": self._registry}
        self._times = {
            Measure.WAIT: Histogram(
                "wait_seconds", "From a submit to the first assignment.", buckets=_WAITS, **ours
            ),
            Measure.DISPATCH: Histogram(
                "dispatch_seconds",
                "From an assignment to the report of its start.",
                buckets=_STARTS,
                **ours,
            ),
            Measure.COMMIT: Histogram(
                "etcd_commit_seconds", "Time for a commit to etcd.", buckets=_COMMITS, **ours
            ),
        }
        self._amounts = {
            Measure.REFUSAL: Counter("refused_writes", "Writes of fenced-off attempts.", **ours),
            Measure.CHECKPOINT: Counter("checkpoints", "Checkpoints committed.", **ours),
            Measure.UPLOADED_BYTES: Counter(
                "checkpoint_bytes", "Bytes sent for checkpoints and results.", **ours
            ),
        }
        ended = Counter("jobs_finished", "Jobs that have ended.", ["state"], **ours)
        requeued = Counter("requeues", "Attempts whose job was queued again.", ["outcome"], **ours)
        self._amounts |= {Measure.JOB_ENDED: ended, Measure.REQUEUE: requeued}
        # Create each series at 0, so that Prometheus sees its first increase.
        for name in ("COMPLETED", "FAILED", "CANCELLED"):
            ended.labels(name)
        for name in ("LOST", "INTERRUPTED", "FAILED", "TIMED_OUT", "REJECTED"):
            requeued.labels(name)

    def record(self, changes: Changes) -> None:
        for (what, amount, label), count in Tally(changes.measured).items():
            if what in self._times:
                for _ in range(count):
                    self._times[what].observe(amount)
            else:
                counter = self._amounts[what]
                (counter.labels(label) if label else counter).inc(amount * count)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        term = self._gate.leading_term()
        now = clock.now()
        yield from _jobs(term.engine.state, now)
        yield from _workers(term.engine.state, now)
        yield from _pools(term.engine.state, now)
        refused = bool(term.collector.deleter.trouble)
        yield GaugeMetricFamily(
            "gpuq_store_deletes_failing", "1 if the last delete failed.", refused
        )
        yield GaugeMetricFamily("gpuq_etcd_size_bytes", "etcd's database.", term.quota.size)
        yield GaugeMetricFamily("gpuq_etcd_quota_bytes", "Submits stop at 80%.", term.quota.limit)


def _jobs(state: State, now: float) -> Iterator[GaugeMetricFamily]:
    jobs = GaugeMetricFamily("gpuq_jobs", "Unfinished jobs.", labels=["state"])
    for name, count in describe.job_counts(state, now).items():
        jobs.add_metric([name], count)
    yield jobs
    yield GaugeMetricFamily(
        "gpuq_jobs_not_saving",
        "Running jobs whose saves cannot be captured or stored.",
        len([run for run in state.runs.values() if run.trouble]),
    )
    saves = (state.jobs[job_id].saved_at for job_id in state.runs.keys() - state.runs.in_review)
    yield GaugeMetricFamily(
        "gpuq_checkpoint_age_seconds",
        "The longest that any running job has gone since its last checkpoint, or its start.",
        now - min(saves, default=now),
    )


def _workers(state: State, now: float) -> Iterator[GaugeMetricFamily]:
    workers = GaugeMetricFamily("gpuq_workers", "Workers.", labels=["state"])
    tally = Tally(roster.worker_state(now, worker)[0] for worker in state.workers.values())
    for name, number in WorkerState.items()[1:]:
        workers.add_metric([name.removeprefix("WORKER_STATE_")], tally[number])
    labels = ["node", "worker"]
    load = GaugeMetricFamily("gpuq_gpu_utilization_ratio", "A GPU's load.", labels=labels)
    used = GaugeMetricFamily("gpuq_gpu_memory_used_bytes", "Its memory in use.", labels=labels)
    size = GaugeMetricFamily("gpuq_gpu_memory_bytes", "Its memory.", labels=labels)
    for worker in state.workers.values():
        if worker.connected and not worker.shape.cpu_only:
            names = [worker.node, worker.name]
            readings = worker.readings
            size.add_metric(names, worker.shape.vram)
            if readings.HasField("utilization"):
                load.add_metric(names, readings.utilization / 100)
            if readings.HasField("memory_used_bytes"):
                used.add_metric(names, readings.memory_used_bytes)
    yield from (workers, load, used, size)


def _pools(state: PoolState, now: float) -> Iterator[GaugeMetricFamily]:
    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"gpuq_pool_{name}", text, labels=["pool", *labels])

    machines = gauge("machines", "Rented machines.", "state")
    rate = gauge("dollars_per_hour", "What a pool's machines cost.")
    spent = gauge("spent_dollars", "What a pool has cost so far.")
    failing = gauge("failing", "1 if a call to the pool's provider keeps failing.")
    for pool in pools.list_pools(state, now, with_options=False):
        tally = Tally(machine.state for machine in pool.machines)
        for name, number in RentalState.items()[1:]:
            machines.add_metric([pool.spec.name, name.removeprefix("RENTAL_STATE_")], tally[number])
        rate.add_metric([pool.spec.name], pool.rate)
        spent.add_metric([pool.spec.name], pool.spent)
        failing.add_metric([pool.spec.name], bool(pool.error))
    yield from (machines, rate, spent, failing)
