"""What the stand-ins share: a ledger of machines, their processes, and the faults of an API."""

import shlex
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from gpuq_cli.local import parts
from gpuq_host.supervision import Part
from tests.rig.providers.uplink import Uplink
from tests.rig.rig import Processes

REFUSALS = {"429": 429, "bad keys": 401, "error": 500}
"""With these faults, a request is not carried out."""
LOST_ANSWERS = ("error after", "drop after", "hang after")
"""With these it is, but the caller does not learn that. With "hang before", it is carried out late."""
OF_MACHINES = ("unlisted", "never joins", "stopped", "does not start")
"""With these a create works, and its machine is at fault."""
UNLISTED_SECONDS = 3
MBIT = 400
STRANGERS = ("", "my-experiment", "gpuq-0123456789abcdef-spot-0a1b2c3d")


@dataclass
class Machine:
    id: str
    label: str
    price: float = 0
    script: str = ""
    created_at: float = field(default_factory=time.monotonic)
    listed_from: float = 0
    ended_at: float | None = None
    is_stopped: bool = False
    has_failed: bool = False
    """Its host could not start it. It is billed all the same."""
    started_at: float = field(default_factory=time.time)
    traffic_prices: tuple = (0, 0)
    """For a GB out, and a GB in."""
    uplink: Uplink | None = None

    @property
    def node(self):
        return self.label.split("-", 2)[2]

    @property
    def cost(self):
        rent = self.price * ((self.ended_at or time.monotonic()) - self.created_at) / 3600
        return rent + self.traffic_cost

    @property
    def traffic_cost(self):
        moved = self.uplink.moved() if self.uplink else (0, 0)
        return (
            sum(size * price for size, price in zip(moved, self.traffic_prices, strict=True)) / 1e9
        )


class Cloud(Processes):
    """A subclass turns a request into an operation and its work, and says how it refuses one."""

    def __init__(self, folder):
        super().__init__(folder)
        self.machines, self.lock = {}, threading.RLock()
        self.faults = defaultdict(deque)
        """The faults of the next requests, by operation: offers, create, list or destroy."""
        self.usual_fault = lambda operation: None
        self.requests, self.injected, self.peak = Counter(), Counter(), 0
        self.store_port = None
        """If set, each machine has a link of its own to the cluster, and is billed for its traffic."""
        self.go_on = threading.Event()
        """Requests that hang go on once this is set, or after `hang_seconds`."""
        self.hang_seconds, self._is_closed = 600, False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.cloud = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def rentals(self):
        """All that gpuq has ever rented, in order."""
        with self.lock:
            return [each for each in self.machines.values() if each.script]

    @property
    def billed(self):
        return [each for each in self.rentals if each.ended_at is None]

    @property
    def listed(self):
        with self.lock:
            present = (each for each in self.machines.values() if each.ended_at is None)
            return [each for each in present if each.listed_from <= time.monotonic()]

    @property
    def touched_strangers(self):
        return [m for m in self.machines.values() if not m.script and (m.ended_at or m.is_stopped)]

    def add(self, machine, fault=None):
        with self.lock:
            self.machines[machine.id] = machine
            self.peak = max(self.peak, len(self.billed))
            if fault == "unlisted":
                machine.listed_from = time.monotonic() + UNLISTED_SECONDS
            if fault == "stopped":
                self.stop(machine)
            elif fault == "does not start":
                machine.has_failed = True
            elif machine.script and fault != "never joins":
                self.boot(machine)

    def boot(self, machine):
        """Starts the worker that the script would install, less what would act on this host."""
        line = next(each for each in machine.script.splitlines() if each.startswith("until "))
        _, variable, *words = shlex.split(line.removesuffix("; do"))
        flags = [word for word in words if word.startswith(("--node=", "--class=", "--price="))]
        env = {"GPUQ_JOIN": variable.partition("=")[2], "GPUQ_PYTHON": sys.executable}
        prefix = []
        if self.store_port:
            machine.uplink = machine.uplink or Uplink(MBIT)
            env |= machine.uplink.lead_through(env["GPUQ_JOIN"], self.store_port)
            prefix = machine.uplink.prefix
        self.run(machine, [*prefix, *parts.WORKER, "--cpu", *flags], env)

    def run(self, machine, command, env):
        with self.lock:
            if not self._is_closed:
                own = {"GPUQ_HOME": str(self.folder / machine.id), "RIG_MACHINE": machine.id}
                self.start(Part(machine.id, command, env | own))
                self._may_end.add(machine.id)
                machine.is_stopped = False

    def stop(self, machine):
        """As when it is outbid. It stays listed and billed, and may boot again."""
        with self.lock:
            machine.is_stopped = True
            self._cut_power(machine)

    def end(self, machine):
        with self.lock:
            machine.ended_at = machine.ended_at or time.monotonic()
            self._cut_power(machine)
            if machine.uplink:
                machine.uplink.close()

    def close(self):
        with self.lock:
            self._is_closed = True
        self.go_on.set()
        self._server.shutdown()
        self._server.server_close()
        for machine in self.billed:
            self.end(machine)
        super().close()

    def answer(self, request, body):
        """Returns a status and a body, or None to drop the connection."""
        operation, work = self.route(request, body)
        with self.lock:
            self.requests[operation] += 1
            scripted = self.faults[operation]
            fault = scripted.popleft() if scripted else self.usual_fault(operation)
            if fault:
                self.injected[f"{operation}: {fault}"] += 1
        if isinstance(fault, tuple):  # A status and a body.
            return fault
        if fault in REFUSALS:
            return self.refusal(REFUSALS[fault])
        if fault == "hang before":
            self.go_on.wait(self.hang_seconds)
        with self.lock:
            answer = None if self._is_closed else work(fault)
        if fault == "hang after":
            self.go_on.wait(self.hang_seconds)
        return {"error after": self.refusal(500), "drop after": None}.get(fault, answer)

    def _cut_power(self, machine):
        def running():
            for process in self.marked():
                with suppress(psutil.Error):
                    if process.environ().get("RIG_MACHINE") == machine.id:
                        yield process

        while processes := list(running()):
            # All are stopped first, or the worker could live to report its job's death as a failure.
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.Error):
                        end(process)
        if machine.id in self.children:
            self.kill(machine.id)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if answer := self.server.cloud.answer(self, body):
            with suppress(ConnectionError):
                self.send_response(answer[0])
                self.send_header("Content-Length", str(len(answer[1])))
                self.end_headers()
                self.wfile.write(answer[1])

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
