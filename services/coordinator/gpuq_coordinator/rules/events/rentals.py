"""The events of the renter: offers, creates, lists and destroys at a pool's provider."""

import math

from gpuq_coordinator.rules.events import admin
from gpuq_coordinator.rules.lifecycle import rentals
from gpuq_coordinator.rules.model import pool_specs
from gpuq_coordinator.rules.model.market import Failure, Listed, Market, Step, Wish, host_of
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler import renting
from gpuq_sdk.v1.fleet_pb2 import ROLE_WORKER
from gpuq_sdk.v1.fleet_service_pb2 import CreateTokenRequest
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec
from gpuq_sdk.v1.records_pb2 import PoolRecord, RentalRecord

OFFERS_SECONDS = 20
RETRY_SECONDS = 3
# A machine that has never been listed may still appear for this long, or for the --join-timeout.
ABSENCE_SECONDS = 300
# A machine that is still listed this long after it was destroyed is destroyed again.
DESTROY_AGAIN_SECONDS = 5


def on_offers(
    state: State, now: float, spec: PoolSpec, wishes: tuple[Wish, ...], offers: list[Offer]
) -> None:
    if spec.name in state.pools and state.pools[spec.name].spec == spec:
        market = state.markets[spec.name]
        market.offers = [offer for offer in offers if pool_specs.has_wanted_model(spec, offer)]
        market.wishes, market.offers_due_at = wishes, now + OFFERS_SECONDS
        market.avoided = {host: until for host, until in market.avoided.items() if until > now}
        market.errors.pop(Step.OFFERS, None)


def on_no_offers(state: State, now: float, pool: str, wishes: tuple[Wish, ...], why: str) -> None:
    if market := state.markets.get(pool):
        market.offers, market.wishes, market.offers_due_at = [], wishes, now + RETRY_SECONDS
        market.errors[Step.OFFERS] = why, now


def on_rent(
    state: State, now: float, suffix: str, secret_hash: bytes
) -> tuple[PoolSpec, RentalRecord] | None:
    """Records the next rental, if any is due. The create may be sent only once this is committed.

    `suffix` is random, and `secret_hash` is that of the token which only this machine gets.
    """
    if (choice := renting.choose(state, now)) is None:
        return None
    pool, offer = choice
    node, market = f"{pool.spec.name}-{suffix}", state.markets[pool.spec.name]
    if node in state.rentals or node in state.tokens or state.workers.of_target(node):
        return None
    rental = state.rentals[node] = RentalRecord(
        node=node,
        pool=pool.spec.name,
        label=pool.label_prefix + node,
        offer=offer,
        state=rentals.STARTING,
        created_at=now,
    )
    state.touch(Table.RENTALS, node)
    admin.on_create_token(state, now, CreateTokenRequest(name=node, role=ROLE_WORKER), secret_hash)
    market.creates[node], market.offers_due_at = math.inf, 0
    if pool.spec.budget:
        rentals.announce_budget(state, pool)
    return pool.spec, rental


def on_created(state: State, now: float, node: str, machine_id: str) -> None:
    rental = state.rentals[node]
    market = state.markets[rental.pool]
    market.creates[node] = now
    market.errors.pop(Step.CREATE, None)
    rental.machine_id = rental.machine_id or machine_id
    state.touch(Table.RENTALS, node)


def on_create_failed(state: State, now: float, node: str, failure: Failure, why: str) -> None:
    """A create is never sent twice. If its outcome is unclear, the lists will show the label or not."""
    rental = state.rentals[node]
    market = state.markets[rental.pool]
    market.creates[node] = now
    if failure is Failure.TAKEN:
        market.avoided[host_of(rental.offer)] = now + OFFERS_SECONDS
        market.paused_until = max(market.paused_until, now + 1)
    else:
        market.errors[Step.CREATE] = why, now
        rentals.note_failure(state, now, rental)
    if failure is not Failure.UNCLEAR and not (rental.machine_id or rental.joined_at):
        rentals.end(state, now, rental)


def on_list_failed(state: State, now: float, pool: str, why: str) -> None:
    if market := state.markets.get(pool):
        market.errors[Step.LIST] = why, now


def on_listed(state: State, now: float, name: str, asked_at: float, machines: list[Listed]) -> None:
    """Takes a whole list. The caller must have proved its lead after the list had arrived.

    Otherwise a later leader's machines would look like strays.
    """
    if name not in state.pools or asked_at < state.markets[name].known_since:
        return  # The list is from the provider that the pool had before.
    pool, market, own = state.pools[name], state.markets[name], rentals.of_pool(state, name)
    market.listed_at = asked_at
    market.errors.pop(Step.LIST, None)
    ours = [each for each in machines if _is_ours(state, pool, each.label)]
    for rental in own:
        if rental.created_at <= asked_at:
            _judge(state, now, rental, [each for each in ours if each.label == rental.label])
    rented = {rental.machine_id for rental in own}
    unjudged = {rental.label for rental in own if rental.created_at > asked_at}
    market.strays = {each.id for each in ours if each.label not in unjudged} - rented
    _forget_destroys(market, market.strays | rented, {each.id for each in ours})
    if pool.removing and not (own or market.strays):
        del state.pools[name], state.markets[name]
        state.touch(Table.POOLS, name)


def on_destroyed(state: State, now: float, pool: str, machine_id: str, error: str) -> None:
    if market := state.markets.get(pool):
        if error:
            market.undestroyed[machine_id] = error
        else:
            market.destroyed[machine_id] = now
            market.undestroyed.pop(machine_id, None)


def _is_ours(state: State, pool: PoolRecord, label: str) -> bool:
    """Whether the label is this pool's, or that of a pool of this cluster which has been removed."""
    owner = label.removeprefix(pool.label_prefix).rpartition("-")[0]
    is_of_cluster = label.startswith(pool.label_prefix)
    return is_of_cluster and (owner == pool.spec.name or owner not in state.pools)


def _judge(state: State, now: float, rental: RentalRecord, labelled: list[Listed]) -> None:
    # A provider can be wrong about a machine. One whose workers still beat keeps its jobs.
    is_heard = any(w.connected and not w.late for w in state.workers.nodes.get(rental.node, ()))
    if labelled and not (rental.machine_id and rental.listed):
        rental.machine_id = rental.machine_id or min(labelled, key=lambda e: e.is_stopped).id
        rental.listed = any(each.id == rental.machine_id for each in labelled)
        state.touch(Table.RENTALS, rental.node)
    machine = next((each for each in labelled if each.id == rental.machine_id), None)
    if machine is not None:
        if machine.is_stopped and not is_heard:
            rentals.fail(state, now, rental, "the provider has stopped it")
    elif rental.state != rentals.RELEASING:
        if rental.listed and not is_heard:
            rentals.fail(state, now, rental, "the provider no longer has it")
        elif not (rental.machine_id or rental.joined_at) and _has_stayed_absent(state, rental):
            rentals.end(state, now, rental)
    elif not labelled and _is_gone(state, rental):
        rentals.end(state, now, rental)


def _is_gone(state: State, rental: RentalRecord) -> bool:
    """Whether a list that lacks the machine proves that it has gone.

    A list of several pages can skip a machine, so the provider must also have agreed to destroy it.
    """
    market = state.markets[rental.pool]
    if not rental.machine_id:
        return _has_stayed_absent(state, rental)
    is_destroyed = market.destroyed.get(rental.machine_id, math.inf) <= market.listed_at
    is_created = market.creates.get(rental.node) != math.inf
    has_existed = bool(rental.listed or rental.joined_at)
    return is_destroyed and is_created and (has_existed or _has_stayed_absent(state, rental))


def _has_stayed_absent(state: State, rental: RentalRecord) -> bool:
    market, spec = state.markets[rental.pool], state.pools[rental.pool].spec
    asked_until = market.creates.get(rental.node, market.known_since)
    return market.listed_at - asked_until >= min(spec.join_timeout_seconds, ABSENCE_SECONDS)


def _forget_destroys(market: Market, known: set[str], listed: set[str]) -> None:
    for machine_id, destroyed_at in list(market.destroyed.items()):
        lingers = machine_id in listed and market.listed_at > destroyed_at + DESTROY_AGAIN_SECONDS
        if lingers or machine_id not in known:
            del market.destroyed[machine_id]
    market.undestroyed = {i: why for i, why in market.undestroyed.items() if i in known}
