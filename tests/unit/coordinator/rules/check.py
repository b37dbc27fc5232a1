"""What holds for the state between two events. The tests of the rules check it after every step.

Each index is worked out afresh from the records, and compared with the one that its table keeps.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from gpuq_coordinator.rules.model import requirements, specs
from gpuq_coordinator.rules.model.records import FINAL, OPEN
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.workers import MAX_HELD
from gpuq_sdk.v1.job_pb2 import JOB_STATE_PENDING_REVIEW, JOB_STATE_QUEUED

Comparison = tuple[str, object, object]
"""An index's name, its content, and what the records say that it should hold."""


def check(state: State) -> None:
    """Raises AssertionError if an index is wrong."""
    for part in (_jobs, _runs, _workers, _queue, _inputs_and_tokens):
        for name, actual, expected in part(state):
            assert actual == expected, f"{name} is {actual}, and should be {expected}"


def _jobs(state: State) -> Iterator[Comparison]:
    table = state.jobs
    unfinished = [job for job in table.values() if job.state not in FINAL]
    active = {job.submission_id: state.submissions[job.submission_id] for job in unfinished}
    yield "jobs.unfinished", list(table.unfinished), sorted(job.id for job in unfinished)
    by_submission = {i: each.unfinished for i, each in state.submissions.items() if each.unfinished}
    yield (
        "Submission.unfinished",
        by_submission,
        _grouped((j.submission_id, j.id) for j in unfinished),
    )
    named = [(job_id, i) for i in active for job_id in specs.named_jobs(active[i].record.spec)]
    yield "jobs.dependants", table.dependants, _grouped(named)
    chained = [(job.previous, job.id) for job in unfinished if job.previous]
    yield "jobs.successors", table.successors, _grouped(chained)
    yield (
        "jobs.awaiting_upload",
        table.awaiting_upload,
        {i for i in active if active[i].record.awaited},
    )
    for submission in active.values():
        spec = submission.record.spec
        awaited = {*specs.must_succeed(spec), *spec.after_any}
        yield "Submission.pending", submission.pending, awaited & set(table.unfinished)


def _runs(state: State) -> Iterator[Comparison]:
    runs = state.runs
    yield "runs", set(runs), {job.id for job in state.jobs.values() if job.state in OPEN}
    for job in state.jobs.values():
        open_attempts = [attempt.number for attempt in job.attempts if not attempt.outcome]
        yield "the open attempts", open_attempts, [len(job.attempts)] if job.id in runs else []
    in_review = {i for i in runs if state.jobs[i].state == JOB_STATE_PENDING_REVIEW}
    yield "runs.in_review", runs.in_review, in_review
    yield "runs.stopping", runs.stopping, {i for i in runs if state.jobs[i].stop}
    yield "runs.moved less the runs", runs.moved - runs.keys(), set()
    on_gpu = [state.jobs[i] for i, run in runs.items() if not run.released]
    preemptible = [(job.priority, job.id) for job in on_gpu if state.spec(job).preemptible]
    yield "runs.preemptible", runs.preemptible, _grouped(preemptible)
    busy = [(job.user, m) for job in on_gpu for m in runs[job.id].members if not m.released]
    gpus = Counter(user for user, member in busy for _ in member.workers)
    yield "runs.gpus_in_use", runs.gpus_in_use, gpus
    running = Counter({i: each.running for i, each in state.submissions.items()})
    yield "Submission.running", running, Counter(job.submission_id for job in on_gpu)


def _workers(state: State) -> Iterator[Comparison]:
    table, workers = state.workers, list(state.workers.values())
    held = _grouped((worker, i) for i, run in state.runs.items() for worker in run.workers)
    yield "Worker.holding", {w: set(w.holding) for w in workers if w.holding}, held
    for worker in workers:
        yield (
            "Worker.on_gpu",
            worker.on_gpu,
            {i for i in worker.holding if not state.runs[i].member_on(worker).released},
        )
        yield "Worker.shape", worker.shape, table.shape_of(worker.record)
        targets = [state.targets[n] for n in (worker.name, worker.node) if n in state.targets]
        yield "Worker.drained", worker.drained, any(target.drained for target in targets)
        if worker.next_job:
            yield "workers.sent_ahead", table.sent_ahead.get(worker.next_job), worker
            yield "a next job's worker is usable", worker.usable, True
            yield "a next job's worker reviews jobs", worker.shape.reviewed, False
            yield "a next job is unfinished", worker.next_job in state.jobs.unfinished, True
    yield "workers.nodes", _as_sets(table.nodes), _grouped((w.record.info.node, w) for w in workers)
    yield "workers.shape_counts", dict(table.shape_counts), dict(Counter(w.shape for w in workers))
    present = {w for w in workers if not w.lost or w.holding or w.quarantined_until}
    yield "workers.present", set(table.present), present
    free = [w for w in workers if not (w.on_gpu or w.discarding) and len(w.holding) < MAX_HELD]
    yield "workers.idle", _as_sets(table.idle), _grouped((w.shape, w) for w in free if w.usable)
    yield "workers.holders", table.holders, _grouped((d, w) for w in workers for d in w.cached)
    reserved = [(node, e) for e in state.lanes.by_needs.values() for node in e.reserved_nodes]
    yield "workers.reservations", table.reservations, dict(reserved)
    yield "the nodes that are reserved twice", len(reserved) - len(dict(reserved)), 0


def _queue(state: State) -> Iterator[Comparison]:
    lanes = state.lanes
    queued = [job for job in state.jobs.values() if job.state == JOB_STATE_QUEUED]
    pinned = _grouped((job.target, job.id) for job in queued if job.target)
    yield "queue.pinned", _as_sets(state.queue.pinned), pinned
    yield "the lanes' jobs less the queued", lanes.by_job.keys() - {job.id for job in queued}, set()
    yield "the turns less the queued", lanes.turns.keys() - {job.id for job in queued}, set()
    by_needs = {needs: set(lane.jobs) for needs, lane in lanes.by_needs.items()}
    in_lanes = [(requirements.needs_of(state, state.jobs[i]), i) for i in lanes.by_job]
    yield "lanes.by_needs", by_needs, _grouped(in_lanes)
    targeted = [(needs.target, lane) for needs, lane in lanes.by_needs.items() if needs.target]
    yield "lanes.by_target", _as_sets(lanes.by_target), _grouped(targeted)
    unpinned = [lane for needs, lane in lanes.by_needs.items() if not needs.target]
    shapes = sorted(state.workers.shape_counts)
    fitting = {shape: {e for e in unpinned if e.needs.met_by(shape)} for shape in shapes}
    yield "lanes.by_shape", _as_sets(lanes.by_shape), fitting
    for lane in unpinned:
        yield "Lane.first", lane.first, lane.jobs[0]
        yield "Lane.shapes", lane.shapes, [shape for shape in shapes if lane.needs.met_by(shape)]
    for submission in state.submissions.values():
        if submission.throttle is not None:
            free_places = max(submission.record.max_parallel - submission.running, 0)
            for ready in _grouped((n, i) for i, n in submission.throttle.needs.items()).values():
                admitted = sorted(ready, key=lanes.turn_of)[:free_places]
                yield "a throttle", ready & lanes.by_job.keys(), set(admitted)


def _inputs_and_tokens(state: State) -> Iterator[Comparison]:
    hints = [((each.user, hint), i) for i, each in state.inputs.items() for hint in each.hints]
    yield "inputs.by_hint", _as_sets(state.inputs.by_hint), _grouped(hints)
    yield "tokens.by_hash", state.tokens.by_hash, {t.hash: t for t in state.tokens.values()}


def _grouped(pairs: Iterable[tuple[Hashable, Hashable]]) -> dict[Any, set[Any]]:
    groups = defaultdict(set)
    for key, value in pairs:
        groups[key].add(value)
    return dict(groups)


def _as_sets(index: Mapping[Any, Iterable[Any]]) -> dict[Any, set[Any]]:
    return {key: set(values) for key, values in index.items()}
