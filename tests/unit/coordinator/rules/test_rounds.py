"""The nodes of one job save, and take part in rounds, in any order. No checkpoint may mix two steps."""

import itertools

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gpuq_coordinator.rules.events import workers
from gpuq_coordinator.rules.events.data import merges, uploads
from gpuq_coordinator.rules.lifecycle import rounds
from gpuq_coordinator.rules.model.records import Caller
from gpuq_coordinator.rules.views import dispatch, retention
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.snapshot_service_pb2 import (
    VERDICT_SAVED,
    BeginUploadRequest,
    CommitUploadRequest,
    Scope,
)
from tests.unit.coordinator.rules.world import World

RANKS = (0, 1)
NODES = Caller("nodes")
# A list of moves, in which a node's turn is likelier than anything else.
MOVES = st.lists(
    st.sampled_from([*RANKS * 4, "save", "save", "merge", "fail over"]), min_size=40, max_size=80
)


class Training(World):
    """Each node does what checkpoint/member.py does. A part's size is the step that it holds."""

    def __init__(self):
        self.said = {f"n{rank}": wire.MemberReport() for rank in RANKS}
        super().__init__()
        for name in self.said:
            self.join(name, network="lab")
        self.job_id, self.step = self.submit(nodes=len(RANKS)), 1
        self.held, self.merging, self.merged_steps = {}, None, []
        self._ids = map("{:016x}".format, itertools.count())

    def report(self, name, endings=None, **fields):
        report = super().report(name, endings, **fields)
        for held in report.attempts:
            held.member.CopyFrom(self.said[name])
        return report

    def move(self, move):
        self.now += 0.01
        if move == "save":
            self.step += 1
        elif move == "merge":
            self._merge()
        elif move == "fail over":
            self.restart()
            self.merging = None
            for name in self.said:
                self.join(name)
        else:
            self._take_turn(self.state.runs[self.job_id].members[move].lead)

    def _take_turn(self, worker):
        (assignment,) = dispatch.assignments(self.state, self.now, worker, ()).assignments
        group, said = assignment.group, self.said[worker.name]
        number, step = self.held.get(worker.name, (0, 0))
        if number and number != group.round:
            del self.held[worker.name]
            if number == group.confirmed_round:
                self._upload(assignment.fence, number, step)
        elif number and group.is_confirming and said.confirmed != number:
            setattr(said, "confirmed" if step == self.step else "refused", number)
        elif group.round > said.staged:
            self.held[worker.name], said.staged = (group.round, self.step), group.round
        elif not group.round:
            said.requests += 1
        self.apply(workers.on_report, worker.name, worker.name, self.report(worker.name))

    def _upload(self, fence, number, step):
        scope, upload_id = Scope(fence=fence), next(self._ids)
        self.apply(uploads.on_begin_upload, NODES, BeginUploadRequest(scope=scope), upload_id * 3)
        part = pb.Snapshot(
            id=upload_id, manifest_hash=bytes(32), digest=bytes(32), files=1, bytes=step
        )
        commit = CommitUploadRequest(
            scope=scope,
            upload_id=upload_id,
            snapshot=part,
            checkpoint=True,
            round=number,
            verdict=VERDICT_SAVED,
        )
        self.apply(uploads.on_commit_upload, NODES, commit)

    def _merge(self):
        if self.merging is None:
            self.merging = self.apply(merges.on_begin, self.job_id, next(self._ids))
            return
        merge, self.merging = self.merging, None
        live = self.apply(retention.live_in, self.job_id)
        assert all(part.snapshot.id in live.snapshots for part in merge.due.parts), (
            "a part was collected"
        )
        steps = {part.snapshot.bytes for part in merge.due.parts}
        union = pb.Snapshot(id=merge.upload_id, digest=merge.upload_id.encode(), files=2)
        self.apply(merges.on_merged, merge, union, [])
        assert self.state.jobs[self.job_id].checkpoints[0].id == merge.upload_id
        assert len(steps) == 1, "the ranks would resume from different steps"
        self.merged_steps += steps


def play(moves):
    training = Training()
    for move in moves:
        training.move(move)
    # With no more faults, the last save becomes a checkpoint.
    for move in [*RANKS, "merge"] * 12:
        training.move(move)
    assert training.merged_steps[-1] == training.step


@settings(max_examples=60)
@given(MOVES)
def test_every_rank_resumes_from_one_step(moves):
    play(moves)


def test_that_check_fails_without_the_confirmation(monkeypatch):
    def observe(state, now, run, member, said, real=rounds.observe):
        said.confirmed = said.staged
        real(state, now, run, member, said)

    monkeypatch.setattr(rounds, "observe", observe)
    search = settings(max_examples=200, database=None, derandomize=True, phases=[Phase.generate])
    with pytest.raises(AssertionError, match="different steps"):
        search(given(MOVES)(play))()
