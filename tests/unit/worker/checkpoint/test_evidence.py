"""What the worker makes of the hook's events, which the job can forge."""

import json
import time

import pytest

from gpuq_sdk.v1.manifest_pb2 import HookRecord
from gpuq_worker.resuming.evidence import Evidence
from gpuq_worker.resuming.records import Records


@pytest.fixture
def hear(tmp_path):
    evidence = Evidence(2)
    evidence.open(tmp_path / "events", [], may_choose=False)

    def hear(event, pid=1, **fields):
        line = (
            json.dumps({"event": event, "pid": pid, "at": time.time_ns(), **fields}).encode()
            if isinstance(event, str)
            else event
        )
        with (tmp_path / "events").open("ab") as file:
            file.write(line + b"\n")
        while evidence.read():
            pass
        return evidence

    yield hear
    evidence.close()


def test_lines_that_make_no_sense_are_passed_over(hear):
    for line in (b"\xff", b"[" * 100_000, b"x" * 3_000_000, b"{}", b'{"event": 1}'):
        hear(line)
    hear("verdict", verdict="splendid")
    hear("verdict", verdict="whole", step=-1)
    assert hear("plan", text="\ud800").verdict is None
    assert hear("verdict", verdict="whole", step=7).verdict.step == 7


def test_a_job_that_was_given_no_way_cannot_have_itself_requeued(hear):
    hear("trying", way="w")
    evidence = hear("declined", way="w")
    assert evidence.declined is None and not evidence.is_on_trial


def test_a_save_has_ended_only_once_every_rank_has_gone_on_and_none_writes_in_the_background(hear):
    hear("saving", pid=1)
    hear("saving", pid=2)
    assert not hear("saved", pid=1).save_ended_at
    assert hear("saved", pid=2).save_ended_at
    hear("unsure")
    assert not hear("saved").save_ended_at


def test_a_checkpoint_has_the_records_of_its_files_however_many_have_come_since():
    records = Records()
    for second in range(100):
        records.add(HookRecord(id=str(second), series="fingerprint", at_ns=second * 10**9))
    kept = records.kept_with([int(40.5e9)])
    assert [int(each.id) for each in kept] == [38, 39, 40, 97, 98, 99]
