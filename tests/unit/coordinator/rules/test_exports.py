"""Who may write into a place in a user's bucket."""

import pytest

from gpuq_coordinator.rules.events import commands
from gpuq_coordinator.rules.events.data import exports
from gpuq_sdk.errors import AlreadyExistsError
from gpuq_sdk.v1.job_service_pb2 import UpdateJobsRequest
from tests.unit.coordinator.rules.world import ADMIN, World, selector

PLACE = "s3://lab/best"


@pytest.fixture
def world():
    """Jobs 1 and 2 have one place, which job 1 has found empty. Then its copy has failed."""
    world = World()
    world.join("w")
    for job_id in (1, 2):
        world.submit(export=PLACE)
        world.end(job_id)
    order = world.apply(exports.on_begin, 1)
    world.apply(exports.on_claim, order)
    world.apply(exports.on_end, order, "the bucket is away", has_failed=True)
    world.restart()
    return world


def redirect(world, job_id, url):
    request = UpdateJobsRequest(selector=selector(job_id), export=url)
    assert world.apply(commands.on_update, ADMIN, request, [job_id]).jobs


def claim(world, job_id):
    world.apply(exports.on_claim, world.apply(exports.on_begin, job_id))


def test_a_place_stays_with_the_job_whose_export_there_is_unfinished(world):
    redirect(world, 1, PLACE)
    assert world.apply(exports.on_begin, 1).is_claimed
    with pytest.raises(AlreadyExistsError, match="job 1 is being exported there"):
        claim(world, 2)


@pytest.mark.parametrize("elsewhere", ["", "s3://lab/other"])
def test_a_job_that_has_left_a_place_must_find_it_empty_again(world, elsewhere):
    redirect(world, 1, elsewhere)
    claim(world, 2)
    redirect(world, 1, PLACE)
    assert not world.apply(exports.on_begin, 1).is_claimed
