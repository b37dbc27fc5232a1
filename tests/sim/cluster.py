"""A simulated cluster, whose every process can be killed, frozen or cut off."""

import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from gpuq_coordinator.etcd.sealing import Keyring
from gpuq_coordinator.rules.model.records import Settings as RuleSettings
from gpuq_coordinator.server import Server
from gpuq_coordinator.settings import Config, ConfiguredToken, WebSettings
from gpuq_coordinator.store.bucket import StoreSettings
from gpuq_sdk import Client, Jobs
from gpuq_sdk import join as joins
from gpuq_sdk.contract.units import GIB
from gpuq_sdk.files import remove_tree
from gpuq_sdk.v1.fleet_pb2 import ROLE_ADMIN, Gpu
from gpuq_sdk.v1.handover_pb2 import Handover
from gpuq_worker.agent.agent import Agent
from gpuq_worker.agent.settings import Settings
from gpuq_worker.node.guests import Guests
from gpuq_worker.node.state_folder import Node
from tests.rig.rig import contents, until
from tests.sim import journal
from tests.sim.fakes import kernel, network, programs, rpc, store
from tests.sim.fakes.etcd import Etcd
from tests.sim.fakes.kernel import Process
from tests.sim.launch import ROOT

VERSION = "1.0"
JOB_KEYS = (b"/gpuq/v1/jobs/", b"/gpuq/v1/finished/")
ADMIN_SECRET = "the-secret-of-the-simulated-admin"


class Cluster:
    """Its methods block, and are named like those of the rig of real processes."""

    unfinished = Jobs(states=["QUEUED", "PENDING_REVIEW", "RUNNING"], all_users=True)

    def __init__(self, coordinators=("coordinator",), members=("etcd",), **settings):
        """`settings` are those of _config()."""
        self.folder, self._settings = Path(ROOT), settings
        self.processes, self.servers, self._starters = {}, {}, {}
        self.etcd, self.store = Etcd(members), store.bucket
        for name in members:
            self._add(name, lambda name=name: self.etcd.start(name))
        self._add("store", self.store.start)
        self._addresses = [f"{name}:7000" for name in coordinators]
        for name in coordinators:
            self.add_coordinator(name)
        self.join = joins.encode(self._config(coordinators[0], **settings).join(ADMIN_SECRET))
        self.client = self.client_for(self.join)
        self.worker_join = self.client.create_token("nodes", "worker")

    def _config(self, name, prefix="gpuq", worker_ttl=15, second_look=60, keep=0):
        address = f"{name}:7000"
        return Config(
            listen=address,
            addresses=[address, *(each for each in self._addresses if each != address)],
            server_name="",
            ca=b"the simulated CA",
            certificate=self.folder / "certificate",
            key=self.folder / "key",
            credentials=None,
            etcd=self.etcd.addresses,
            etcd_credentials=None,
            etcd_quota=2 * GIB,
            etcd_copy_file=self.folder / "etcd-copy",
            keyring=Keyring(["the key of the simulated cluster"]),
            store=StoreSettings(store.URL, "", "gpuq", prefix, "us-east-1", None, None),
            web=WebSettings("127.0.0.1", 7002, 2, ""),
            tokens=[ConfiguredToken("admin", ROLE_ADMIN, ADMIN_SECRET)],
            rules=RuleSettings(worker_ttl=worker_ttl, version=VERSION),
            keep=keep,
            second_look=second_look,
            rented_file=None,
        )

    def client_for(self, join, patience=600):
        return Client(join, patience=patience, on_note=journal.note)

    def add_coordinator(self, name, **changes):
        async def serve():
            server = self.servers[name] = Server(self._config(name, **self._settings | changes))
            await server._serve(server._grpc_server())

        self._add(name, lambda: _run(Process(name), serve()))

    def add_worker(self, name, /, node=None, join=None, gpu=None, vram=24, wait=True, **changes):
        """`gpu` is the index of its GPU, which has `vram` GiB. `changes` are to the worker's settings."""
        node_name = node or f"{name}-node"
        card = None
        if gpu is not None:
            uuid = f"GPU-{node_name}-{gpu}"
            card = Gpu(index=gpu, uuid=uuid, model="NVIDIA A100", memory_bytes=vram * GIB)

        async def work():
            state = Node(self.state_dir(node_name))
            state.worker_dir(name).mkdir(exist_ok=True)
            guests = Guests(state, trusts_users=True, pass_env=[], mounts=[])
            own = {"name": name, "node_name": node_name, "gpu": card, "guests": guests}
            own["join"] = joins.decode(join or self.worker_join)
            await Agent(Settings(**_WORKER | own | changes), state, Handover()).run()

        self._add(name, lambda: _run(Process(name, node_name), work()))
        if wait:
            self.await_workers(name)
        return name

    def add_workers(self, *names, **options):
        for name in names:
            self.add_worker(name, wait=False, **options)
        self.await_workers(*names)

    def await_workers(self, *names):
        def have_joined():
            ready = {w.name: w.pid for w in self.client.workers() if "the store" not in w.message}
            return all(ready.get(name) == self.processes[name].pid for name in names)

        until(have_joined)

    def state_dir(self, node):
        return self.folder / "nodes" / node

    def _add(self, name, starter):
        self._starters[name] = starter
        self.start(name)

    def start(self, name):
        journal.note(f"starts {name}")
        self.processes[name] = self._starters[name]()

    def signal(self, name, number):
        journal.note(f"sends {signal.Signals(number).name} to {name}")
        self.processes[name].signal(number)

    def kill(self, name):
        self.signal(name, signal.SIGKILL)

    def freeze(self, name):
        self.signal(name, signal.SIGSTOP)

    def thaw(self, name):
        self.signal(name, signal.SIGCONT)

    def signal_node(self, node, number):
        """Signals a machine's workers, keepers and jobs together."""
        journal.note(f"sends {signal.Signals(number).name} to all of {node}")
        for process in [each for each in kernel.processes.values() if each.machine == node]:
            process.signal(number)

    def keeper(self, name):
        children = self.processes[name].children()
        return next((each for each in children if each.name.endswith("/keeper")), None)

    def cut(self, name, *others):
        """Cuts it off from these processes, or else from all."""
        journal.note(f"cuts {name} off from {', '.join(others) or 'all'}")
        for other in others or [network.EVERYONE]:
            network.cut(name, other)

    def mend(self, name):
        journal.note(f"mends the link of {name}")
        network.mend(name)

    def with_its_reply_lost(self, call, is_made):
        """Makes a call from a process that hears nothing until the call has taken effect."""
        network.hold_replies("caller")
        answer = self.in_background(call, "caller")
        until(is_made)
        self.reset("caller")
        self.mend("caller")
        return answer.result(60)

    def in_background(self, work, name="background"):
        """Returns a future."""
        return Process(name).context.run(ThreadPoolExecutor(1).submit, work)

    def restart(self, name):
        self.kill(name)
        self.start(name)

    def terminate(self, name):
        """Returns its exit code."""
        self.signal(name, signal.SIGTERM)
        until(lambda: self.processes[name].status is not None, 600)
        return self.processes[name].status

    def log(self, name):
        return "".join(line for line in journal.lines if f" {name}: " in line)

    def reset(self, name):
        rpc.reset(name)

    @contextmanager
    def detour(self, name, target):
        """Leads a process's calls to another address, or to an expired certificate."""
        network.detours[name] = target
        rpc.reset(name)
        yield
        del network.detours[name]
        rpc.reset(name)

    def leader(self):
        self.client.cluster()
        return self.client._connection.route.address.partition(":")[0]

    def submit(self, program, *arguments, **options):
        """`program` takes a fakes.programs.Job and the arguments. Returns the job's id."""
        name = f"program{len(programs.registry)}"
        programs.registry[name] = lambda job, *on_resume: program(job, *arguments)
        return self.client.submit([name], **options).id

    def running(self, job_id=None):
        """The processes of this job, or of any, that have not ended."""
        found = (each for each in kernel.processes.values() if "GPUQ_JOB_ID" in each.env)
        alive = [each for each in found if each.status is None]
        return [each for each in alive if job_id in (None, int(each.env["GPUQ_JOB_ID"]))]

    def job(self, job_id):
        return self.client.get(job_id)

    def worker(self, name):
        return self.client.workers(name)[0]

    def wait(self, job_id):
        return self.client.wait(job_id, timeout=600)

    def outcomes(self, job_id):
        return [attempt.outcome for attempt in self.job(job_id).attempts]

    def output(self, job_id, **options):
        return b"".join(part.data for part in self.client.logs(job_id, **options)).decode()

    def files(self, job_id, **choice):
        """The bytes of each file that a fetch brings."""
        folder = self.client.fetch(job_id, self.folder / "fetched", **choice)
        found = {str(file.relative_to(folder)): data for file, data in contents(folder).items()}
        for each in (folder, joins.home()):  # The second has the record of the fetch.
            remove_tree(each)
        return found

    def objects(self):
        """The sizes of the store's objects, by key."""
        found = self.store.objects.items()
        return {key: len(data) for key, data in found if not key.endswith("/probe")}


_WORKER = {
    "through_tunnel": False,
    "classes": [],
    "allowed_users": [],
    "approval_timeout": 0,
    "python": "python",
    "cache_size": 0,
    "exit_when_idle": 0,
    "ignore_occupied": False,
    "price": 0,
    "no_exec": False,
    "container_tool": None,
    "has_namespaces": True,
    "image": "",
    "network": "lab",
    "peer_address": "10.0.0.1",
    "version": VERSION,
    "variables": {},
}


def _run(process, main):
    async def run():
        try:
            await main
        except Exception:
            logging.exception("it has crashed")
            process.exit(1)
        process.exit(0)

    process.start_task(run())
    return process
