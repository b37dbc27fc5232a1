"""A seeded run: real processes under steady traffic, killed, frozen and partitioned at random."""

import itertools
import json
import random
import re
import signal
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import grpc
import psutil
from pyetcd import etcdrpc

from gpuq_cli.local import parts
from gpuq_coordinator.etcd.client import end_of
from gpuq_sdk.errors import DamagedError
from gpuq_worker.node.cache import claim_alone
from tests.chaos.guards import GUARDS, variables_without
from tests.chaos.history import TTL, History
from tests.rig import Link, Rig, Servers, background, until
from tests.rig.rig import contents, free_port
from tests.rig.store_admin import StoreUser

WORKERS = [f"node{node}-w{index}" for node in range(4) for index in range(2)]
COORDINATORS, MEMBERS = ["one", "two"], ["etcd0", "etcd1", "etcd2"]
# The queue is long and short by turns, since only an idle worker becomes a successor.
UNFINISHED = (12, 4)
MOST_EXTRA_SECONDS = 240
NETWORK = {"GPUQ_NETWORK": "lab", "GPUQ_PEER_ADDRESS": "127.0.0.1"}
STORE_TROUBLES = ["full", "read-only", "keys refused"]
REFUSALS = ["certificate expired", "token unknown"]


class Chaos:
    def __init__(self, folder, seed, stack, without):
        """`without` names a guard to take out of the product, if any."""
        self.seed, self.history = seed, History(folder / "history", seed)
        self._busy, self._lock, self._over = set(), threading.Lock(), threading.Event()
        self._count, self._unfinished = 0, UNFINISHED[:1] if without else UNFINISHED
        # A stale copy can do harm only while the next attempt still runs.
        self._steps = (15, 20) if without == "generation-check" else (2, 8)
        self._share_that_dies = 0 if without == "generation-check" else 0.3
        self._share_of_groups = {None: 0.2, "confirmation": 1}.get(without, 0)
        patch = variables_without(without, folder / "patch") if without else {}
        # The link of a member carries what its peers send it; a coordinator's, its calls to etcd.
        self._links = {
            n: stack.enter_context(closing(Link()))
            for n in (*WORKERS, *COORDINATORS, *MEMBERS, "store")
        }
        self.servers = servers = stack.enter_context(
            closing(Servers(folder / "servers", etcd=False))
        )
        self._members = servers.start_members(3, lambda name, port: self._links[name].to(port))
        self._store_user = StoreUser(servers)
        shared = {
            "GPUQ_STORE": f"https://{self._links['store'].to(servers.config.minio_port)}",
            # Longer than a fail-over and shorter than the longest cut, so that a leader that is cut
            # off still has deletes to make when its successor has committed.
            "GPUQ_SECOND_LOOK": "9s",
            **self._store_user.variables,
            **patch,
        }
        variables = {
            name: shared
            | {"GPUQ_ETCD": ",".join(map(self._links[name].to, self._members.values()))}
            for name in COORDINATORS
        }
        self.rig = rig = stack.enter_context(
            closing(Rig(folder, servers, variables, worker_ttl=TTL))
        )
        expired = {"GPUQ_TLS_CERT": str(servers.expired_certificate(folder / "expired"))}
        self._refusers = {
            "certificate expired": self._start_stranger("expired", expired),
            "token unknown": self._start_stranger("empty", {}),
        }
        rig.ready()
        for name in WORKERS:
            # With --coordinator, a worker follows no standby's pointer around its link.
            tunnel = ",".join(map(self._links[name].to, rig.ports.values()))
            rig.add_worker(
                name,
                "--coordinator",
                tunnel,
                node=name[:5],
                link=self._links[name],
                env=patch | NETWORK,
                wait=False,
            )
        rig.await_workers(*WORKERS)

    def _start_stranger(self, name, variables):
        """A coordinator of an empty cluster, which a worker can be led to. Returns its port."""
        config = replace(self.rig.config, port=free_port(), prefix=name)
        part = parts.coordinator(self.servers.cluster, config)
        self.rig.start(replace(part, name=name, env=part.env | variables))
        return config.port

    def run(self, seconds, faults, lanes, covers_caches):
        """Each lane makes one fault after another, drawn from a generator of its own.

        How many jobs a minute holds depends on the machine. So with `covers_caches`, the run lasts until it
        has seen a warming and a resume from the cache.
        """
        deadline = time.monotonic() + seconds

        def goes_on():
            over = time.monotonic() - deadline
            if over < 0 or self._count < faults:
                return True
            return (
                covers_caches
                and over < MOST_EXTRA_SECONDS
                and not all(self._cache_counts().values())
            )

        self._goes_on = goes_on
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
            target = generator.choice(WORKERS)
            kinds = ["kill", "freeze", "cut", "reset", "kill keeper", "kill both", "stop"]
            how = generator.choice(kinds + REFUSALS)
            self._fault(target, how, generator.choice([0.2, 0.5, 1, 1, 2, TTL + 3]))
            time.sleep(generator.uniform(0, 0.6))

    def servers_lane(self, generator):
        while self._goes_on():
            target = generator.choice([*COORDINATORS, *COORDINATORS, *MEMBERS, "store", "store"])
            kinds = ["kill", "freeze", "cut", *(STORE_TROUBLES if target == "store" else [])]
            self._fault(target, generator.choice(kinds), generator.choice([0.3, 1, 2, 7, 3 * TTL]))
            time.sleep(generator.choice([0.5, 3, 4 * TTL]))

    def caches_lane(self, generator):
        """Alters a byte of a cached table, which a later restore must notice."""
        while self._goes_on():
            # The last two errors mean that there is nothing to choose from.
            with suppress(OSError, IndexError, ValueError):
                files = self.rig.folder.glob("nodes/*/cache/saved-*/seal")
                folder = generator.choice(list(files)).with_name("data")
                file = max(folder.rglob("*"), key=lambda each: each.stat().st_size)
                # A file that has left the cache belongs to a job, so hold the entry as a worker does.
                with ExitStack() as claim:
                    if claim_alone(folder.parent, claim):
                        opened = claim.enter_context(file.open("r+b"))
                        opened.seek(generator.randrange(max(file.stat().st_size, 1)))
                        opened.write(b"?")
            time.sleep(1)

    def zombies_lane(self, generator):
        """Only the fault that the generation check exists for."""
        while self._goes_on():
            self._fault(
                generator.choice(WORKERS[::2] + WORKERS[1:2]),
                "freeze",
                TTL + generator.uniform(2, 4),
            )

    def stalls_lane(self, generator):
        """A worker misses a save or two of its job, and is not lost."""
        while self._goes_on():
            self._fault(generator.choice(WORKERS), "freeze", 1.5)

    def refusals_lane(self, generator):
        while self._goes_on():
            self._fault(generator.choice(WORKERS), generator.choice(REFUSALS), 2)

    def store_lane(self, generator):
        while self._goes_on():
            self._fault("store", generator.choice(STORE_TROUBLES), 4)
            time.sleep(2)

    def _fault(self, target, how, seconds):
        with self._lock:
            if target in self._busy:
                return
            self._busy.add(target)
            self._count += 1
        began = time.time()
        with self._broken(target, how):
            time.sleep(seconds)
        self.history.note("faults", target=target, how=how, began=began, ended=time.time())
        if target in WORKERS and self.rig.children[target].poll() is not None:
            self.history.note("exits", worker=target, after=how)
            self.rig.start(target)
        with self._lock:
            self._busy.remove(target)

    @contextmanager
    def _broken(self, target, how):
        owner = self.servers if target in (*MEMBERS, "store") else self.rig
        link = self._links[target]
        if how in ("kill keeper", "kill both"):
            with suppress(StopIteration, psutil.Error):  # A worker that is still starting has none.
                owner.keeper(target).kill()
        if how in ("kill", "kill both", "stop"):
            owner.signal(target, signal.SIGTERM if how == "stop" else signal.SIGKILL)
            yield
            owner.kill(target)
            owner.start(target)
        elif how == "freeze":
            owner.freeze(target)
            yield
            owner.thaw(target)
        elif how in ("cut", "reset"):
            link.cut()
            yield
            if how == "reset":
                link.reset()
            link.mend()
        elif how in REFUSALS:
            link.detours = dict.fromkeys(self.rig.ports.values(), self._refusers[how])
            link.reset()
            yield
            link.detours = {}
            link.reset()
        elif how in STORE_TROUBLES:
            with self._store_user.trouble(how):
                yield
        else:
            yield

    def _submit_and_cancel(self):
        generator, client = (
            random.Random(self.seed),
            self.rig.client_for(self.rig.env["GPUQ_JOIN"], patience=120),
        )
        for number in itertools.count():
            most = self._unfinished[number // 12 % len(self._unfinished)]
            while len(waiting := client.jobs(self.rig.unfinished)) >= most and self._goes_on():
                time.sleep(0.3)
            if not self._goes_on():
                return
            steps, name = generator.randint(*self._steps), f"job{number}"
            fatal_step = (
                generator.randint(1, steps) if generator.random() < self._share_that_dies else 0
            )
            arguments = [str(self.history.folder), str(steps), str(fatal_step)]
            options = {"checkpoint_every": 0.5, "grace": 2, "no_overlap": generator.random() < 0.1}
            options["retries"] = 2
            is_group = generator.random() < self._share_of_groups
            script = Path(__file__).with_name("group.sh" if is_group else "job.sh")
            job = client.submit(
                arguments, script=script, name=name, nodes=2 if is_group else None, **options
            )
            self.history.note(
                "submits",
                id=job.id,
                name=name,
                steps=steps,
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
        """The result and every checkpoint that the job still lists must be whole in the store."""
        for number in [each.number for each in job.checkpoints] + ([0] if job.result else []):
            folder = self.rig.folder / "pointers" / f"{job.id}-{number}"
            try:
                self.rig.client.fetch(job.id, folder, checkpoint=number or None)
            except DamagedError as error:
                self.history.note("damage", id=job.id, error=str(error))
            else:
                if job.state == "COMPLETED" and not number:
                    self.history.note("results", id=job.id, saved=(folder / "b.pt").read_text())

    def _settle(self):
        rig = self.rig
        with suppress(AssertionError):  # The checker names what is stuck.
            until(lambda: not rig.client.jobs(rig.unfinished), 120)
        for job in rig.client.jobs():
            if job.state.final:
                self._check_pointers(job)

        def leftovers():
            found = []
            for process in rig.marked():
                with suppress(psutil.Error):
                    found += [process.pid] * ("GPUQ_JOB_ID" in process.environ())
            return found

        with suppress(AssertionError):
            until(lambda: not leftovers(), 20)
        keys = [self.servers.cluster.secret(name).encode() for name in ("store", "admin")]
        keys.append(self._store_user.variables["GPUQ_STORE_SECRET_KEY"].encode())
        files = contents(rig.folder / "nodes")
        leaks = [str(file) for file in files if any(key in files[file] for key in keys)]
        self.history.note("end", processes=leftovers(), leaks=leaks)
        self.history.note("cache", **self._cache_counts())

    def _cache_counts(self):
        return cache_counts("".join(map(self.rig.log, WORKERS)))


def cache_counts(logs):
    return {
        "warmings": len(re.findall(r"prepared job \d+ ahead", logs)),
        "resumes with no download": logs.count("and 0 B was downloaded"),
    }


def run(folder, seed, seconds=0, faults=0, without=None):
    """Returns the violations and the figures. The history stays in the folder."""
    lanes = [Chaos.workers_lane] * 4 + [Chaos.servers_lane] * 2 + [Chaos.caches_lane]
    if without:
        lanes = [getattr(Chaos, f"{GUARDS[without].lane}_lane")] * 2
    with ExitStack() as stack:
        chaos = Chaos(folder, seed, stack, without)
        chaos.run(seconds, faults, lanes, covers_caches=not without)
    violations = list(chaos.history.violations())
    (folder / "history" / "violations.json").write_text(json.dumps(violations, indent=1))
    return violations, chaos.history.figures()
