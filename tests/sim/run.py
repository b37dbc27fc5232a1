"""One seed's run: the chaos run's traffic and faults, and a pool's, on a simulated cluster."""

import hashlib
import itertools
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gpuq_sdk.errors import DamagedError
from gpuq_worker.node.cache import claim_alone
from tests.chaos import pools
from tests.chaos.guards import GUARDS
from tests.chaos.history import TTL, History
from tests.chaos.run import REFUSALS, STORE_TROUBLES, cache_counts
from tests.rig.rig import contents, until
from tests.sim import journal
from tests.sim.cluster import ADMIN_SECRET, JOB_KEYS, Cluster
from tests.sim.fakes import courier, rpc
from tests.sim.fakes.cloud import Cloud
from tests.sim.jobs import TABLE_BYTES, Jobs

WORKERS = ["node0-w0", "node0-w1", "node1-w0", "node1-w1", "node2-w0"]
COORDINATORS, MEMBERS = ["one", "two"], ["etcd0", "etcd1", "etcd2"]
# A worker may have one fault of each list at a time.
OF_PROCESSES = ["kill", "freeze", "kill keeper", "kill both", "stop"]
OF_LINKS = ["cut", "reset", *REFUSALS]
# The queue is long and short by turns, since only an idle worker becomes a successor.
UNFINISHED = (8, 2)
POOL = {**pools.LIMITS, "max_nodes": 2, "idle": 3, "join_timeout": 20}


class Result(NamedTuple):
    seed: int
    violations: list
    figures: dict
    digest: str
    """Of the whole history and of every line that a process has logged."""


def run(seed, faults, without=None, keep_in=None):
    """Call it in a simulation. `without` names a guard to take out of the product."""
    if without:
        exec(GUARDS[without].patch, {})
    simulation = _Run(seed, faults)
    simulation.run()
    history = simulation.history
    violations = [*history.violations(), *simulation.judge_pool(), *simulation.untold()]
    violations += (f"a bug: {each}" for each in journal.bugs)
    (history.folder / "log").write_text("".join(journal.lines))
    if keep_in:
        shutil.copytree(history.folder, keep_in, dirs_exist_ok=True)
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(history.folder.iterdir()))))
    figures = history.figures() | {"rentals": len(simulation.cloud.rentals)}
    return Result(seed, violations, figures, digest.hexdigest())


class _Run:
    def __init__(self, seed, faults):
        self._seed, self._faults_left = seed, faults
        self._busy, self._strangers = set(), itertools.count()
        self.history = History(Path("history"), seed, TABLE_BYTES)
        self._cluster = Cluster(COORDINATORS, MEMBERS, worker_ttl=TTL, second_look=9)
        self._cluster.etcd.data.observers.append(self._record)
        self._jobs = Jobs(self._cluster, self.history)
        for name in WORKERS:
            self._cluster.add_worker(name, node=name.partition("-")[0], wait=False)
        self._cluster.await_workers(*WORKERS)
        self._cluster.client.add_receiver("json://flaky")
        self.cloud = Cloud(self._cluster)
        # The checker tells a worker by its name.
        self._cluster.client.add_pool("node", **POOL, **self.cloud.pool)
        self.cloud.usual_fault = pools.fault_source(seed)

    def run(self):
        dice = random.Random(self._seed)
        # Some seeds have few faults at a time, since an outage excuses a late requeue.
        lanes = [self._break_worker] * dice.choice([3, 4, 5, 6])
        lanes += [self._break_server] * dice.choice([0, 1, 2, 3])
        lanes += [self._break_rental, self._alter_cache]
        with ThreadPoolExecutor(len(lanes) + 1) as threads:
            tasks = [threads.submit(self._submit_and_cancel, dice)]
            for number, lane in enumerate(lanes):
                tasks.append(threads.submit(self._repeat, lane, f"{self._seed}/{number}"))
        for task in tasks:
            task.result()
        self._settle()

    def _repeat(self, lane, seed):
        dice = random.Random(seed)
        while self._faults_left > 0:
            lane(dice)

    def _break_worker(self, dice):
        seconds = dice.choice([0.01, 0.05, 0.05, 0.1, 0.2, 0.2, 0.5, 0.5, 1, 1, 2, TTL + 3])
        self._fault(dice.choice(WORKERS), dice.choice(OF_PROCESSES + OF_LINKS), seconds)
        time.sleep(dice.uniform(0, 0.2))

    def _break_server(self, dice):
        target = dice.choice([*COORDINATORS, *COORDINATORS, *MEMBERS, "store", "store"])
        kinds = ["kill", "freeze", "cut"]
        kinds += STORE_TROUBLES if target == "store" else []
        kinds += ["cut from etcd", "stop"] if target in COORDINATORS else []
        self._fault(target, dice.choice(kinds), dice.choice([0.05, 0.3, 0.3, 1, 1, 2, 7, 3 * TTL]))
        time.sleep(dice.choice([0.1, 0.5, 0.5, 1, 1, 3, 3, 4 * TTL]))

    def _break_rental(self, dice):
        time.sleep(dice.uniform(1, 20))
        if self._cluster.client.pools()[0].stopped:
            self._cluster.client.resume_pool("node")
        if not self.cloud.billed or self._faults_left <= 0:
            return
        machine = dice.choice(self.cloud.billed)
        began, seconds = time.time(), dice.choice([0, 1, TTL + 3])
        self._faults_left -= 1
        if seconds:
            self.cloud.stop(machine)
            time.sleep(seconds)
            self.cloud.start_again(machine)
        else:
            self.cloud.end(machine)
        # A machine that does not come back is a fault for as long as gpuq may count on it.
        ended = time.time() + (0 if seconds and not machine.ended_at else 10 * TTL)
        self.history.note("faults", target=machine.worker, how="kill", began=began, ended=ended)

    def _alter_cache(self, dice):
        """Alters a byte of a cached table, which a later restore must notice."""
        time.sleep(2)
        seals = list(self._cluster.state_dir(f"node{dice.randrange(3)}").glob("cache/saved-*/seal"))
        entry = dice.choice(seals).parent if seals else None
        with ExitStack() as claim:
            if entry is not None and claim_alone(entry, claim):
                files = filter(Path.is_file, (entry / "data").rglob("*"))
                file = max(files, key=os.path.getsize, default=None)
                if file is not None:
                    with file.open("r+b") as opened:
                        opened.seek(dice.randrange(max(os.path.getsize(file), 1)))
                        opened.write(b"?")
                    file.touch()

    def _fault(self, target, how, seconds):
        place = target, how in OF_LINKS and target in WORKERS
        if place in self._busy or self._faults_left <= 0:
            return
        self._busy.add(place)
        self._faults_left -= 1
        began = time.time()
        with self._broken(target, how):
            time.sleep(seconds)
        self.history.note("faults", target=target, how=how, began=began, ended=time.time())
        self._busy.remove(place)
        if (target, False) not in self._busy and self._cluster.processes[target].status is not None:
            self.history.note("exits", worker=target, after=how)
            self._cluster.start(target)

    @contextmanager
    def _broken(self, target, how):
        cluster = self._cluster
        if how in ("kill keeper", "kill both") and (keeper := cluster.keeper(target)):
            journal.note(f"kills the keeper of {target}")
            keeper.signal(signal.SIGKILL)
        if how in ("kill", "kill both", "stop"):
            cluster.signal(target, signal.SIGTERM if how == "stop" else signal.SIGKILL)
            yield
            cluster.kill(target)
            cluster.start(target)
        elif how == "freeze":
            cluster.freeze(target)
            yield
            cluster.thaw(target)
        elif how in ("cut", "reset", "cut from etcd"):
            cluster.cut(target, *(MEMBERS if how == "cut from etcd" else ()))
            yield
            if how == "reset":
                cluster.reset(target)
            cluster.mend(target)
        elif how == "certificate expired":
            with cluster.detour(target, rpc.EXPIRED_CERTIFICATE):
                yield
        elif how == "token unknown":
            stranger = f"stranger{next(self._strangers)}"
            cluster.add_coordinator(stranger, prefix=stranger)
            with cluster.detour(target, f"{stranger}:7000"):
                yield
            cluster.kill(stranger)
        elif how in STORE_TROUBLES:
            cluster.store.trouble = how
            yield
            cluster.store.trouble = None
        else:
            yield

    def _submit_and_cancel(self, dice):
        cluster = self._cluster
        for number in itertools.count():
            most = UNFINISHED[number // 12 % len(UNFINISHED)]
            while len(waiting := cluster.client.jobs(cluster.unfinished)) >= most:
                if self._faults_left <= 0:
                    return
                time.sleep(2)
            if self._faults_left <= 0:
                return
            steps, name = dice.randint(2, 8), f"job{number}"
            fatal_step = dice.randint(1, steps) if dice.random() < 0.3 else 0
            is_group, no_overlap = dice.random() < 0.2, dice.random() < 0.1
            job_id = cluster.submit(
                self._jobs.in_group if is_group else self._jobs.alone,
                steps,
                fatal_step,
                not no_overlap,
                name=name,
                nodes=2 if is_group else None,
                checkpoint_every=1,
                grace=2,
                retries=2,
                no_overlap=no_overlap,
            )
            self.history.note("submits", id=job_id, name=name, steps=steps, no_overlap=no_overlap)
            if waiting and dice.random() < 0.1:
                cluster.client.cancel(dice.choice(waiting).id)

    def _record(self, event):
        if event.kv.value and event.kv.key.startswith(JOB_KEYS):
            self.history.note(
                "records", revision=event.kv.mod_revision, record=event.kv.value.hex()
            )

    def _settle(self):
        cluster, client = self._cluster, self._cluster.client
        self.cloud.usual_fault = lambda operation: None
        with suppress(AssertionError):  # The checker names what is stuck.
            until(lambda: time.sleep(1) or not client.jobs(cluster.unfinished), 600)
        for job in client.jobs():
            if job.state.final:
                self._check_pointers(client.get(job.id))
        with suppress(AssertionError):
            until(lambda: not cluster.running(), 20)
        with suppress(AssertionError):
            until(
                lambda: time.sleep(1) or not (self.cloud.billed or client.pools()[0].machines), 300
            )
        files = contents(cluster.folder / "nodes")
        leaks = [str(file) for file, data in files.items() if ADMIN_SECRET.encode() in data]
        self.history.note("end", processes=[each.pid for each in cluster.running()], leaks=leaks)
        self.history.note("cache", **cache_counts("".join(journal.lines)))

    def _check_pointers(self, job):
        """The result and every checkpoint that the job still lists must be whole in the store."""
        # A fetch of unstored files goes to their node, over a connection that is not simulated.
        result = [0] if job.result and not job.result_is_unstored else []
        for number in [each.number for each in job.checkpoints] + result:
            try:
                files = self._cluster.files(job.id, checkpoint=number or None)
            except DamagedError as error:
                self.history.note("damage", id=job.id, error=str(error))
            else:
                if job.state == "COMPLETED" and not number:
                    self.history.note("results", id=job.id, saved=files.get("b.pt", b"").decode())

    def judge_pool(self):
        (pool,) = self._cluster.client.pools()
        return [f"the pool: {each}" for each in pools.judge(self.cloud, pool.spent, POOL)]

    def untold(self):
        """Every ending must have been told at least once."""
        client = self._cluster.client
        with suppress(AssertionError):
            until(lambda: time.sleep(1) or not client.receivers()[0].waiting, 900)
        words = {"COMPLETED": "has completed", "FAILED": "has failed", "CANCELLED": "was cancelled"}
        told = set(courier.titles())
        return [
            f"nobody was told that job {job.id} is {job.state}"
            for job in client.jobs()
            if job.state.final and f"Job {job.id} ({job.name}) {words[job.state]}" not in told
        ]
