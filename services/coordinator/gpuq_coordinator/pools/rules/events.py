"""What changes a pool: its provider's answers to the renter, and its admins' commands."""

import math

from gpuq_coordinator.pools.rules import pool_specs, rentals, renting, views
from gpuq_coordinator.pools.rules.market import (
    Failure,
    Listed,
    Market,
    PoolState,
    Step,
    Wish,
    host_of,
)
from gpuq_coordinator.rules.events import admin
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.views import roster
from gpuq_sdk.v1 import pool_pb2
from gpuq_sdk.v1.fleet_pb2 import ROLE_WORKER, Worker
from gpuq_sdk.v1.fleet_service_pb2 import CreateTokenRequest, RemoveNodeRequest
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec
from gpuq_sdk.v1.records_pb2 import PoolRecord, RentalRecord

PAUSE_AFTER_RELEASE_SECONDS = 60
OFFERS_SECONDS = 20
RETRY_SECONDS = 3
# A machine that has never been listed may still appear for this long, or for the --join-timeout.
ABSENCE_SECONDS = 300
# A machine that is still listed this long after it was destroyed is destroyed again.
DESTROY_AGAIN_SECONDS = 5


def on_offers(
    state: PoolState, now: float, spec: PoolSpec, wishes: tuple[Wish, ...], offers: list[Offer]
) -> None:
    if spec.name in state.pools and state.pools[spec.name].spec == spec:
        market = state.markets[spec.name]
        market.offers = [offer for offer in offers if pool_specs.has_wanted_model(spec, offer)]
        market.wishes = wishes
        market.offers_due_at = now + OFFERS_SECONDS
        market.avoided = {host: until for host, until in market.avoided.items() if until > now}
        market.errors.pop(Step.OFFERS, None)


def on_no_offers(
    state: PoolState, now: float, pool: str, wishes: tuple[Wish, ...], why: str
) -> None:
    if market := state.markets.get(pool):
        market.offers = []
        market.wishes = wishes
        market.offers_due_at = now + RETRY_SECONDS
        market.errors[Step.OFFERS] = why, now


def on_rent(
    state: PoolState, now: float, suffix: str, secret_hash: bytes
) -> tuple[PoolSpec, RentalRecord] | None:
    """Records the next rental, if any is due. The create may be sent only once this is committed.

    `suffix` is random, and `secret_hash` is that of the token which only this machine gets.
    """
    if (choice := renting.choose(state, now)) is None:
        return None
    pool, offer = choice
    node = f"{pool.spec.name}-{suffix}"
    market = state.markets[pool.spec.name]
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
    market.creates[node] = math.inf
    market.offers_due_at = 0
    if pool.spec.budget:
        rentals.announce_budget(state, pool)
    return pool.spec, rental


def on_created(state: PoolState, now: float, node: str, machine_id: str) -> None:
    rental = state.rentals[node]
    market = state.markets[rental.pool]
    market.creates[node] = now
    market.errors.pop(Step.CREATE, None)
    rental.machine_id = rental.machine_id or machine_id
    state.touch(Table.RENTALS, node)


def on_create_failed(state: PoolState, now: float, node: str, failure: Failure, why: str) -> None:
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


def on_list_failed(state: PoolState, now: float, pool: str, why: str) -> None:
    if market := state.markets.get(pool):
        market.errors[Step.LIST] = why, now


def on_listed(
    state: PoolState, now: float, name: str, asked_at: float, machines: list[Listed]
) -> None:
    """Takes a whole list. The caller must have proved its lead after the list had arrived.

    Otherwise a later leader's machines would look like strays.
    """
    if name not in state.pools or asked_at < state.markets[name].known_since:
        return  # The list is from the provider that the pool had before.
    pool = state.pools[name]
    market = state.markets[name]
    own = rentals.of_pool(state, name)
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


def on_destroyed(
    state: PoolState, now: float, pool: str, machine_id: str, error: str | None = None
) -> None:
    if market := state.markets.get(pool):
        if error is not None:
            market.undestroyed[machine_id] = error
        else:
            market.destroyed[machine_id] = now
            market.undestroyed.pop(machine_id, None)


def _is_ours(state: PoolState, pool: PoolRecord, label: str) -> bool:
    """Whether the label is this pool's, or that of a pool of this cluster which has been removed."""
    owner = label.removeprefix(pool.label_prefix).rpartition("-")[0]
    is_of_cluster = label.startswith(pool.label_prefix)
    return is_of_cluster and (owner == pool.spec.name or owner not in state.pools)


def _judge(state: PoolState, now: float, rental: RentalRecord, labelled: list[Listed]) -> None:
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


def _is_gone(state: PoolState, rental: RentalRecord) -> bool:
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


def _has_stayed_absent(state: PoolState, rental: RentalRecord) -> bool:
    market = state.markets[rental.pool]
    spec = state.pools[rental.pool].spec
    asked_until = market.creates.get(rental.node, market.known_since)
    return market.listed_at - asked_until >= min(spec.join_timeout_seconds, ABSENCE_SECONDS)


def _forget_destroys(market: Market, known: set[str], listed: set[str]) -> None:
    for machine_id, destroyed_at in list(market.destroyed.items()):
        lingers = machine_id in listed and market.listed_at > destroyed_at + DESTROY_AGAIN_SECONDS
        if lingers or machine_id not in known:
            del market.destroyed[machine_id]
    market.undestroyed = {i: why for i, why in market.undestroyed.items() if i in known}


def on_add(state: PoolState, now: float, spec: pool_pb2.PoolSpec) -> pool_pb2.Pool:
    """`spec` must have been checked. Machines that its limits no longer allow are released."""
    views.check_change(state, now, spec)
    prefix = f"gpuq-{state.cluster.id}-"
    pool = state.pools.setdefault(spec.name, PoolRecord(label_prefix=prefix))
    if not pool_specs.is_same_account(pool.spec, spec):
        state.markets[spec.name] = Market(now)
    pool.spec.CopyFrom(spec)
    pool.failures = 0
    state.touch(Table.POOLS, spec.name)
    market = state.markets[spec.name]
    market.unserved.clear()
    market.offers = []
    market.offers_due_at = 0
    market.paused_until = 0

    for rental in rentals.of_pool(state, spec.name):
        for worker in list(state.workers.nodes.get(rental.node, ())):
            state.workers.set_record(worker, worker.record)  # The pool's trust may have changed.
    kept = 0
    for rental in sorted(rentals.of_pool(state, spec.name), key=lambda rental: rental.created_at):
        if rental.state >= rentals.DRAINING:
            continue
        if kept < spec.max_nodes and pool_specs.is_affordable(spec, rental.offer):
            kept += 1
        else:
            rentals.drain(state, now, rental, "the pool's limits were lowered", move_jobs=True)
    rentals.announce_budget(state, pool)
    return views.describe(state, now, pool)


def on_remove(state: PoolState, now: float, name: str, *, move_jobs: bool) -> None:
    pool = views.known(state, now, name)
    pool.removing = True
    state.touch(Table.POOLS, pool.spec.name)
    for rental in rentals.of_pool(state, pool.spec.name):
        rentals.drain(state, now, rental, "its pool was removed", move_jobs=move_jobs)


def on_release_all(state: PoolState, now: float) -> list[pool_pb2.Pool]:
    for market in state.markets.values():
        market.paused_until = max(market.paused_until, now + PAUSE_AFTER_RELEASE_SECONDS)
    for rental in state.rentals.values():
        rentals.drain(state, now, rental, "an admin released all machines", move_jobs=True)
    return views.list_pools(state, now, with_options=True)


def on_remove_node(state: PoolState, now: float, request: RemoveNodeRequest) -> list[Worker]:
    """A rented node is released, and any other is left to the core."""
    if (rental := state.rentals.get(request.node)) is None:
        return admin.on_remove_node(state, now, request)
    rentals.drain(state, now, rental, admin.REMOVED, move_jobs=request.now)
    return roster.describe_node(state, now, request.node)
