"""How an attempt's ending is decided, and kept across a restart of its worker."""

import asyncio

import pytest

from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_worker.attempt import endings, journal
from gpuq_worker.attempt.chores import Chores
from gpuq_worker.keeper.run import Exit


def test_a_job_that_exits_with_0_when_it_is_told_to_stop_has_not_completed():
    exit = Exit(started=True, status=0, asked=True)
    ending = endings.of_exit(exit, pb.OUTCOME_INTERRUPTED, "train", "w", fault="")
    assert ending.outcome == pb.OUTCOME_INTERRUPTED


@pytest.mark.parametrize(
    ("boot_id", "stored", "outcome"),
    [
        ("same boot", False, pb.OUTCOME_COMPLETED),
        ("next boot", True, pb.OUTCOME_COMPLETED),
        ("next boot", False, pb.OUTCOME_LOST),
    ],
)
def test_output_that_was_only_on_disk_is_not_trusted_after_a_reboot(
    tmp_path, boot_id, stored, outcome
):
    record = journal.new("same boot")
    record.ending.outcome, record.stored = pb.OUTCOME_COMPLETED, stored
    journal.save(record, tmp_path)
    assert journal.recover(tmp_path, boot_id, "w").ending.outcome == outcome


def test_a_chore_that_keeps_failing_does_not_hold_back_the_ending():
    async def fail():
        raise OSError("the disk is broken")

    chores = Chores("job 1", on_change=lambda: None, on_fenced=lambda: None)
    chores.stop_retrying()
    asyncio.run(asyncio.wait_for(chores.run("its log is not sent", fail), 30))
    assert [*chores.failures.values()] == ["its log is not sent: the disk is broken"]
