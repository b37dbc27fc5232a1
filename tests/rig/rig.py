"""Starts the product's own processes, with the embedded cluster's own command lines."""

import glob
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import psutil
import urllib3
from minio import Minio
from minio.credentials.providers import AssumeRoleProvider
from pyetcd import etcdrpc

from gpuq_cli.local import certificates, parts, programs
from gpuq_cli.local.cluster import Cluster, Config
from gpuq_cli.local.configure import is_free
from gpuq_coordinator.etcd.client import end_of
from gpuq_coordinator.etcd.keys import Keys
from gpuq_coordinator.rules.model.records import Table
from gpuq_host.supervision import Part, recorded, spawn
from gpuq_sdk import Client, Jobs
from gpuq_sdk import join as joins
from gpuq_sdk.errors import UnavailableError
from gpuq_sdk.v1.records_pb2 import SubmissionRecord
from tests.rig.curl import curl
from tests.rig.gpus import Gpus
from tests.rig.link import Link

BIN = Path(sys.executable).parent
# Each pytest process draws ports from a range of its own.
_lane = int(os.environ.get("PYTEST_XDIST_WORKER", f"gw{os.getpid() % 4 + 8}")[2:]) % 12
_ports = itertools.cycle(range(8000 + 1000 * _lane, 9000 + 1000 * _lane, 3))


def free_port():
    """It and the next two are free."""
    return next(p for p in _ports if all(is_free(p + i) for i in range(3)))


def until(condition, timeout=45, what=None):
    """Polls until the condition is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(UnavailableError):
            if value := condition():
                return value
        if time.monotonic() > deadline:
            code = condition.__code__ if hasattr(condition, "__code__") else None
            raise AssertionError(f"timed out waiting for {what or code}")
        time.sleep(0.05)


@contextmanager
def background():
    """Threads that a failing test does not wait for: closing its rig ends their calls."""
    pool = ThreadPoolExecutor(16)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def command_of(process):
    """Empty if it has ended since it was listed."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def contents(folder):
    """Each file below a folder that is in use, and its bytes. What vanishes meanwhile is left out."""
    found = {}
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if file.is_file():
                    found[file] = file.read_bytes()
    return found


def matching(folder, pattern):
    """Like Path.glob, for a folder that is in use. Path.glob raises if a subfolder vanishes meanwhile."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Processes:
    """A set of named processes. All that they start carries a mark, so that none is missed."""

    def __init__(self, folder):
        self.folder = folder
        self.mark = secrets.token_hex(8)
        foreign = ("GPUQ_", "AWS_", "CUDA_", "PYTEST_", "PYTHONPATH")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        self.env |= {"RIG_MARK": self.mark, "GPUQ_HOME": str(folder / "home")}
        self.env["GPUQ_CONTAINERS"] = "off"  # The machine's own podman and docker are left alone.
        self.parts, self.children, self._may_end = {}, {}, set()

    def start(self, part):
        """Takes a Part, or the name of one that has run before."""
        part = self.parts[part] if isinstance(part, str) else part
        self.parts[part.name] = part = replace(part, log=self.folder / f"{part.name}.log")
        self.children[part.name] = spawn(part, self.env)
        self._may_end.discard(part.name)

    def pid(self, name):
        return self.children[name].pid

    def log(self, name):
        return self.parts[name].log.read_text(errors="replace")

    def signal(self, name, number):
        if number not in (signal.SIGSTOP, signal.SIGCONT):
            self._may_end.add(name)
        self.children[name].send_signal(number)

    def kill(self, name):
        self.signal(name, signal.SIGKILL)
        self.children[name].wait()

    def freeze(self, name):
        self.signal(name, signal.SIGSTOP)

    def thaw(self, name):
        self.signal(name, signal.SIGCONT)

    def terminate(self, name):
        self.signal(name, signal.SIGTERM)
        return self.exit_code(name)

    def exit_code(self, name):
        self._may_end.add(name)
        return self.children[name].wait(60)

    def marked(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get("RIG_MARK") == self.mark:
                    found.append(process)
        return found

    def close(self):
        """Fails if a process died unasked, logged a traceback, or outlives those that started it."""
        died = [
            n for n, c in self.children.items() if c.poll() is not None and n not in self._may_end
        ]
        crashed = [name for name in self.parts if "Traceback (most" in self.log(name)]
        for name in self.children:
            self.kill(name)
        try:
            until(lambda: not self.marked(), 15, "processes that were left behind to end")
        finally:
            for process in self.marked():
                with suppress(psutil.Error):
                    process.kill()
        logs = "\n".join(self.log(name)[-3000:] for name in {*died, *crashed})
        assert not (died or crashed), f"died: {died}; crashed: {crashed}\n{logs}"


class Servers(Processes):
    """An etcd, and a MinIO with its front, which any number of rigs can share under prefixes of their own."""

    def __init__(self, folder, etcd_flags=(), etcd=True):
        super().__init__(folder)
        self.cluster, port = Cluster(folder), free_port()
        self.config = Config(
            store_port=port,
            minio_port=(minio_port := free_port()),
            etcd_port=port + 1,
            etcd_peer_port=port + 2,
            etcd_program=programs.find("etcd", print),
            minio_program=programs.find("minio", print),
            nginx_program=programs.find("nginx", print),
        )
        certificates.ensure(self.cluster, self.config.host)
        self.cluster.secret("key")
        self.start(parts.store(self.cluster, self.config))
        self.start(parts.front(self.cluster, self.config))
        if etcd:
            part = parts.etcd(self.cluster, self.config)
            self.start(replace(part, command=[*part.command, *etcd_flags]))
        self.pool = urllib3.PoolManager(ca_certs=str(self.cluster.ca))
        keys = {"access_key": "gpuq", "secret_key": self.cluster.secret("store")}
        self.minio = Minio(
            f"127.0.0.1:{minio_port}", **keys, region="us-east-1", http_client=self.pool
        )

    def start_members(self, count, peer_address=lambda name, port: f"127.0.0.1:{port}"):
        """An etcd cluster, etcd0 and so on. Returns each member's client port."""
        ports = {f"etcd{index}": free_port() for index in range(count)}
        peers = {name: f"https://{peer_address(name, port + 1)}" for name, port in ports.items()}
        for name, port in ports.items():
            part = parts.etcd(
                self.cluster, replace(self.config, etcd_port=port, etcd_peer_port=port + 1)
            )
            flags = [
                f"--name={name}",
                f"--data-dir={self.folder / name}",
                f"--initial-advertise-peer-urls={peers[name]}",
                "--initial-cluster=" + ",".join(map("=".join, peers.items())),
            ]
            self.start(replace(part, name=name, command=[*part.command, *flags]))
        self.config = replace(self.config, etcd_port=ports["etcd0"])
        return ports

    def expired_certificate(self, folder):
        """For the cluster's own key."""
        old = Cluster(folder)
        shutil.copytree(self.cluster.tls, old.tls)
        old.certificate.unlink()
        certificates.ensure(old, "127.0.0.1", datetime.now(UTC) - timedelta(days=366))
        return old.certificate

    def temporary_keys(self, *actions):
        """Keys from MinIO's own token service, which allow only these actions."""
        statement = {"Effect": "Allow", "Action": list(actions), "Resource": ["arn:aws:s3:::*"]}
        keys = AssumeRoleProvider(
            sts_endpoint=f"https://127.0.0.1:{self.config.minio_port}",
            access_key="gpuq",
            secret_key=self.cluster.secret("store"),
            policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}),
            region="us-east-1",
            http_client=self.pool,
        ).retrieve()
        return keys.access_key, keys.secret_key, keys.session_token

    def etcd_channel(self, port=None):
        files = (self.cluster.ca, self.cluster.key, self.cluster.certificate)
        credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
        return grpc.secure_channel(f"127.0.0.1:{port or self.config.etcd_port}", credentials)

    def close(self):
        self.pool.clear()
        super().close()


class Rig(Processes):
    """A coordinator, and the workers that a test adds."""

    unfinished = Jobs(states=["QUEUED", "PENDING_REVIEW", "RUNNING"], all_users=True)

    def __init__(self, folder, servers, coordinators=None, launcher=None, **settings):
        """`coordinators` maps each one's name to its own variables."""
        super().__init__(folder)
        self.servers, self.links, self._clients = servers, [], []
        self._worker_join, self._supervised, self.notes = None, [], []
        coordinators = coordinators or {"coordinator": {}}
        self.ports = {name: free_port() for name in coordinators}
        settings = {"port": min(self.ports.values()), "prefix": f"t{self.mark}", **settings}
        self.config = replace(servers.config, **settings)
        self.web = f"http://127.0.0.1:{self.config.port + 2}"
        self.join = parts.local_join(servers.cluster, self.config, "admin")
        self.join.addresses[:] = [f"127.0.0.1:{port}" for port in self.ports.values()]
        self.env["GPUQ_JOIN"] = joins.encode(self.join)
        self.client = self.client_for(self.env["GPUQ_JOIN"])
        for name, variables in coordinators.items():
            part = parts.coordinator(servers.cluster, replace(self.config, port=self.ports[name]))
            own_first = sorted(
                self.join.addresses, key=lambda a, own=part.env["GPUQ_LISTEN"]: a != own
            )
            env = part.env | {"GPUQ_ADVERTISE": ",".join(own_first)} | variables
            self.start(replace(part, name=name, command=launcher or part.command, env=env))

    def leader(self):
        self.client.cluster()
        port = int(self.client._connection.route.address.rpartition(":")[2])
        return next(name for name in self.ports if self.ports[name] == port)

    def ready(self):
        until(lambda: all(map(is_listening, self.ports.values())))
        until(lambda: self.client.check_store() or True)
        return self

    def close(self):
        for each in (*self._clients, *self.links):
            each.close()
        # Workers outlive their supervisor.
        for node in self._supervised:
            self.kill(node)
            for process in recorded(self.state_dir(node) / "processes").values():
                process.signal(signal.SIGKILL)
        super().close()

    def client_for(self, join, **options):
        self._clients.append(
            Client(join, **{"on_note": self.notes.append, "patience": 30, **options})
        )
        return self._clients[-1]

    def link(self, rate=None, round_trip=0):
        self.links.append(Link(rate, round_trip))
        return self.links[-1]

    def through(self, link, join=None):
        """A join string whose every connection crosses this link."""
        parsed = joins.decode(join or self.env["GPUQ_JOIN"])
        parsed.addresses[:] = [link.to(port) for port in self.ports.values()]
        parsed.store_address = link.to(self.config.store_port)
        return joins.encode(parsed)

    @property
    def worker_join(self):
        self._worker_join = self._worker_join or self.client.create_token("nodes", "worker")
        return self._worker_join

    def add_worker(
        self, name, *flags, node=None, link=None, env=None, join=None, wait=True, prefix=()
    ):
        """A CPU worker unless the flags say otherwise, on a node of its own unless one is given."""
        node, join = node or f"{name}-node", join or self.worker_join
        kind = [] if "--gpu" in flags else ["--cpu"]
        variables = {
            "GPUQ_JOIN": self.through(link, join) if link else join,
            "GPUQ_STATE_DIR": str(self.state_dir(node)),
            "GPUQ_PYTHON": sys.executable,
        }
        command = [*prefix, *parts.WORKER, *kind, "--name", name, "--node", node, *flags]
        self.start(Part(name, command, variables | (env or {})))
        if wait:
            self.await_workers(name)
        return name

    def add_node(self, node, *cards, flags=(), env=None):
        """A supervisor, with one worker for each of these stand-in GPUs."""
        gpus = Gpus(self.folder / f"{node}-gpus", *cards)
        variables = {"GPUQ_JOIN": self.worker_join, "GPUQ_STATE_DIR": str(self.state_dir(node))}
        command = [*parts.WORKER, "--node", node, "--python", sys.executable, *flags]
        self.start(Part(node, command, variables | gpus.env | (env or {})))
        self._supervised.append(node)
        until(
            lambda: (
                sum(w.node == node and w.state == "IDLE" for w in self.client.workers())
                == len(cards)
            )
        )
        return gpus

    def add_simulated(self, count, per_node=8, prefix="node"):
        """They are all in one process. They run nothing, and never end a job."""
        command = [
            sys.executable,
            Path(__file__).with_name("simulated.py"),
            count,
            per_node,
            prefix,
        ]
        self.start(
            Part(f"simulated-{prefix}", list(map(str, command)), {"GPUQ_JOIN": self.worker_join})
        )

    def add_workers(self, *names, **options):
        for name in names:
            self.add_worker(name, wait=False, **options)
        self.await_workers(*names)

    def await_workers(self, *names):
        def joined():
            ready = {w.name: w.pid for w in self.client.workers() if "the store" not in w.message}
            return all(ready.get(name) == self.pid(name) for name in names)

        until(joined)

    def state_dir(self, node):
        return self.folder / "nodes" / node

    def worker(self, name):
        return self.client.workers(name)[0]

    def keeper(self, name):
        children = psutil.Process(self.pid(name)).children()
        return next(child for child in children if "gpuq_worker.keeper" in command_of(child))

    def signal_node(self, name, number):
        """Signals a worker, its keeper and its job together, as when a whole machine stops."""
        worker = psutil.Process(self.pid(name))
        for process in (worker, *worker.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def sh(self, script, **options):
        """Submits a line of bash, and returns the job's id."""
        return self.client.submit(["bash", "-c", script], **options).id

    def py(self, source, **options):
        return self.client.submit(["python", "-c", source], **options).id

    def job(self, job_id):
        return self.client.get(job_id)

    def wait(self, job_id):
        return self.client.wait(job_id, timeout=90)

    def output(self, job_id, **options):
        return b"".join(part.data for part in self.client.logs(job_id, **options)).decode()

    def outcomes(self, job_id):
        return [attempt.outcome for attempt in self.job(job_id).attempts]

    def notes_of(self, job_id):
        """Its notes, less those about the test's own folder, in which jobs write their flags."""
        return [note for note in self.job(job_id).notes if f" {self.folder}" not in note]

    def files(self, job_id, **choice):
        """The text of each file that a fetch brings, less the flags that the job has written."""
        folder = self.client.fetch(job_id, self.folder / "fetched" / secrets.token_hex(4), **choice)
        found = {str(file.relative_to(folder)): data for file, data in contents(folder).items()}
        return {name: data.decode() for name, data in found.items() if "/flag-" not in name}

    def fetch(self, job_id):
        return self.client.fetch(job_id, self.folder / "fetched" / secrets.token_hex(4))

    def flag(self, name):
        """A path that a job and its test both know, for one to signal the other."""
        return self.folder / f"flag-{name}"

    def read_flag(self, name):
        """Waits for a job to write a line there."""
        file = self.flag(name)
        return until(
            lambda: file.exists() and file.read_text().endswith("\n") and file.read_text().strip()
        )

    def gate(self, name="go"):
        """A line of bash that waits until the test touches this flag."""
        return f"until [ -e {self.flag(name)} ]; do sleep 0.05; done"

    def objects(self):
        """The sizes of this rig's objects in the store, by key."""
        found = self.servers.minio.list_objects("gpuq", f"{self.config.prefix}/", recursive=True)
        return {
            each.object_name: each.size for each in found if not each.object_name.endswith("/probe")
        }

    def etcd_count(self, table):
        """How many keys a table has in etcd itself."""
        key = f"/{self.config.prefix}/v1/{table}".encode()
        request = etcdrpc.RangeRequest(key=key, range_end=end_of(key), count_only=True)
        with self.servers.etcd_channel() as channel:
            return etcdrpc.KVStub(channel).Range(request, timeout=10).count

    def empty_etcd(self):
        key = f"/{self.config.prefix}/".encode()
        request = etcdrpc.DeleteRangeRequest(key=key, range_end=end_of(key))
        with self.servers.etcd_channel() as channel:
            etcdrpc.KVStub(channel).DeleteRange(request, timeout=10)

    def submission(self, first_job):
        request = etcdrpc.RangeRequest(
            key=Keys(self.config.prefix).key(Table.SUBMISSIONS, first_job)
        )
        with self.servers.etcd_channel() as channel:
            (pair,) = etcdrpc.KVStub(channel).Range(request, timeout=10).kvs
        return SubmissionRecord.FromString(pair.value)

    def ctl(self, *arguments, expect=0, env=None, **options):
        options.setdefault("cwd", self.folder)
        return gpuqctl(*arguments, expect=expect, env=self.env | (env or {}), **options)

    def curl(self, path, *arguments, token="", **options):
        """As the admin, unless given another token, or None."""
        token = self.join.token if token == "" else token
        return curl(self.web + path, *arguments, token=token, cwd=self.folder, **options)

    def json(self, *arguments, **options):
        return json.loads(self.ctl("--json", *arguments, **options).stdout)


def gpuqctl(*arguments, expect=0, text=True, program=BIN / "gpuqctl", **options):
    command = [program, *(os.fsdecode(a) if isinstance(a, bytes) else str(a) for a in arguments)]
    done = subprocess.run(command, capture_output=True, text=text, timeout=150, **options)
    assert expect in (None, done.returncode), f"{command} exited {done.returncode}: {done.stderr}"
    assert "Traceback" not in str(done.stderr)
    return done
