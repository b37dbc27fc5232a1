"""Users and admins give random commands to a mixed fleet that fails. Each commit is checked."""

import math
import random
import time
from contextlib import suppress
from pathlib import Path

import pytest

from gpuq_coordinator.etcd.database import Database
from gpuq_coordinator.rules.lifecycle import jobs
from gpuq_coordinator.rules.model import requirements, specs
from gpuq_coordinator.rules.model.records import FINAL, NotInMemory, seconds_of
from gpuq_coordinator.rules.views import describe
from gpuq_sdk.contract.members import members_of
from gpuq_sdk.errors import GpuqError, NotFoundError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord
from tests.rig import until
from tests.sim import journal
from tests.sim.cluster import JOB_KEYS, Cluster
from tests.sim.fakes import programs
from tests.sim.launch import simulate
from tests.unit.coordinator.rules.check import check

TTL = 6
STEPS = 400
FLEET = {
    "a0": {"gpu": 0, "vram": 80, "classes": ["big"]},
    "a1": {"gpu": 1, "vram": 80, "classes": ["big"]},
    "a2": {"gpu": 2},
    "b0": {"gpu": 0},
    "b1": {"gpu": 1, "approval_timeout": 15},
    "c0": {"allowed_users": ["ann"]},
}
TARGETS = ["a0", "a2", "b0", "b1", "a", "b"]
OPTIONS = {
    "priority": [1, 2],
    "preemptible": [True],
    "retries": [1],
    "start_over": [True],
    "params": [{"seed": "1..3"}],
    "max_parallel": [1, 2],
}
NEEDS = [{}, {}, {"gpus": 1}, {"gpus": 2}, {"gpus": 3}, {"vram": "80G"}, {"vram": "999G"}]
NEEDS += [{"classes": ["big"]}, {"nodes": 2}, {"nodes": 2, "gpus": 2}, {"nodes": 3}]
CARE = [{}, {}, {}, {"no_overlap": True}, {"no_requeue": True}, {"lost_after": 4}]


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(1, 7))
def test_the_schedulers_promises_hold(seed):
    simulate(run, seed, seed=seed)


def run(seed):
    people = People(random.Random(seed))
    for _ in range(STEPS):
        people.take_a_step()
        assert not journal.bugs, journal.bugs[0]
    people.mend_everything()


class Judge:
    """Sees every version of every job in etcd, and the leader's state after each commit."""

    def __init__(self, cluster):
        self.stored, self.may_reopen, self.silent_since = {}, False, {}
        self.outage_at, self._blackout_at = time.time(), -math.inf
        self._started = []
        cluster.etcd.data.observers.append(self._see)
        evict = Database.evict
        Database.evict = lambda database, state: self._check(evict, database, state)

    def _see(self, event):
        if not (event.kv.value and event.kv.key.startswith(JOB_KEYS)):
            return
        new = JobRecord.FromString(event.kv.value)
        old, self.stored[new.id] = self.stored.get(new.id, JobRecord()), new
        if old.state in FINAL and not self.may_reopen:
            assert (new.state, new.finished_at) == (old.state, old.finished_at), "it was final"
        assert len(new.attempts) >= len(old.attempts), "a generation went back"
        for before, after in zip(old.attempts, new.attempts, strict=False):
            reopened = before.outcome == pb.OUTCOME_LOST and before.number == len(old.attempts)
            assert before.outcome in (0, after.outcome) or reopened, "a closed attempt changed"
        if len(new.attempts) > len(old.attempts):
            self._started.append(new.id)

    def _check(self, evict, database, state):
        started, self._started = self._started, []
        for job_id in filter(state.runs.__contains__, started):
            self._check_start(state, state.jobs[job_id])
        evict(database, state)
        check(state)
        for job_id, job in state.jobs.items():
            assert job == self.stored[job_id], "memory differs from etcd"
        unfinished = sorted(i for i, job in self.stored.items() if job.state not in FINAL)
        assert list(state.jobs.unfinished) == unfinished
        self._check_silence(state)
        self._check_waiting(state)

    def _check_start(self, state, job):
        spec = state.spec(job)
        for other in filter(None, (job.previous, *specs.must_succeed(spec))):
            assert self.stored[other].state == pb.JOB_STATE_COMPLETED, "it started too early"
        assert all(self.stored[other].state in FINAL for other in spec.after_any)
        needs, members = requirements.needs_of(state, job), members_of(job.attempts[-1])
        teams = [[state.workers[name] for name in (m.worker, *m.partners)] for m in members]
        assert len({team[0].node for team in teams}) == len(teams) == needs.nodes
        for team in teams:
            assert len(team) == max(needs.gpus, 1) and len({worker.node for worker in team}) == 1
            assert all(worker.fits(needs) and not worker.drained for worker in team)
        assert not job.target or job.target in (team[0].node, *(worker.name for worker in team))

    def _check_silence(self, state):
        """Promise 3, to the second."""
        if len({name[0] for name in self.silent_since}) > 1 or state.blackout:
            self._blackout_at = time.time()
        for job_id, run in state.runs.items():
            job = state.jobs[job_id]
            spec, started_at = state.spec(job), seconds_of(job.attempts[-1].started_at)
            for name in self.silent_since.keys() & {worker.name for worker in run.workers}:
                since = max(self.silent_since[name], self.outage_at, started_at)
                usual = (
                    TTL if spec.no_overlap else min(max((since - job.saved_at) / 10, TTL), 5 * TTL)
                )
                graces = self.outage_at + 2 * TTL, self._blackout_at + 3 * TTL
                latest = max(since + (spec.lost_after_seconds or usual), *graces) + 2
                assert time.time() <= latest, f"job {job_id} was not requeued"

    def _check_waiting(self, state):
        """No idle worker could start a waiting job, and each such job is told why it waits."""
        workers = state.workers
        if (
            workers.woken
        ):  # A late worker's beat has come during the commit. The next tick serves it.
            return
        idle = [w for w in workers.values() if w.usable and not (w.holding or w.discarding)]
        for job in (state.jobs[job_id] for job_id in state.jobs.unfinished):
            if job.state != pb.JOB_STATE_QUEUED or jobs.hold(state, time.time() - 1, job):
                continue
            with suppress(NotInMemory):
                described = describe.job_by_id(state, time.time(), job.id)
                assert described.reason and described.message
            submission, needs = state.submission(job), requirements.needs_of(state, job)
            if 0 < submission.record.max_parallel <= submission.running:
                continue
            first_in_line = state.queue.pinned.get(job.target, [job.id])[0]
            ahead = [i for i in state.runs.moved if state.runs[i].is_out_of_touch]
            if job.target in workers and min([first_in_line, *ahead]) != job.id:
                continue
            free_nodes = 0
            for node in {worker.node for worker in idle} - workers.reservations.keys():
                able = [w.name for w in idle if w.node == node and w.fits(needs)]
                is_allowed = job.target in ("", node, *able)
                free_nodes += is_allowed and len(able) >= max(needs.gpus, 1)
            assert free_nodes < needs.nodes, f"job {job.id} could start"


class People:
    def __init__(self, dice):
        self._dice, self._cluster = dice, Cluster(worker_ttl=TTL)
        self._admin, self._judge = self._cluster.client, Judge(self._cluster)
        self._users = [
            self._cluster.client_for(self._admin.create_token(name, "user"))
            for name in ("ann", "bob")
        ]
        self._submits, self._removed, self._is_over = [], set(), False
        programs.registry["bash"] = programs.registry["train"] = self._train
        for name in ("1.sh", "2.sh"):
            Path(name).write_text(name)
        for name, settings in FLEET.items():
            self._cluster.add_worker(name, node=name[0], **settings)

    def _train(self, job, *arguments):
        gpus = set(job.env["CUDA_VISIBLE_DEVICES"].split(","))
        for other in self._cluster.running():
            if other.machine == job.process.machine and other is not job.process:
                assert gpus.isdisjoint(other.env["CUDA_VISIBLE_DEVICES"].split(",")), "a shared GPU"
        job.write("output/model.pt", f"by attempt {job.attempt}")
        job.sleep(0 if self._is_over else self._dice.choice([0, 1, 3, 30]))
        return not self._is_over and self._dice.random() < 0.25

    def take_a_step(self):
        weights = {
            self._submit: 5,
            self._repeat_a_submit: 1,
            self._command: 8,
            self._administer: 3,
            self._break_worker: 2,
            self._mend_worker: 3,
            self._suffer_an_outage: 0.3,
            lambda: time.sleep(self._dice.choice([0.2, 0.2, 1, 1, TTL + 3])): 4,
        }
        (step,) = self._dice.choices([*weights], [*weights.values()])
        step()

    def _some_job(self):
        unfinished = [i for i, job in self._judge.stored.items() if job.state not in FINAL]
        return self._dice.choice([*unfinished, *[*self._judge.stored][-5:], 1])

    def _submit(self):
        dice = self._dice
        options = {name: dice.choice(each) for name, each in OPTIONS.items() if dice.random() < 0.3}
        pinned = {"worker": dice.choice(TARGETS), "gpus": dice.choice([0, 0, 2])}
        options |= dice.choice([dice.choice(NEEDS)] * 2 + [pinned]) | dice.choice(CARE)
        options |= {"request_id": f"r{len(self._submits)}", "share": True, "command": ["train"]}
        link = dice.choice([None, None, None, "after", "after_any", "each", "chain"])
        if link == "chain":
            options |= {"chain": True, "scripts": ["1.sh", "2.sh"]}
        elif link:
            options[link] = self._some_job()
        with suppress(GpuqError):
            user = dice.choice(self._users)
            ids = [job.id for job in user.submit_many(**options)]
            assert self._judge.stored.keys() >= set(ids)
            self._submits.append((user, options, ids))

    def _repeat_a_submit(self):
        if self._submits:
            (user, options, ids), count = self._dice.choice(self._submits), len(self._judge.stored)
            again = []
            with suppress(NotFoundError):
                again = [job.id for job in user.submit_many(**options)]
            assert again == [job_id for job_id in ids if job_id not in self._removed]
            assert len(self._judge.stored) == count

    def _command(self):
        admin, job = self._admin, self._some_job()
        verb = self._dice.choice(
            ["cancel"] * 3 + ["retry", "remove", "approve", "reject", "update"]
        )
        self._judge.may_reopen = verb == "retry"
        with suppress(GpuqError):
            if verb == "remove":
                self._removed.update(each.id for each in admin.remove(job))
            elif verb == "update":
                changes = [{"priority": 3}, {"priority": -1}, {"worker": "a0"}, {"worker": ""}]
                admin.update(job, **self._dice.choice(changes))
            else:
                in_review = admin.reviews() if verb in ("approve", "reject") else []
                getattr(admin, verb)(in_review[0] if in_review else job)
        self._judge.may_reopen = False

    def _administer(self):
        admin, target = self._admin, self._dice.choice(TARGETS)
        verbs = [admin.undrain] * 3 + [admin.drain, admin.forget]
        verbs.append(lambda target: admin.drain(target, now=True))
        verbs.append(
            lambda target: admin.edit_class("big", [target], remove=self._dice.random() < 0.5)
        )
        with suppress(GpuqError):
            self._dice.choice(verbs)(target)

    def _break_worker(self):
        name = self._dice.choice([*FLEET])
        silence = self._dice.choice([self._cluster.cut, self._cluster.kill, self._cluster.freeze])
        whole_node = [other for other in FLEET if other[0] == name[0]]
        for each in self._dice.choice([[name], whole_node]):
            if each not in self._judge.silent_since:
                silence(each)
                self._judge.silent_since[each] = time.time()

    def _mend_worker(self, name=None):
        name = name or self._dice.choice([*self._judge.silent_since, "a0"])
        self._judge.silent_since.pop(name, None)
        self._cluster.mend(name)
        self._cluster.thaw(name)
        if self._cluster.processes[name].status is not None:
            self._cluster.start(name)

    def _suffer_an_outage(self):
        self._judge.outage_at = math.inf
        self._dice.choice([self._cluster.kill, self._cluster.freeze])("coordinator")
        time.sleep(self._dice.choice([0, 6, 30]))
        self._cluster.thaw("coordinator")
        if self._cluster.processes["coordinator"].status is not None:
            self._cluster.start("coordinator")
        self._admin.cluster()
        self._judge.outage_at = time.time()

    def mend_everything(self):
        """Every job that can run then does."""

        def only_hopeless_jobs_are_left():
            time.sleep(1)
            for job in self._admin.reviews():
                with suppress(GpuqError):
                    self._admin.approve(job)
            reasons = [job.reason for job in self._admin.jobs(Cluster.unfinished)]
            causes = ("NO_MATCHING_WORKER", "REJECTED")
            is_explained = all(each in causes for each in reasons[:1])
            return is_explained and all(r in (*causes, "DEPENDENCY", "IN_LINE") for r in reasons)

        self._is_over = True
        for name in FLEET:
            self._mend_worker(name)
        self._cluster.await_workers(*FLEET)
        for node in "abc":
            self._admin.undrain(node)
        until(only_hopeless_jobs_are_left, 900)
        assert sum(job.state == pb.JOB_STATE_COMPLETED for job in self._judge.stored.values()) > 10
