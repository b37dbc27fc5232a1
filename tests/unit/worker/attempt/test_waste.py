"""What a job's readings say of its use of the GPU."""

import pytest

from gpuq_sdk.contract.units import GIB
from gpuq_worker.attempt.waste import Waste
from gpuq_worker.node.usage import Usage


@pytest.mark.parametrize(
    ("cores", "load", "memory", "seconds", "expected"),
    [
        (4, 0, 0, 50, []),
        (4, 0, 0, 70, ["untouched"]),
        (4, 0, 0, 610, ["untouched", "idle"]),
        (4, 0, 9 * GIB, 610, []),
        (4, 15, 9 * GIB, 70, ["starved"]),
        (0.2, 15, 9 * GIB, 70, []),
        (1, 95, 9 * GIB, 610, []),
        (0, 0, 9 * GIB, 610, ["idle"]),
        (0, None, None, 610, []),
    ],
)
def test_only_a_job_that_wastes_its_gpu_is_said_to(cores, load, memory, seconds, expected):
    waste = Waste(has_gpus=True, idle_limit=0)
    for at in range(2, seconds, 10):
        waste.add(at, Usage(cores, GIB, load, memory))
    assert [name for name in ("untouched", "starved", "idle") if getattr(waste, name)()] == expected
