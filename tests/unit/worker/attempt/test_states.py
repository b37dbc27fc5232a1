"""What holds for an attempt on its worker, in whatever order its events come."""

from hypothesis import given
from hypothesis import strategies as st

from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.worker_service_pb2 import Ending
from gpuq_worker.attempt import states
from gpuq_worker.attempt.states import Effect

CANCEL = states.StopRequested(pb.OUTCOME_CANCELLED)
INTERRUPT = states.StopRequested(pb.OUTCOME_INTERRUPTED)
TIME_OUT = states.StopRequested(pb.OUTCOME_TIMED_OUT)
EVENTS = [
    *(states.Started(), CANCEL, INTERRUPT, TIME_OUT, states.Exited(), states.Cleared()),
    *(states.Stored(Ending(outcome=each)) for each in (pb.OUTCOME_COMPLETED, pb.OUTCOME_FAILED)),
    *(states.Dropped(has_processes) for has_processes in (True, False)),
]
ORDER = [
    *(states.Preparing, states.Running, states.Stopping, states.Storing, states.Done),
    *(states.Discarding, states.Gone),
]
HISTORIES = st.lists(st.sampled_from(EVENTS), max_size=8)


def steps(events):
    before = states.Preparing()
    for event in events:
        after, effects = states.step(before, event)
        yield before, event, after, effects
        before = after


def last_state(*events):
    return list(steps(events))[-1][2]


@given(HISTORIES)
def test_only_a_request_stops_a_job_and_only_a_fence_kills_it(events):
    for _, event, _, effects in steps(events):
        assert Effect.STOP not in effects or isinstance(event, states.StopRequested)
        assert Effect.KILL not in effects or isinstance(event, states.Dropped)


@given(HISTORIES)
def test_an_attempt_never_goes_back_and_each_new_phase_is_reported(events):
    for before, _, after, effects in steps(events):
        assert ORDER.index(type(after)) >= ORDER.index(type(before))
        is_reported = Effect.REPORT_NOW in effects or Effect.REPORT_SOON in effects
        assert is_reported == (after.phase != before.phase)
        if isinstance(before, states.Done) and isinstance(after, states.Done):
            assert after.ending == before.ending


@given(HISTORIES)
def test_a_dropped_attempt_is_killed_once_and_goes_when_its_processes_have(events):
    history = list(steps([*events, states.Dropped(True), states.Cleared()]))
    assert sum(effects.count(Effect.KILL) for *_, effects in history) == 1
    assert history[-1][2] == states.Gone()


def test_a_fenced_off_attempt_keeps_its_gpu_until_its_processes_are_gone():
    assert states.uses_gpu(last_state(states.Started(), states.Dropped(True), states.Exited()))
    assert not states.uses_gpu(last_state(states.Started(), states.Exited()))


def test_the_first_reason_to_stop_stands_unless_the_job_is_cancelled():
    assert last_state(TIME_OUT, INTERRUPT) == states.Stopping(pb.OUTCOME_TIMED_OUT)
    assert last_state(INTERRUPT, CANCEL, TIME_OUT) == states.Stopping(pb.OUTCOME_CANCELLED)
