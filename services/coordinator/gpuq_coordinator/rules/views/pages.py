"""The parts of a listing of jobs that come from memory."""

from itertools import islice

from gpuq_coordinator.rules.model.records import FINAL, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import describe, selection
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.job_pb2 import Job

WIDEST_WINDOW = 2000
"""The most ids that one step of a listing looks at."""


def resolve(
    state: State, now: float, selector: api.Selector
) -> tuple[list[range], selection.Match]:
    """The ranges of ids that a listing must search, and the test of each job in them."""
    spans = selection.id_ranges(state, selector)
    if not selection.wants_finished(selector):
        spans = selection.around_unfinished(state, selector, spans, WIDEST_WINDOW)
    return spans, selection.matcher(state, selector)


def unfinished_in(
    state: State, now: float, matches: selection.Match, window: range, most: int, descending: bool
) -> list[Job]:
    ids = state.jobs.unfinished.irange(window.start, window.stop - 1, reverse=descending)
    return describe.with_reasons(
        state, now, islice(filter(matches, map(state.jobs.__getitem__, ids)), most)
    )


def recently_finished(state: State, now: float, selector: api.Selector) -> list[Job]:
    ids = sorted(set(state.cluster.recently_finished))
    state.recall(Table.JOBS, ids)
    spans, matches = selection.id_ranges(state, selector), selection.matcher(state, selector)
    records = [state.jobs[i] for i in ids if i in state.jobs and any(i in span for span in spans)]
    return [describe.as_stored(job) for job in records if job.state in FINAL and matches(job)]
