"""A provider whose machines are simulated nodes. It keeps its own ledger, and has an API's faults."""

import asyncio
import shlex
import signal
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from gpuq_coordinator.pools import providers
from gpuq_coordinator.pools.providers.base import Provider, ProviderError
from gpuq_coordinator.pools.rules.market import Failure, Listed
from gpuq_sdk.v1.pool_pb2 import Offer
from tests.rig.providers.cloud import LOST_ANSWERS, REFUSALS, STRANGERS, UNLISTED_SECONDS
from tests.sim import journal
from tests.sim.fakes import store, threads
from tests.sim.fakes.kernel import EPOCH, dice, loop, world

PRICES = (0.1, 0.2, 0.9)
BOOT_SECONDS = (0.5, 3)


@dataclass
class Machine:
    id: str
    label: str
    price: float = 0
    script: str = ""
    created_at: float = 0
    listed_from: float = 0
    ended_at: float | None = None
    is_stopped: bool = False
    on_demand: bool = False
    price_per_gb_out: float = 0

    @property
    def node(self):
        return self.label.split("-", 2)[2]

    @property
    def worker(self):
        return f"{self.node}-cpu"

    @property
    def cost(self):
        traffic = store.counters(self.node).bytes_sent * self.price_per_gb_out / 1e9
        return self.price * ((self.ended_at or loop.now) - self.created_at) / 3600 + traffic


class Cloud:
    def __init__(self, cluster):
        self._cluster = cluster
        self.machines = {f"s{n}": Machine(f"s{n}", label) for n, label in enumerate(STRANGERS)}
        self.faults = defaultdict(deque)
        """The faults of the next requests, by operation: offers, create, list or destroy."""
        self.usual_fault = lambda operation: None
        self.requests, self.injected, self.peak = Counter(), Counter(), 0
        self.hang_seconds = 12
        self.price_per_gb_out, self.account = 0, "ours"
        self.pool = {"provider": "simulated", "options": {"check_address": "no"}}
        providers._BUILT_IN["simulated"] = type("Simulated", (_Client,), {"cloud": self})

    @property
    def rentals(self):
        return [each for each in self.machines.values() if each.script]

    @property
    def billed(self):
        return [each for each in self.rentals if each.ended_at is None]

    @property
    def touched_strangers(self):
        return [each for each in self.machines.values() if not each.script and each.ended_at]

    async def ask(self, operation, work):
        """The work is done in the world, so a request takes effect even if its sender dies."""
        queued = self.faults[operation]
        fault = queued.popleft() if queued else self.usual_fault(operation)
        self.requests[operation] += 1
        self.injected.update([fault] if fault else [])
        if fault in REFUSALS:
            await asyncio.sleep(0.1)
            raise ProviderError(fault, Failure.UNCLEAR if fault == "error" else Failure.REFUSED)
        done = loop.create_future()
        delay = self.hang_seconds if fault == "hang before" else dice.uniform(0.05, 0.5)
        world.later(delay, lambda: done.set_result(work(fault)))
        answer = await asyncio.shield(done)
        await asyncio.sleep(self.hang_seconds if fault == "hang after" else dice.uniform(0.05, 0.5))
        if fault in LOST_ANSWERS:
            raise ProviderError(fault)
        return answer

    def add(self, offer, label, script, fault):
        machine = Machine(f"m{len(self.machines)}", label, offer.price, script, loop.now)
        machine.on_demand, machine.price_per_gb_out = offer.on_demand, offer.price_per_gb_out
        journal.note(f"creates {machine.id} for {machine.node}, with the fault {fault}")
        self.machines[machine.id] = machine
        self.peak = max(self.peak, len(self.billed))
        machine.listed_from = loop.now + (UNLISTED_SECONDS if fault == "unlisted" else 0)
        if fault == "stopped":
            machine.is_stopped = True
        elif fault != "never joins":
            world.later(dice.uniform(*BOOT_SECONDS), threads.start, lambda: self._boot(machine))
        return machine.id

    def listed(self):
        present = (each for each in self.machines.values() if each.ended_at is None)
        shown = (each for each in present if each.listed_from <= loop.now)
        found = [
            Listed(e.id, e.label, e.is_stopped, started_at=EPOCH + e.created_at) for e in shown
        ]
        return found if self.account == "ours" else []

    def stop(self, machine):
        """As when it is outbid. It stays listed and billed."""
        machine.is_stopped = True
        self._cut_power(machine)

    def start_again(self, machine):
        machine.is_stopped = False
        self._cluster.mend(machine.worker)
        self._boot(machine)

    def end(self, machine):
        if machine.ended_at is None:
            machine.ended_at = loop.now
            self._cut_power(machine)

    def _cut_power(self, machine):
        if machine.script:
            self._cluster.cut(machine.worker)
            self._cluster.signal_node(machine.node, signal.SIGKILL)

    def _boot(self, machine):
        """Starts the worker that the script would install."""
        running = self._cluster.processes.get(machine.worker)
        if machine.ended_at or machine.is_stopped or (running and running.status is None):
            return
        line = next(each for each in machine.script.splitlines() if each.startswith("until "))
        words = dict(word.partition("=")[::2] for word in shlex.split(line.removesuffix("; do")))
        self._cluster.add_worker(
            machine.worker,
            node=words["--node"],
            join=words["GPUQ_JOIN"],
            classes=words["--class"].split(","),
            price=float(words["--price"]),
            network=words.get("--network", ""),
            wait=False,
        )


class _Client(Provider):
    async def is_remote(self):
        return False

    async def account(self):
        return self.cloud.account

    async def offers(self, wishes):
        terms = {"on_demand": self.spec.on_demand, "price_per_gb_out": self.cloud.price_per_gb_out}
        prices = [price * (2 if self.spec.on_demand else 1) for price in PRICES]
        offers = [Offer(id=f"offer{n}", price=price, **terms) for n, price in enumerate(prices)]
        return await self.cloud.ask("offers", lambda fault: offers)

    async def create(self, offer, label, script):
        return await self.cloud.ask("create", lambda f: self.cloud.add(offer, label, script, f))

    async def machines(self):
        return await self.cloud.ask("list", lambda fault: self.cloud.listed())

    async def destroy(self, machine_id):
        await self.cloud.ask("destroy", lambda f: self.cloud.end(self.cloud.machines[machine_id]))
