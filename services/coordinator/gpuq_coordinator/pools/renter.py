"""Makes the calls to the pools' providers. The rules decide; this code only asks and reports back.

A create is sent only after its rental has been committed, and a machine is destroyed only after that
decision has been. So a crash at any point leaves a record or a label for the next leader to find.
"""

import asyncio
import logging
import secrets
from contextlib import suppress

from gpuq_coordinator.etcd.election import Leadership
from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.pools.providers import provider_of
from gpuq_coordinator.pools.providers.base import Provider, ProviderError, ask, without_secrets
from gpuq_coordinator.pools.providers.start_script import start_script
from gpuq_coordinator.pools.rules import events, views
from gpuq_coordinator.pools.rules.market import Failure, PoolState, Wish
from gpuq_coordinator.pools.rules.pool_specs import ARCHITECTURE, for_offer
from gpuq_coordinator.releases.archives import Archives
from gpuq_coordinator.rules.model.tables.tokens import hash_secret
from gpuq_coordinator.settings import Config
from gpuq_host import clock
from gpuq_sdk import join as joins
from gpuq_sdk.errors import StateError, UnavailableError
from gpuq_sdk.v1.pool_pb2 import PoolSpec
from gpuq_sdk.v1.records_pb2 import RentalRecord

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
CREATE_SECONDS = 120
# A create that takes longer than this goes on beside the next one.
CREATE_TURN_SECONDS = 10
LAST_LINES_SECONDS = 8
MAX_DESTROY_PAUSE = 30


class Renter:
    """One loop rents for all pools. Each pool has another that lists, and one that destroys."""

    def __init__(
        self, engine: Engine[PoolState], leadership: Leadership, config: Config, archives: Archives
    ) -> None:
        self._engine = engine
        self._state = engine.state
        self._leadership = leadership
        self._config = config
        self._archives = archives
        self._group = asyncio.TaskGroup()
        self._had_rentals: bool | None = None

    async def run(self) -> None:
        async with self._group:
            self._group.create_task(self._keep_renting())
            tending: dict[str, asyncio.Task[None]] = {}
            while True:
                tending = {name: task for name, task in tending.items() if not task.done()}
                for name in self._state.pools.keys() - tending.keys():
                    tending[name] = self._group.create_task(self._tend(name))
                self._note_rentals()
                await asyncio.sleep(POLL_SECONDS)

    def _note_rentals(self) -> None:
        file = self._config.rented_file
        has_rentals = bool(self._state.rentals)
        if file is not None and has_rentals != self._had_rentals:
            with suppress(OSError):
                if has_rentals:
                    file.touch()
                else:
                    file.unlink(missing_ok=True)
                self._had_rentals = has_rentals

    async def _keep_renting(self) -> None:
        while True:
            with suppress(UnavailableError):
                while self._state.pools and await self._rent_one():
                    pass
            await asyncio.sleep(POLL_SECONDS)

    async def _rent_one(self) -> bool:
        if (searches := await self._engine.ask(views.searches_due)) is None:
            return False
        await asyncio.gather(*(self._search(*each) for each in searches))
        secret = secrets.token_hex(24)
        chosen = await self._engine.apply(events.on_rent, secrets.token_hex(4), hash_secret(secret))
        if chosen is not None:
            creating = self._group.create_task(self._create(*chosen, secret))
            await asyncio.wait([creating], timeout=CREATE_TURN_SECONDS)
        return chosen is not None

    async def _search(self, spec: PoolSpec, wishes: tuple[Wish, ...]) -> None:
        try:
            # No machine is rented that would then find nothing to install.
            self._config.required_installer()
            await self._archives.prepare(ARCHITECTURE)
            offers = []
            for on_demand in sorted({wish.on_demand for wish in wishes}):
                provider = provider_of(for_offer(spec, on_demand=on_demand))
                offers += await ask(
                    provider.offers([w for w in wishes if w.on_demand == on_demand])
                )
        except (ProviderError, StateError) as error:
            self._engine.post(events.on_no_offers, spec.name, wishes, str(error))
        else:
            self._engine.post(events.on_offers, spec, wishes, offers)

    async def _create(self, spec: PoolSpec, rental: RentalRecord, secret: str) -> None:
        provider = provider_of(for_offer(spec, on_demand=rental.offer.on_demand))
        node = rental.node
        offer = rental.offer
        log.info("renting %s as %s", views.describe_offer(offer), node)
        try:
            join = self._config.join(secret)
            installer = self._config.required_installer()
            script = start_script(provider, installer, joins.encode(join), node, offer)
            # The next leader waits at least this long for a machine that it has not seen.
            seconds = min(CREATE_SECONDS, spec.join_timeout_seconds)
            machine_id = await ask(provider.create(offer, rental.label, script), seconds)
        except (ProviderError, StateError) as error:
            log.warning("the create for %s has failed: %s", node, error)
            failure = error.failure if isinstance(error, ProviderError) else Failure.REFUSED
            self._engine.post(events.on_create_failed, node, failure, str(error))
        else:
            self._engine.post(events.on_created, node, machine_id)

    async def _tend(self, name: str) -> None:
        async with asyncio.TaskGroup() as group:
            destroying = group.create_task(self._keep_destroying(name))
            ended_at = 0.0
            while name in self._state.pools:
                if clock.now() > ended_at + views.seconds_between_lists(self._state, name):
                    try:
                        await self._list(views.spec_of(self._state, name))
                    except UnavailableError as error:
                        log.debug("a list of the pool %s is dropped: %s", name, error)
                    ended_at = clock.now()
                await asyncio.sleep(POLL_SECONDS)
            destroying.cancel()

    async def _list(self, spec: PoolSpec) -> None:
        try:
            provider = provider_of(spec)
            account = await ask(provider.account())
            asked_at = clock.now()
            machines = await ask(provider.machines())
        except ProviderError as error:
            log.debug("the pool %s could not list its machines: %s", spec.name, error)
            self._engine.post(events.on_list_failed, spec.name, str(error))
            return
        await self._leadership.prove()
        await self._engine.apply(events.on_listed, spec.name, asked_at, machines, account)

    async def _keep_destroying(self, name: str) -> None:
        """Destroys together the machines that are due together, and tries again for as long as it takes."""
        pauses: dict[str, float] = {}
        due_at: dict[str, float] = {}
        while True:
            await asyncio.sleep(POLL_SECONDS)
            wanted = views.to_destroy(self._state, name)
            pauses = {each: pauses.get(each, 1) for each in wanted}
            due_at = {each: due_at.get(each, 0) for each in wanted}
            if due := {each for each in wanted if due_at[each] <= clock.now()}:
                with suppress(UnavailableError):
                    for machine_id in await self._destroy(name, due):
                        due_at[machine_id] = clock.now() + pauses[machine_id]
                        pauses[machine_id] = min(2 * pauses[machine_id], MAX_DESTROY_PAUSE)

    async def _destroy(self, name: str, ids: set[str]) -> list[str]:
        """Returns the machines that may not have been destroyed."""
        # Asking through the engine makes sure that the decision has been committed.
        if (doomed := await self._engine.ask(views.doomed, name, ids)) is None:
            return []
        provider = provider_of(doomed.spec)
        await asyncio.gather(
            *(self._keep_last_lines(provider, *e) for e in doomed.unexplained.items())
        )
        asked_at = clock.now()
        errors = await provider.destroy_all(doomed.ids)
        for machine_id in doomed.ids:
            if error := errors.get(machine_id):
                log.error("machine %s of the pool %s is not destroyed: %s", machine_id, name, error)
            else:
                log.info("destroyed machine %s of the pool %s", machine_id, name)
            was_gone = machine_id in provider.found_gone
            await self._engine.apply(
                events.on_destroyed, name, machine_id, error, asked_at, was_gone
            )
        return list(errors)

    async def _keep_last_lines(self, provider: Provider, machine_id: str, node: str) -> None:
        try:
            printed = await ask(provider.last_lines(machine_id), LAST_LINES_SECONDS)
        except ProviderError as error:
            printed = f"its last lines could not be read: {error}"
        self._engine.post(events.on_last_lines, node, without_secrets(printed))
