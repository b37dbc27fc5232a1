"""Finds the jobs that a selector names, among those in memory."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase

from sortedcontainers import SortedList

from gpuq_coordinator.rules.state import FINAL, OPEN, Caller, State, Table
from gpuq_sdk.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from gpuq_sdk.v1.job_service_pb2 import Selector
from gpuq_sdk.v1.records_pb2 import JobRecord

Match = Callable[[JobRecord], bool]


def id_ranges(state: State, selector: Selector) -> list[range]:
    """The selector's ids as ascending ranges that do not overlap. A single id must exist."""
    last_id = state.cluster.last_job_id
    if not selector.ids:
        return [range(1, last_id + 1)]
    spans = sorted((each.first, each.last or each.first) for each in selector.ids)
    state.recall(Table.JOBS, (first for first, last in spans if 0 < first == last <= last_id))
    merged: list[range] = []
    for first, last in spans:
        if last < first:
            raise InvalidArgumentError(f"the range {first}-{last} is empty; write {last}-{first}")
        if first == last:
            state.job(first)
        elif first > last_id:
            raise NotFoundError(f"there is no job in {first}-{last}; the last id is {last_id}")
        stop = min(last, last_id) + 1
        if merged and first <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(stop, merged[-1].stop))
        else:
            merged.append(range(first, stop))
    return merged


def matcher(state: State, selector: Selector) -> Match:
    """A test of everything but the ids. It does not look at the state again."""
    name, user, target, states = selector.name, selector.user, selector.target, {*selector.states}
    places = {target, *(worker.name for worker in state.workers_of(target))}

    def on_target(job: JobRecord) -> bool:
        if job.attempts and job.state in FINAL | OPEN:
            last = job.attempts[-1]
            return last.worker in places or not places.isdisjoint(last.partners)
        return job.target in places

    return lambda job: (
        (not states or job.state in states)
        and (not user or job.user == user)
        and (not name or job.name == name or fnmatchcase(job.name, name))
        and (not target or on_target(job))
    )


def wants_finished(selector: Selector) -> bool:
    return not selector.states or not FINAL.isdisjoint(selector.states)


def around_unfinished(
    state: State, selector: Selector, spans: list[range], gap: int
) -> list[range]:
    """Trims the spans to where jobs in the selector's states, all unfinished ones, can be."""
    ids = SortedList(state.runs) if OPEN.issuperset(selector.states) else state.unfinished
    trimmed: list[range] = []
    for span in spans:
        start = span.start
        while first := next(ids.irange(start, span.stop - 1), 0):
            last = next(ids.irange(first, min(first + gap, span.stop) - 1, reverse=True))
            trimmed.append(range(first, start := last + 1))
    return trimmed


def unfinished(state: State, selector: Selector) -> Iterator[JobRecord]:
    matches = matcher(state, selector)
    for span in id_ranges(state, selector):
        ids = state.unfinished.irange(span.start, span.stop - 1)
        yield from (job for job_id in ids if matches(job := state.jobs[job_id]))


def for_change(caller: Caller, selector: Selector) -> Selector:
    """Narrows filters to the caller's own jobs, so that a pattern cannot hit other people's."""
    if not (selector.ids or selector.name or selector.states or selector.user or selector.target):
        raise InvalidArgumentError(
            "say which jobs: ids such as 7 12-19, or --name, --state, --user or --on"
        )
    narrowed = Selector()
    narrowed.CopyFrom(selector)
    if not (selector.ids or selector.user or selector.all_users):
        narrowed.user = caller.name
    return narrowed


def singled_out(selector: Selector) -> list[int]:
    """The ids that were given one by one: a change that does not apply to them is an error."""
    return [each.first for each in selector.ids if each.last in (0, each.first)]


def check_owner(caller: Caller, records: list[JobRecord]) -> None:
    for job in () if caller.admin else records:
        if job.user != caller.name:
            raise PermissionDeniedError(
                f"job {job.id} belongs to {job.user}; only they or an admin can change it"
            )
