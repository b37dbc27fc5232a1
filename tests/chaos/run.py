"""A seeded run: real processes under steady traffic, killed, frozen and partitioned at random."""

import itertools
import json
import random
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import grpc
import psutil
from pyetcd import etcdrpc

from gpuq_coordinator.state.etcd import end_of
from gpuq_sdk.errors import DamagedError, NotFoundError, UnavailableError
from tests.chaos.history import TTL, History
from tests.rig import Link, Rig, Servers, background, until
from tests.rig.rig import contents

WORKERS = [f"node{node}-w{index}" for node in range(4) for index in range(2)]
COORDINATORS, MEMBERS = ["one", "two"], ["etcd0", "etcd1", "etcd2"]
UNFINISHED = 12
WITHOUT_GENERATION_CHECK = """
from gpuq_coordinator import main
from gpuq_coordinator.rules import attempts, views

# Else a stale copy is told to end, and only by luck writes before it hears.
def assignments(state, worker, followed, current=views.assignments):
    message = current(state, worker, followed)
    for job_id, generation in worker.reported:
        if job_id in state.runs and job_id not in worker.holding:
            message.assignments.add(fence={"job_id": job_id, "generation": generation})
    return message

attempts.is_open = lambda state, fence, worker: fence.job_id in state.runs
views.assignments = assignments
main.main()
"""


class Chaos:
    def __init__(self, folder, seed, stack, fenced):
        self.seed, self.history = seed, History(folder / "history", seed)
        self._busy, self._lock, self._over = set(), threading.Lock(), threading.Event()
        self._count = 0
        # A stale copy can do harm only while the next attempt still runs.
        self._steps = (2, 8) if fenced else (15, 20)
        # The link of a member carries what its peers send it; a coordinator's, its calls to etcd.
        self._links = {
            n: stack.enter_context(closing(Link()))
            for n in (*WORKERS, *COORDINATORS, *MEMBERS, "store")
        }
        self.servers = servers = stack.enter_context(
            closing(Servers(folder / "servers", etcd=False))
        )
        self._members = servers.start_members(3, lambda name, port: self._links[name].to(port))
        store = {
            "GPUQ_STORE": f"https://{self._links['store'].to(servers.config.store_port)}",
            # Shorter than the faults, so that a leader that is cut off still has deletes to make.
            "GPUQ_SECOND_LOOK": "3s",
        }
        variables = {
            name: store | {"GPUQ_ETCD": ",".join(map(self._links[name].to, self._members.values()))}
            for name in COORDINATORS
        }
        launcher = None if fenced else [sys.executable, "-c", WITHOUT_GENERATION_CHECK]
        self.rig = rig = stack.enter_context(
            closing(Rig(folder, servers, variables, launcher, worker_ttl=TTL))
        )
        rig.ready()
        for name in WORKERS:
            # With --coordinator, a worker follows no standby's pointer around its link.
            tunnel = ",".join(map(self._links[name].to, rig.ports.values()))
            rig.add_worker(
                name, "--coordinator", tunnel, node=name[:5], link=self._links[name], wait=False
            )
        rig.await_workers(*WORKERS)

    def run(self, seconds, faults, lanes):
        """Each lane makes one fault after another, drawn from a generator of its own."""
        deadline = time.monotonic() + seconds
        self._goes_on = lambda: time.monotonic() < deadline or self._count < faults
        with background() as pool:
            recorder, traffic = pool.submit(self._record), pool.submit(self._submit_and_cancel)
            try:
                tasks = [
                    pool.submit(lane, self, random.Random(f"{self.seed}/{i}"))
                    for i, lane in enumerate(lanes)
                ]
                for task in (*tasks, traffic):
                    task.result()
                self._settle()
            finally:
                self._goes_on = lambda: False
                self._over.set()
            recorder.result(30)

    def workers_lane(self, generator):
        while self._goes_on():
            how = generator.choice(
                ["kill", "freeze", "cut", "reset", "kill keeper", "kill both", "stop"]
            )
            self._fault(
                generator.choice(WORKERS), how, generator.choice([0.2, 0.5, 1, 1, 2, TTL + 3])
            )
            time.sleep(generator.uniform(0, 0.6))

    def servers_lane(self, generator):
        while self._goes_on():
            target = generator.choice([*COORDINATORS, *COORDINATORS, *MEMBERS, "store"])
            self._fault(
                target,
                generator.choice(["kill", "freeze", "cut"]),
                generator.choice([0.3, 1, 2, 7, 3 * TTL]),
            )
            time.sleep(generator.choice([0.5, 3, 4 * TTL]))

    def zombies_lane(self, generator):
        """Only the fault that the generation check exists for."""
        while self._goes_on():
            self._fault(
                generator.choice(WORKERS[::2] + WORKERS[1:2]),
                "freeze",
                TTL + generator.uniform(2, 4),
            )

    def _fault(self, target, how, seconds):
        with self._lock:
            if target in self._busy:
                return
            self._busy.add(target)
            self._count += 1
        owner, began = self.servers if target in (*MEMBERS, "store") else self.rig, time.time()
        if how in ("kill keeper", "kill both"):
            with suppress(StopIteration, psutil.Error):  # A worker that is still starting has none.
                owner.keeper(target).kill()
        if how in ("kill", "kill both"):
            owner.kill(target)
        elif how == "stop":
            owner.signal(target, 15)
        elif how == "freeze":
            owner.freeze(target)
        elif how != "kill keeper":
            self._links[target].cut()
        time.sleep(seconds)
        if how == "reset":
            self._links[target].reset()
        self._links[target].mend()
        if how == "freeze":
            owner.thaw(target)
        elif how in ("kill", "kill both", "stop"):
            owner.kill(target)
            owner.start(target)
        self.history.note("faults", target=target, how=how, began=began, ended=time.time())
        with self._lock:
            self._busy.remove(target)

    def _submit_and_cancel(self):
        generator, client = (
            random.Random(self.seed),
            self.rig.client_for(self.rig.env["GPUQ_JOIN"], patience=120),
        )
        for number in itertools.count():
            while (
                len(waiting := client.jobs(self.rig.unfinished)) >= UNFINISHED and self._goes_on()
            ):
                time.sleep(0.3)
            if not self._goes_on():
                return
            arguments, name = (
                [str(self.history.folder), str(generator.randint(*self._steps))],
                f"job{number}",
            )
            options = {"checkpoint_every": 0.5, "grace": 2, "no_overlap": generator.random() < 0.1}
            job = client.submit(
                arguments, script=Path(__file__).with_name("job.sh"), name=name, **options
            )
            self.history.note(
                "submits",
                id=job.id,
                name=name,
                steps=int(arguments[1]),
                no_overlap=options["no_overlap"],
            )
            if waiting and generator.random() < 0.1:
                client.cancel(generator.choice(waiting).id)

    def _record(self):
        """Every version of every job's record, from etcd itself."""
        root, revision = f"/{self.rig.config.prefix}/v1/".encode(), 1
        for port in itertools.cycle(self._members.values()):
            last_round = self._over.is_set()
            create = etcdrpc.WatchCreateRequest(
                key=root, range_end=end_of(root), start_revision=revision
            )
            with self.servers.etcd_channel(port) as channel, suppress(grpc.RpcError):
                for response in etcdrpc.WatchStub(channel).Watch(
                    iter([etcdrpc.WatchRequest(create_request=create)]), timeout=3
                ):
                    assert not response.compact_revision, (
                        "the recorder fell behind etcd's compaction"
                    )
                    for event in response.events:
                        revision = event.kv.mod_revision + 1
                        if event.kv.value and event.kv.key[len(root) :].startswith(
                            (b"jobs/", b"finished/")
                        ):
                            self.history.note(
                                "records", revision=revision - 1, record=event.kv.value.hex()
                            )
            if last_round:
                return
            self._over.wait(0.05)

    def _check_pointers(self, job):
        """Every checkpoint that the job still lists must be whole in the store."""
        for number in (each.number for each in job.checkpoints if job.state.final):
            folder = self.rig.folder / "pointers" / f"{job.id}-{number}"
            try:
                self.rig.client.fetch(job.id, folder, checkpoint=number)
            except DamagedError as error:
                self.history.note("damage", id=job.id, error=str(error))

    def _settle(self):
        rig = self.rig
        with suppress(AssertionError):  # The checker names what is stuck.
            until(lambda: not rig.client.jobs(rig.unfinished), 120)
        for job in rig.client.jobs():
            self._check_pointers(job)
            with suppress(NotFoundError, UnavailableError):
                if job.state == "COMPLETED":
                    self.history.note(
                        "results", id=job.id, saved=(rig.fetch(job.id) / "b.pt").read_text()
                    )

        def leftovers():
            found = []
            for process in rig.marked():
                with suppress(psutil.Error):
                    found += [process.pid] * ("GPUQ_JOB_ID" in process.environ())
            return found

        with suppress(AssertionError):
            until(lambda: not leftovers(), 20)
        keys = [self.servers.cluster.secret(name).encode() for name in ("store", "admin")]
        files = contents(rig.folder / "nodes")
        leaks = [str(file) for file in files if any(key in files[file] for key in keys)]
        self.history.note("end", processes=leftovers(), leaks=leaks)


def run(folder, seed, seconds=0, faults=0, fenced=True):
    """Returns the violations and the figures. The history stays in the folder."""
    lanes = (
        [Chaos.workers_lane] * 4 + [Chaos.servers_lane] * 2 if fenced else [Chaos.zombies_lane] * 2
    )
    with ExitStack() as stack:
        chaos = Chaos(folder, seed, stack, fenced)
        chaos.run(seconds, faults, lanes)
    violations = list(chaos.history.violations())
    (folder / "history" / "violations.json").write_text(json.dumps(violations, indent=1))
    return violations, chaos.history.figures()
