"""Lost time, usage and the joining of series, with a clock that the tests set."""

import os

import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from pytest import approx

from gpuq_coordinator.pools.rules import views as pools
from gpuq_coordinator.rules.events import commands, metrics, workers
from gpuq_coordinator.rules.events.data import uploads
from gpuq_coordinator.rules.model.records import Caller, Table, seconds_of, set_time
from gpuq_coordinator.rules.views import series, usage
from gpuq_sdk.errors import FencedError
from gpuq_sdk.models import losses
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1 import snapshot_service_pb2 as snapshots
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.series_pb2 import AttemptSeries
from tests.unit.coordinator.rules.test_pools import Renting
from tests.unit.coordinator.rules.world import World

NODES = Caller("nodes")


class Training(World):
    is_checked = False

    def fence(self, job):
        return wire.Fence(job_id=job, generation=len(self.state.jobs[job].attempts))

    def start(self, job, after=0, resumed_from=None):
        """The job's command starts after this long a preparation."""
        self.pass_time(after)
        name, self.started_at = self.running()[job], self.now
        report = self.report(name)
        report.attempts[0].MergeFrom(
            wire.AttemptReport(running_seconds=0, resumed_from=resumed_from)
        )
        self.apply(workers.on_report, name, name, report)

    def save(self, job, after, stored_after=0):
        self.pass_time(after)
        point = pb.SavePoint(
            attempt=self.fence(job).generation, run_seconds=self.now - self.started_at
        )
        self.pass_time(stored_after)
        scope = snapshots.Scope(fence=self.fence(job))
        begun = snapshots.BeginUploadRequest(scope=scope)
        upload = self.apply(uploads.on_begin_upload, NODES, begun, os.urandom(24).hex()).upload.id
        stored = pb.Snapshot(
            id=upload, manifest_hash=bytes(32), digest=os.urandom(32), run_seconds=point.run_seconds
        )
        commit = snapshots.CommitUploadRequest(
            scope=scope,
            upload_id=upload,
            snapshot=stored,
            checkpoint=True,
            verdict=snapshots.VERDICT_SAVED,
        )
        self.apply(uploads.on_commit_upload, NODES, commit)
        return point

    def lose(self, job, after):
        """The attempt is closed this much later, of which the last 15 s are silence."""
        self.pass_time(after - 15)
        self.silent.add(name := self.running()[job])
        self.pass_time(15)
        assert self.running().get(job) != name

    def lost(self, job):
        return [each.lost_seconds for each in self.job(job).attempts]


def rows(world, by=api.GROUPING_USER, since=0, on=""):
    present = world.apply(usage.present, api.Selector())
    tally = usage.Tally(by, since and world.now - since, world.now, on)
    stored = (r for (table, _), r in world.stored.items() if table in (Table.JOBS, Table.LEDGER))
    for job in (*present.unfinished, *(job for job in stored if job.finished_at)):
        tally.add_job(job)
    rented = world.apply(pools.rented_nodes).values() if isinstance(world, Renting) else ()
    departed = (r for (table, _), r in world.stored.items() if table is Table.NODES)
    found = [*tally.rows(), *pools.unused_rows(tally, [*rented, *departed])]
    return {row.unused or row.node or row.job_id or row.user: row for row in found}


@pytest.fixture
def world():
    world = Training()
    world.join("a", price=3.6)
    world.submit(lost_after=15)
    world.start(1, after=10)
    return world


def test_lost_time_runs_from_the_save_to_the_next_start_without_the_wait(world):
    point = world.save(1, after=100, stored_after=20)
    world.lose(1, after=30)
    assert world.lost(1) == [50]
    world.pass_time(200)
    world.restart()
    world.join("b", price=7.2)
    world.start(1, after=8, resumed_from=point)
    world.pass_time(32)
    world.end(1)
    assert world.lost(1) == [58, 0]
    assert losses.describe(world.job(1)) == (
        "58s (29% of its time, $0.066) in 1 restart: 50s of unsaved work, 8s to start again; it also "
        "waited 3m20s for a GPU"
    )
    for _ in ("before its removal", "after it"):
        (total,), by_node = rows(world).values(), rows(world, api.GROUPING_NODE)
        assert (total.gpu_seconds, total.lost_seconds, total.waiting_seconds, total.restarts) == (
            200,
            58,
            200,
            1,
        )
        assert (total.cost, total.lost_cost) == approx((0.24, 0.066))
        assert {name: row.lost_seconds for name, row in by_node.items()} == {"a": 50, "b": 8}
        assert rows(world, on="a")["admin"].gpu_seconds == 160
        recent = rows(world, since=250)["admin"]
        assert (recent.gpu_seconds, recent.lost_seconds) == (50, 18)
        world.apply(commands.on_expiry, [1], 0)
    assert (Table.JOBS, 1) not in world.stored and not world.state.ledger


def test_a_job_that_starts_over_has_lost_all_its_earlier_attempts(world):
    point = world.save(1, after=100)
    world.lose(1, after=20)
    world.join("b")
    world.start(1, after=5, resumed_from=point)
    world.save(1, after=40)
    world.lose(1, after=20)
    world.join("c")
    assert world.lost(1) == [25, 20, 0]
    world.start(1, after=5)
    assert world.lost(1) == [125, 65, 0]


def test_an_attempt_that_saves_nothing_is_lost_whole_and_counted_once(world):
    point = world.save(1, after=100)
    world.lose(1, after=20)
    for name in "bc":
        world.join(name)
        world.start(1, after=5, resumed_from=point)
        world.lose(1, after=30)
    assert world.lost(1) == [25, 35, 30] and rows(world)["admin"].lost_seconds == 90


def test_an_attempt_that_is_reopened_has_lost_nothing(world):
    world.lose(1, after=60)
    world.join("a")
    world.pass_time(30)
    world.end(1)
    assert world.lost(1) == [0] and rows(world)["admin"].gpu_seconds == 100


def test_a_failure_that_its_user_retries_is_no_loss_and_the_pause_is_no_run_time(world):
    world.end(1, pb.OUTCOME_FAILED)
    world.pass_time(600)
    world.retry(1)
    world.start(1, after=5)
    world.end(1)
    assert world.lost(1) == [0, 0] and losses.run_seconds(world.job(1)) == 15


def test_the_upload_of_a_result_is_not_charged(world):
    report = world.report("a")
    report.attempts[0].phase = wire.PHASE_UPLOADING
    world.apply(workers.on_report, "a", "a", report)
    world.pass_time(50)
    assert rows(world)["admin"].gpu_seconds == 10
    world.restart()
    hello = world.hello("a")
    hello.report.attempts[0].MergeFrom(
        wire.AttemptReport(
            phase=wire.PHASE_DONE, ending={"outcome": pb.OUTCOME_INTERRUPTED}, ended_seconds=50
        )
    )
    world.apply(workers.on_hello, "nodes", hello)
    row, (first, _) = rows(world)["admin"], world.job(1).attempts
    assert (row.gpu_seconds, row.lost_seconds, row.waiting_seconds) == (10, 10, 50)
    assert (first.lost_seconds, first.waited_seconds) == (10, 50)


def test_the_wait_ends_when_the_job_is_cancelled(world):
    world.lose(1, after=20)
    world.pass_time(45)
    world.cancel(1)
    world.pass_time(600)
    world.join("b")
    world.retry(1)
    assert rows(world)["admin"].waiting_seconds == world.job(1).attempts[0].waited_seconds == 45


@pytest.mark.parametrize(("unsaved", "advice"), [(1200, "Saving every 3m would"), (100, None)])
def test_saving_more_often_is_advised_only_when_it_would_pay(world, unsaved, advice):
    point = world.save(1, after=3600 - unsaved)
    world.lose(1, after=unsaved)
    world.join("b")
    world.start(1, resumed_from=point)
    world.end(1)
    text = losses.describe(world.job(1))
    assert advice in text if advice else "Saving" not in text


def test_the_total_agrees_with_a_pools_spend_while_it_rents_and_afterwards():
    world = Renting(idle_seconds=20)
    world.submit(params={"n": "1..3"})
    world.step(10, join=False)
    for _ in range(2):
        world.submit(gpus=2)
        world.step(30)
    assert world.running()
    for _ in range(40):
        (pool,) = world.apply(pools.list_pools, with_options=False)
        assert sum(row.cost for row in rows(world).values()) == approx(pool.spent, rel=1e-3)
        for job in list(world.running())[:1]:
            world.end(job)
        world.step(30)
    assert not world.machines and {"admin", "start-up", "idle"} == rows(world).keys()


def test_last_values_show_at_once_and_reach_etcd_once_a_minute_and_at_the_end(world):
    def put(value, **fields):
        request = wire.PutMetricsRequest(fence=fence, latest={"loss": value}, **fields)
        world.apply(metrics.on_metrics, "nodes", request)

    fence, before = world.fence(1), world.revision
    for value in range(100):
        put(value)
        assert world.job(1).metrics == {"loss": value}
        world.pass_time(1)
    assert world.revision - before == 2
    put(7, is_last=True)
    world.restart()
    assert world.job(1).metrics == {"loss": 7}
    world.join("a")
    world.end(1)
    with pytest.raises(FencedError):
        put(8)


@pytest.mark.parametrize(
    ("is_counted", "resumes", "joined"),
    [
        (True, True, {1: 1, 2: 2, 3: 30, 4: 40}),
        (True, False, {1: 30, 2: 40}),
        (False, True, {1: 1, 2: 2, 3: 30, 4: 40}),
    ],
)
def test_steps_that_were_done_again_appear_once(world, is_counted, resumes, joined):
    point = world.save(1, after=20)
    world.lose(1, after=40)
    world.join("b")
    world.start(1, resumed_from=point if resumes else None)
    parts = {
        1: {"steps": [1, 2, 3, 4, 5], "values": [1, 2, 3, 4, 5], "times": [10, 20, 30, 40, 50]},
        2: {"steps": [1, 2] if is_counted else [3, 4], "values": [30, 40], "times": [10, 20]},
    }
    stored = {
        n: AttemptSeries(series=[{"name": "m", "is_counted": is_counted, **parts[n]}])
        for n in parts
    }
    (found,) = series.join(world.state.jobs[1], stored, [])
    assert dict(zip(found.steps, found.values, strict=True)) == joined


def test_a_time_that_is_read_from_a_record_and_stored_again_stays_the_same():
    for milliseconds in range(1000):
        stamp = Timestamp(seconds=1_800_000_000, nanos=milliseconds * 1_000_000)
        set_time(again := Timestamp(), seconds_of(stamp))
        assert again == stamp
