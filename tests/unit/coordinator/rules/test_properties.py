"""Random events drive the rules, over links that lose, repeat and delay; the promises must hold."""

import itertools
import math
import os
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from gpuq_coordinator.rules.events import admin, commands, retry, reviews, timers, uploads, workers
from gpuq_coordinator.rules.lifecycle import jobs
from gpuq_coordinator.rules.model import requirements, specs
from gpuq_coordinator.rules.model.records import FINAL, OPEN, Caller, Table, seconds_of
from gpuq_coordinator.rules.views import dispatch, retention
from gpuq_sdk.contract.members import members_of
from gpuq_sdk.contract.selection import selector
from gpuq_sdk.errors import FencedError, GpuqError, NotFoundError, StateError, UnavailableError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_service_pb2 import EditClassRequest, SetDrainRequest
from gpuq_sdk.v1.records_pb2 import JobRecord
from gpuq_sdk.v1.snapshot_service_pb2 import (
    VERDICT_SAVED,
    BeginUploadRequest,
    CommitUploadRequest,
    Scope,
)
from gpuq_worker.attempt import states
from tests.unit.coordinator.rules.world import ADMIN, READINGS, TTL, World, info

FLEET = [
    info("a0", "a", 80, ["big"], network="lab"),
    info("a1", "a", 80, ["big"], network="lab"),
    info("a2", "a", 24, network="lab"),
    info("b0", "b", 24, network="lab"),
    info("b1", "b", 24, approval_timeout_seconds=40, network="lab"),
    info("c0", "c", 0, allowed_users=["ann"], network="lab"),
]
NAMES = st.sampled_from([each.name for each in FLEET])
TARGETS = st.sampled_from(["a0", "a2", "b0", "b1", "a", "b"])
PICK = st.integers(0, 50)
NODES = Caller("nodes")
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "priority": st.integers(0, 2),
        "preemptible": st.just(True),
        "retries": st.just(1),
        "start_over": st.just(True),
        "params": st.just({"seed": "1..3"}),
        "max_parallel": st.integers(1, 2),
    },
)
NEEDS = st.sampled_from(
    [
        {},
        {},
        {"gpus": 1},
        {"gpus": 2},
        {"gpus": 3},
        {"vram": "80G"},
        {"vram": "999G"},
        {"classes": ["big"]},
        {"nodes": 2},
        {"nodes": 2, "gpus": 2},
        {"nodes": 3},
    ]
) | st.fixed_dictionaries({"worker": TARGETS, "gpus": st.sampled_from([0, 0, 2])})
CARE = st.sampled_from([{}, {}, {}, {"no_overlap": True}, {"no_requeue": True}, {"lost_after": 4}])


class Agent:
    """The real states of attempts, without processes. A message to or from it may arrive any time."""

    def __init__(self, info):
        self.info, self.processes = info, itertools.count()
        self.held, self.sent, self.received, self.ranks = {}, [], [], {}
        self.silent = False
        self.restart()

    def restart(self):
        """The journal keeps the endings. All else dies with the process."""
        self.process = f"{self.info.name}/{next(self.processes)}"
        self.held = {key: s for key, s in self.held.items() if isinstance(s, states.Done)}
        self.sequence, self.revision, self.endings = itertools.count(), 0, {}
        self.received.clear()

    def tell(self, key, event):
        self.held[key], _ = states.step(self.held[key], event)
        if isinstance(self.held[key], states.Gone):
            del self.held[key]
            self.endings.pop(key, None)

    def report(self):
        report = wire.Report(sequence=next(self.sequence))
        for (job_id, generation), state in self.held.items():
            fence = wire.Fence(
                job_id=job_id, generation=generation, rank=self.ranks[job_id, generation]
            )
            report.attempts.append(states.report_of(state, fence))
        self.sent.append((self.process, report))
        return report

    def hear(self, message):
        if message.revision < self.revision:
            return
        self.revision = message.revision
        wanted = {(each.fence.job_id, each.fence.generation): each for each in message.assignments}
        for key in self.held.keys() - wanted.keys():
            self.tell(key, states.Dropped(has_processes=states.uses_gpu(self.held[key])))
        for key, each in wanted.items():
            if each.HasField("launch") and isinstance(self.held.get(key), states.Discarding):
                self.tell(key, states.Cleared())
            if each.HasField("launch") and key not in self.held:
                self.held[key], self.ranks[key] = states.Preparing(), each.fence.rank
                self.tell(key, states.Started())
            if each.stop and key in self.held:
                self.tell(key, states.stop_request(each.stop))
        self.report()

    def finish(self, outcome):
        """All processes end. With no outcome, they complete and their uploads go on."""
        for key, state in list(self.held.items()):
            stopped = state.outcome if isinstance(state, states.Stopping) else None
            ending = wire.Ending(outcome=stopped or outcome or pb.OUTCOME_COMPLETED, started=True)
            ending.failed_on_restored_files = ending.outcome == pb.OUTCOME_FAILED and key[1] == 2
            ending = self.endings.setdefault(key, ending)
            self.tell(key, states.Stored(ending) if outcome else states.Exited())
            self.tell(key, states.Cleared())
        self.report()


class Fleet(World):
    def __init__(self):
        self.agents = {each.name: Agent(each) for each in FLEET}
        self.seen, self.retried, self.reordered = {}, set(), set()
        super().__init__()

    def committed(self, changes):
        for name in changes.dispatch - changes.hang_up:
            worker = self.state.workers.get(name)
            if worker is not None and worker.connected:
                message = dispatch.assignments(self.state, self.now, worker, ())
                message.revision = self.revision
                self.agents[name].received.append(message)
        for table, job_id in changes.records:
            if table is Table.JOBS and (job := self.stored.get((table, job_id))):
                self._check_step(self.seen.get(job_id), job)
                self.seen[job_id] = job

    def _check_step(self, old, new):
        attempts_before = list(old.attempts) if old else []
        if old is not None and old.state in FINAL and new.id not in self.retried:
            assert (new.state, new.finished_at) == (old.state, old.finished_at), (
                "a final state changed"
            )
        assert len(new.attempts) >= len(attempts_before), "a generation went back"
        for before, after in zip(attempts_before, new.attempts, strict=False):
            reopened = before.outcome == pb.OUTCOME_LOST and before.number == len(attempts_before)
            assert before.outcome in (0, after.outcome) or reopened, "a closed attempt changed"
        if len(new.attempts) > len(attempts_before):
            self._check_start(new, attempts_before)

    def _check_start(self, job, earlier):
        record = self.stored[Table.SUBMISSIONS, job.submission_id]
        for other in filter(None, (job.previous, *specs.must_succeed(record.spec))):
            upstream = self.stored.get((Table.JOBS, other))
            assert upstream is None or upstream.state == pb.JOB_STATE_COMPLETED, "started too early"
        for other in record.spec.after_any:
            upstream = self.stored.get((Table.JOBS, other))
            assert upstream is None or upstream.state in FINAL, "started too early"
        needs, attempt = requirements.needs_of(self.state, job), job.attempts[-1]
        teams = [
            [self.state.workers[n] for n in (m.worker, *m.partners)] for m in members_of(attempt)
        ]
        assert len({team[0].node for team in teams}) == len(teams) == needs.nodes
        for team in teams:
            assert len(team) == max(needs.gpus, 1) and len({worker.node for worker in team}) == 1
            assert all(worker.fits(needs) and not worker.drained for worker in team)
        assert not job.target or job.target in (team[0].node, *(worker.name for worker in team))


class Promises(RuleBasedStateMachine):
    @initialize()
    def start(self):
        self.world = Fleet()
        self.agents, self.acknowledged, self.removed = self.world.agents, {}, set()
        self.silent_since, self.outage_at, self.blackout_at = {}, self.world.now, -math.inf
        self.store, self.chunks_of, self.open_uploads = set(), {}, []
        self.upload_ids = map("{:016x}".format, itertools.count())
        for name in self.agents:
            self.connect(name)

    @property
    def state(self):
        return self.world.state

    def note_possible_blackout(self):
        if len({name[0] for name in self.silent_since}) > 1 or self.state.blackout:
            self.blackout_at = self.world.now

    def latest_loss(self, job, name):
        """When promise 3 says that a job on this silent worker has been requeued."""
        spec, started_at = self.state.spec(job), seconds_of(job.attempts[-1].started_at)
        since = max(self.silent_since[name], self.outage_at, started_at)
        default = TTL if spec.no_overlap else min(max((since - job.saved_at) / 10, TTL), 5 * TTL)
        graces = [self.outage_at + 2 * TTL, self.blackout_at + 3 * TTL]
        return max(since + (spec.lost_after_seconds or default), *graces) + 2

    def stored_spec(self, job):
        return self.world.stored[Table.SUBMISSIONS, job.submission_id].spec

    def some_job(self, pick):
        return pick % max(self.state.cluster.last_job_id, 1) + 1

    def attempt(self, rule, *args):
        """A refusal must leave no trace, which the invariants would find."""
        with suppress(GpuqError):
            return self.world.apply(rule, *args)
        return None

    @rule(
        user=st.sampled_from(["ann", "bob"]),
        options=OPTIONS,
        needs=NEEDS,
        care=CARE,
        link=st.sampled_from([None, None, "after", "after_any", "each", "chain"]),
        pick=PICK,
    )
    def submit(self, user, options, needs, care, link, pick):
        options = {**options, **needs, **care, "request_id": f"r{len(self.acknowledged)}"}
        if link == "chain":
            options |= {"chain": True, "scripts": ["1.sh", "2.sh"]}
        elif link:
            options[link] = self.some_job(pick)
        with suppress(GpuqError):
            self.world.submit(user, **options)
            ids = [job.id for job in self.world.response.jobs]
            self.acknowledged[options["request_id"]] = (user, options, ids)

    @rule(pick=PICK)
    def repeat_a_submit(self, pick):
        if self.acknowledged:
            user, options, ids = self.acknowledged[f"r{pick % len(self.acknowledged)}"]
            last_id = self.state.cluster.last_job_id
            self.world.response.Clear()
            with suppress(NotFoundError):
                self.world.submit(user, **options)
            left = [job_id for job_id in ids if job_id not in self.removed]
            assert [job.id for job in self.world.response.jobs] == left
            assert self.state.cluster.last_job_id == last_id

    @rule(pick=PICK, verb=st.sampled_from(["cancel", "retry", "remove", "approve", "reject"]))
    def command(self, pick, verb):
        job_id = self.some_job(pick)
        chosen = selector(job_id)
        if verb == "cancel":
            self.attempt(commands.on_cancel, ADMIN, api.CancelJobsRequest(selector=chosen))
        elif verb == "retry":
            self.world.retried = set(range(job_id, self.state.cluster.last_job_id + 1))
            self.attempt(retry.on_retry, ADMIN, api.RetryJobsRequest(selector=chosen), [job_id])
            self.world.retried = set()
        elif verb == "remove":
            gone = self.attempt(
                commands.on_remove, ADMIN, api.RemoveJobsRequest(selector=chosen), [job_id]
            )
            self.removed.update(job.id for job in gone or ())
        else:
            self.attempt(
                reviews.on_review,
                ADMIN,
                min(self.state.runs.in_review, default=1),
                verb == "approve",
            )

    @rule(
        pick=PICK,
        change=st.sampled_from(
            [{"priority": 3}, {"priority": -1}, {"target": "a0"}, {"target": ""}]
        ),
    )
    def update(self, pick, change):
        request = api.UpdateJobsRequest(selector=selector(self.some_job(pick)), **change)
        self.attempt(commands.on_update, ADMIN, request)

    @rule(
        target_name=TARGETS,
        verb=st.sampled_from(["drain", "now", "undrain", "add", "remove", "forget"]),
    )
    def administer(self, target_name, verb):
        if verb in ("add", "remove"):
            request = EditClassRequest(name="big", targets=[target_name], remove=verb == "remove")
            self.attempt(admin.on_edit_class, request)
        elif verb == "forget":
            self.attempt(admin.on_forget, target_name)
        else:
            request = SetDrainRequest(
                target=target_name, drained=verb != "undrain", now=verb == "now"
            )
            self.attempt(admin.on_set_drain, request)

    @rule(name=NAMES)
    def connect(self, name):
        agent = self.agents[name]
        agent.received.clear()
        agent.silent = False
        self.note_possible_blackout()
        self.silent_since.pop(name, None)
        hello = wire.Hello(
            protocol=1,
            cluster_id="cluster",
            process_id=agent.process,
            node_id=agent.info.node,
            info=agent.info,
            report=agent.report(),
            readings=READINGS,
        )
        self.world.apply(workers.on_hello, "nodes", hello)

    @rule(name=NAMES)
    def restart_worker(self, name):
        self.agents[name].restart()
        self.world.apply(workers.on_disconnect, name)
        self.connect(name)

    @rule(name=NAMES, whole_node=st.booleans(), stream_closes=st.booleans())
    def fall_silent(self, name, whole_node, stream_closes):
        for other in self.agents:
            if other == name or (whole_node and other[0] == name[0]):
                self.agents[other].silent = True
                self.silent_since.setdefault(other, self.world.now)
                self.note_possible_blackout()
                if stream_closes:
                    self.world.apply(workers.on_disconnect, other)

    @rule(name=NAMES, age=PICK, to_worker=st.booleans())
    def deliver_any_message(self, name, age, to_worker):
        agent = self.agents[name]
        if to_worker and agent.received:
            agent.hear(agent.received[-1 - age % len(agent.received)])
        elif not to_worker:
            self.world.apply(workers.on_report, name, *agent.sent[-1 - age % len(agent.sent)])

    @rule()
    def deliver_the_latest_messages(self):
        for name, agent in self.agents.items():
            if not agent.silent:
                if agent.received:
                    agent.hear(agent.received[-1])
                self.world.apply(workers.on_report, name, *agent.sent[-1])

    @rule(name=NAMES, outcome=st.sampled_from([pb.OUTCOME_COMPLETED, pb.OUTCOME_FAILED, None]))
    def finish(self, name, outcome):
        agent = self.agents[name]
        if agent.received:
            agent.hear(agent.received[-1])
        agent.finish(outcome)
        if not agent.silent:
            self.world.apply(workers.on_report, name, agent.process, agent.report())

    def write_as(self, fence, event, *arguments):
        """It must be taken from the open attempt, and from no other. Returns whether it was."""
        before = self.world.stored.get((Table.JOBS, fence.job_id))
        is_running = before and before.state == pb.JOB_STATE_RUNNING
        is_open = is_running and len(before.attempts) == fence.generation
        try:
            self.world.apply(event, NODES, *arguments)
        except (FencedError, UnavailableError):
            after = self.world.stored.get((Table.JOBS, fence.job_id))
            assert not is_open and (not before or after.checkpoints == before.checkpoints)
            return False
        assert is_open, "a stale attempt wrote"
        return True

    @rule(pick=PICK, age=st.sampled_from([0, 0, 0, 1, -1]), builds_on=PICK, commits=st.booleans())
    def begin_a_checkpoint(self, pick, age, builds_on, commits):
        """An upload is modelled as one chunk of its own, and all the chunks of its parent."""
        running = sorted(self.state.runs)
        job_id = running[pick % len(running)] if running and pick % 4 else self.some_job(pick)
        job = self.world.stored.get((Table.JOBS, job_id), JobRecord())
        scope = Scope(fence={"job_id": job_id, "generation": max(len(job.attempts) - age, 1)})
        if job.id and self.stored_spec(job).nodes:
            return  # test_rounds.py covers the checkpoints of such a job.
        parent = job.checkpoints[builds_on % len(job.checkpoints)].id if job.checkpoints else ""
        upload_id, request = (
            next(self.upload_ids),
            BeginUploadRequest(scope=scope, parent_id=parent),
        )
        if self.write_as(scope.fence, uploads.on_begin_upload, request, upload_id * 3):
            self.store.add((job_id, upload_id))
            self.chunks_of[upload_id] = {(job_id, upload_id), *self.chunks_of.get(parent, ())}
            self.open_uploads.append((scope, upload_id))
            if commits:
                self.commit_a_checkpoint(-1)

    @rule(pick=PICK)
    def commit_a_checkpoint(self, pick):
        if not self.open_uploads:
            return
        scope, upload_id = self.open_uploads.pop(pick % len(self.open_uploads))
        snapshot = pb.Snapshot(id=upload_id, manifest_hash=bytes(32), digest=bytes(32))
        commit = CommitUploadRequest(
            scope=scope,
            upload_id=upload_id,
            snapshot=snapshot,
            checkpoint=True,
            verdict=VERDICT_SAVED,
        )
        with suppress(StateError):  # A later upload has replaced it.
            if self.write_as(scope.fence, uploads.on_commit_upload, commit):
                assert (
                    self.world.stored[Table.JOBS, scope.fence.job_id].checkpoints[0].id == upload_id
                )

    @invariant()
    def every_pointers_chunks_outlast_the_collector(self):
        for job_id in {job_id for job_id, _ in self.store} - self.removed:
            live = self.world.apply(retention.live_in, job_id)
            needed = {(job_id, upload_id) for upload_id in live.uploads}
            needed.update(*(self.chunks_of[snapshot_id] for snapshot_id in live.snapshots))
            self.store = {chunk for chunk in self.store if chunk[0] != job_id or chunk in needed}
            for checkpoint in self.world.stored[Table.JOBS, job_id].checkpoints:
                assert self.chunks_of[checkpoint.id] <= self.store

    @rule(seconds=st.sampled_from([1, 5, TTL + 3, 3 * TTL + 3]))
    def pass_time(self, seconds):
        self.world.silent = set(self.silent_since)
        self.world.pass_time(seconds)
        for job in (self.state.jobs[job_id] for job_id in self.state.runs):
            for name in self.silent_since.keys() & {
                w.name for w in self.state.runs[job.id].workers
            }:
                assert self.world.now <= self.latest_loss(job, name), "its job was not requeued"

    @rule(seconds=st.sampled_from([0, 6, 1000]), restart=st.booleans())
    def suffer_an_outage(self, seconds, restart):
        running = {job_id: len(self.state.jobs[job_id].attempts) for job_id in self.state.runs}
        reviewed = set(self.state.runs.in_review)
        self.world.now += seconds
        if restart or seconds:
            self.outage_at = self.world.now
        if restart:
            self.world.restart()
        if restart or seconds:
            self.world.apply(timers.on_tick)
            for job_id in running.keys() - reviewed:
                job = self.state.jobs[job_id]
                assert job.state in OPEN and len(job.attempts) == running[job_id], (
                    "an outage restarted a job"
                )
        for name, agent in self.agents.items():
            if restart and not agent.silent:
                self.connect(name)

    @invariant()
    def acknowledged_jobs_are_stored(self):
        for _, _, ids in self.acknowledged.values():
            assert all((Table.JOBS, i) in self.world.stored or i in self.removed for i in ids)

    @invariant()
    def memory_is_what_was_stored(self):
        for job_id, job in self.state.jobs.items():
            assert job == self.world.stored[Table.JOBS, job_id]
        unfinished = [
            k for (t, k), r in self.world.stored.items() if t is Table.JOBS and r.state not in FINAL
        ]
        assert list(self.state.jobs.unfinished) == sorted(unfinished)

    @invariant()
    def no_gpu_is_given_twice(self):
        launched = Counter()
        for job_id, run in self.state.runs.items():
            generation = len(self.state.jobs[job_id].attempts)
            for member in run.members:
                held = self.agents[member.lead.name].held.get((job_id, generation))
                # After a restart the coordinator assumes that an upload still has its GPU.
                if not member.released and (held is None or states.uses_gpu(held)):
                    launched.update(worker.name for worker in member.workers)
        assert max(launched.values(), default=0) <= 1

    @invariant()
    def no_idle_worker_could_start_a_waiting_job(self):
        state = self.state
        idle = [
            w for w in state.workers.values() if w.usable and not w.holding and not w.discarding
        ]
        for job in (state.jobs[i] for i in state.jobs.unfinished):
            if job.state != pb.JOB_STATE_QUEUED or jobs.hold(state, self.world.now - 0.5, job):
                continue
            described = self.world.job(job.id)
            assert described.reason and described.message
            submission, needs = state.submission(job), requirements.needs_of(state, job)
            line = state.queue.pinned.get(job.target, [job.id])
            if 0 < submission.record.max_parallel <= submission.running:
                continue
            ahead = [i for i in state.runs.moved if state.runs[i].is_out_of_touch]
            if job.target in state.workers and min([line[0], *ahead]) != job.id:
                continue
            free_nodes = 0
            for node in {worker.node for worker in idle} - state.workers.reservations.keys():
                able = [w.name for w in idle if w.node == node and w.fits(needs)]
                placed = not job.target or job.target == node or job.target in able
                free_nodes += placed and len(able) >= max(needs.gpus, 1)
            assert free_nodes < needs.nodes, f"job {job.id} could start"

    def teardown(self):
        """With every fault mended, every job that can run does."""
        if not hasattr(self, "world"):
            return
        for name in self.agents:
            self.connect(name)
        for name in "abc":
            self.attempt(admin.on_set_drain, SetDrainRequest(target=name))
        for _ in range(3 * len(self.state.jobs.unfinished) + 10):
            self.deliver_the_latest_messages()
            for job_id in list(self.state.runs.in_review):
                self.attempt(reviews.on_review, ADMIN, job_id, True)
            for name in self.agents:
                self.finish(name, pb.OUTCOME_COMPLETED)
            if not self.state.runs:
                if not (
                    self.state.queue.backoffs
                    or any(w.quarantined_until for w in self.state.workers.values())
                ):
                    break
                self.pass_time(TTL)
        hopeless = {"NO_MATCHING_WORKER", "REJECTED", "DEPENDENCY", "IN_LINE"}
        for job in [self.world.job(job_id) for job_id in list(self.state.jobs.unfinished)]:
            assert job.reason in hopeless, f"job {job.id} is stuck: {job.reason} {job.message}"
        if self.state.jobs.unfinished:
            assert self.world.job(self.state.jobs.unfinished[0]).reason in (
                "NO_MATCHING_WORKER",
                "REJECTED",
            )


TestPromises = Promises.TestCase
TestPromises.settings = settings(
    max_examples=int(os.environ.get("EXAMPLES", 200)), stateful_step_count=80
)
TestPromises = pytest.mark.faults(TestPromises)
