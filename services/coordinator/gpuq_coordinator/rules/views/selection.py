"""Finds the jobs that a selector names, among those in memory."""

from collections.abc import Callable, Container, Iterator
from copy import deepcopy
from fnmatch import fnmatchcase
from itertools import islice

from sortedcontainers import SortedList

from gpuq_coordinator.rules.model.records import FINAL, OPEN, Caller, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import describe
from gpuq_sdk.contract.members import workers_of
from gpuq_sdk.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError, StateError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.job_service_pb2 import Selector
from gpuq_sdk.v1.records_pb2 import JobRecord

WIDEST_WINDOW = 2000
"""The most ids that one step of a listing looks at."""
Match = Callable[[JobRecord], bool]


def id_ranges(state: State, selector: Selector, *, may_be_removed: bool = False) -> list[range]:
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
        if first == last and not (may_be_removed and 0 < first <= last_id):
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
    """Returns a test of all of the selector but its ids. The test does not look at the state again."""
    name = selector.name
    user = selector.user
    target = selector.target
    states = {*selector.states}
    places = {target, *(worker.name for worker in state.workers.of_target(target))}

    words = selector.search.casefold().split()

    def ran_there(attempt: pb.Attempt) -> bool:
        """A node that has departed has no workers any more, and is known only from the shares."""
        return not places.isdisjoint(
            [*workers_of(attempt), *(each.node for each in attempt.shares)]
        )

    def on_target(job: JobRecord) -> bool:
        if selector.in_any_attempt and any(map(ran_there, job.attempts)):
            return True
        if job.attempts and job.state in FINAL | OPEN:
            return ran_there(job.attempts[-1])
        return job.target in places

    return lambda job: (
        (not states or job.state in states)
        and (not user or job.user == user)
        and (not name or job.name == name or fnmatchcase(job.name, name))
        and (not target or on_target(job))
        and (not words or all(_has_word(job, word) for word in words))
    )


def _has_word(job: JobRecord, word: str) -> bool:
    name = job.name.casefold()
    params = (f"{key}={value}".casefold() for key, value in job.params.items())
    return word in name or fnmatchcase(name, word) or any(fnmatchcase(p, word) for p in params)


def is_empty(selector: Selector) -> bool:
    return all(field.name == "all_users" for field, _ in selector.ListFields())


def wants_finished(selector: Selector) -> bool:
    return not selector.states or not FINAL.isdisjoint(selector.states)


def around_unfinished(
    state: State, selector: Selector, spans: list[range], gap: int
) -> list[range]:
    """Cuts the ranges of ids down to the stretches that hold unfinished jobs, each at most `gap` long."""
    ids = SortedList(state.runs) if OPEN.issuperset(selector.states) else state.jobs.unfinished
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
        ids = state.jobs.unfinished.irange(span.start, span.stop - 1)
        yield from (job for job_id in ids if matches(job := state.jobs[job_id]))


def for_change(caller: Caller, selector: Selector) -> Selector:
    """Narrows filters to the caller's own jobs, so that a pattern cannot hit other people's."""
    if is_empty(selector):
        raise InvalidArgumentError(
            "say which jobs: ids such as 7 12-19, or --name, --state, --user or --on"
        )
    narrowed = deepcopy(selector)
    if not (selector.ids or selector.user or selector.all_users):
        narrowed.user = caller.name
    return narrowed


def singled_out(selector: Selector) -> list[int]:
    """Returns the ids that were given singly. A change that cannot apply to one is an error."""
    return [each.first for each in selector.ids if each.last in (0, each.first)]


def check_owner(caller: Caller, records: list[JobRecord]) -> None:
    if caller.admin:
        return
    for job in records:
        if job.user != caller.name:
            raise PermissionDeniedError(
                f"job {job.id} belongs to {job.user}; only they or an admin can change it"
            )


def removed_already(state: State, now: float, selector: Selector) -> list[int]:
    """The jobs that the selector names by their own ids, and that have been removed."""
    ids = [i for i in singled_out(selector) if 0 < i <= state.cluster.last_job_id]
    state.recall(Table.JOBS, ids)
    return [job_id for job_id in ids if job_id not in state.jobs]


RETRIABLE = frozenset({pb.JOB_STATE_FAILED, pb.JOB_STATE_CANCELLED})


def finished_among(state: State, ids: list[int], states: frozenset[int]) -> list[JobRecord]:
    """The jobs with these ids that still exist and are in one of these states."""
    state.recall(Table.JOBS, ids)
    return [job for i in ids if (job := state.jobs.get(i)) is not None and job.state in states]


def check_states(state: State, selector: Selector, allowed: Container[int], what: str) -> None:
    """Refuses if a job that the selector names by its own id is in none of the allowed states."""
    id_ranges(state, selector)
    if selector.states:
        return
    for job_id in singled_out(selector):
        job = state.jobs[job_id]
        if job.state not in allowed:
            remedy = "; cancel it or wait for it first" if job.state not in FINAL else ""
            if job.state == pb.JOB_STATE_COMPLETED and allowed is RETRIABLE:
                remedy = f"; `gpuqctl rerun {job_id}` runs it again as a new job"
            raise StateError(
                f"job {job_id} is {describe.state_name(job)}, and this needs {what}{remedy}"
            )


def resolve(state: State, now: float, selector: Selector) -> tuple[list[range], Match]:
    """The ranges of ids that a listing must search, and the test of each job in them."""
    spans = id_ranges(state, selector)
    if not wants_finished(selector):
        spans = around_unfinished(state, selector, spans, WIDEST_WINDOW)
    return spans, matcher(state, selector)


def unfinished_in(
    state: State, now: float, matches: Match, window: range, most: int, *, descending: bool
) -> list[pb.Job]:
    ids = state.jobs.unfinished.irange(window.start, window.stop - 1, reverse=descending)
    return describe.with_reasons(
        state, now, islice(filter(matches, map(state.jobs.__getitem__, ids)), most)
    )


def recently_finished(state: State, now: float, selector: Selector) -> list[pb.Job]:
    ids = sorted(set(state.cluster.recently_finished))
    state.recall(Table.JOBS, ids)
    spans = id_ranges(state, selector)
    matches = matcher(state, selector)
    records = [state.jobs[i] for i in ids if i in state.jobs and any(i in span for span in spans)]
    return [describe.as_stored(job) for job in records if job.state in FINAL and matches(job)]
