"""Which runs of a sweep --stop-worst stops."""

from math import inf, nan

import pytest

from gpuq_coordinator.rules.events import metrics
from gpuq_sdk.contract.series import Point, pack
from gpuq_sdk.v1.worker_service_pb2 import Fence, PutMetricsRequest
from tests.unit.coordinator.rules.world import World


class Sweep(World):
    """Five runs, all of them running."""

    def __init__(self, metric="loss"):
        super().__init__()
        self.node("box", 5)
        self.submit(params={"n": "1..5"}, stop_worst=metric)

    def log(self, job_id, values, seconds=1):
        """The run's whole series so far, with `seconds` for each step. Returns whether it is stopped."""
        points = [Point(step, value, step * seconds) for step, value in enumerate(values, 1)]
        token = self.state.runs[job_id].members[0].lead.record.token
        request = PutMetricsRequest(fence=Fence(job_id=job_id, generation=1))
        self.apply(metrics.on_joined, token, request, [pack("loss", points, False, False)])
        return self.state.jobs[job_id].was_stopped_early


@pytest.mark.parametrize(("metric", "sign"), [("loss", 1), ("-loss", -1)])
def test_once_a_run_has_completed_only_the_best_quarter_passes_a_ninth(metric, sign):
    sweep = Sweep(metric)
    sweep.log(1, [2 * sign] * 81)
    sweep.end(1)
    assert not sweep.log(2, [3 * sign] * 9), "two runs are too few to compare"
    assert not sweep.log(3, [4 * sign] * 8)
    assert sweep.log(3, [4 * sign] * 9)
    assert not sweep.log(4, [1 * sign] * 27)
    assert not sweep.log(5, [9 * sign] * 54), "it has come two thirds of the way"


def test_until_then_a_run_gets_ten_minutes_and_must_be_behind_a_much_earlier_best():
    sweep = Sweep()
    sweep.log(1, [1 / step for step in range(1, 28)])
    sweep.log(2, [1.5 / step for step in range(1, 28)])
    assert not sweep.log(3, [5] * 27, seconds=20)
    assert sweep.log(3, [5] * 27, seconds=30)
    assert not sweep.log(4, [2 / step for step in range(1, 28)], seconds=30)


@pytest.mark.parametrize(
    ("values", "seconds", "is_stopped"),
    [
        ([1, nan], 1, True),
        ([1, inf], 1, True),
        ([nan, nan, 1], 1, False),
        ([1, nan, 1, nan, nan], 1, False),
        ([1, nan, 1, nan, nan, nan], 1, True),
        ([nan, nan], 599, False),
        ([nan, nan], 600, True),
        ([inf, inf], 600, False),
    ],
)
def test_a_run_that_has_diverged_is_stopped(values, seconds, is_stopped):
    assert Sweep().log(1, values, seconds) == is_stopped


def test_a_run_with_nothing_but_nan_is_stopped_once_another_had_a_number_by_that_step():
    sweep = Sweep()
    sweep.log(1, [nan, nan, 1])
    assert not sweep.log(2, [nan] * 2)
    assert sweep.log(2, [nan] * 3)
