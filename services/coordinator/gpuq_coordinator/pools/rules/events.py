"""What changes a pool: its provider's answers to the renter, and its admins' commands."""

import math

from gpuq_coordinator.pools.rules import bills, pool_specs, rentals, renting, views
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
from gpuq_coordinator.rules.model import outbox
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.views import roster
from gpuq_sdk.contract.events import UNDESTROYED
from gpuq_sdk.v1 import pool_pb2
from gpuq_sdk.v1.fleet_pb2 import ROLE_WORKER, Worker
from gpuq_sdk.v1.fleet_service_pb2 import CreateTokenRequest, RemoveNodeRequest
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec
from gpuq_sdk.v1.records_pb2 import PoolRecord, RentalRecord

PAUSE_AFTER_RELEASE_SECONDS = 60
OFFERS_SECONDS = 20
RETRY_SECONDS = 3
SOLD_OUT_SECONDS = 900
SOLD_OUT_PAUSE = 30
# If a machine was seen this shortly before a list lacked it, its bill is taken to have ended then.
RECENT_SECONDS = 30
MAX_LAST_LINES = 2000
# A machine that has never been listed may still appear for this long, or for the --join-timeout.
ABSENCE_SECONDS = 300
# A machine that is still listed this long after it was destroyed is destroyed again.
DESTROY_AGAIN_SECONDS = 5
# The workers of a machine that a provider has ended fall silent sooner than this.
UNLISTED_SECONDS = 90
_UNKNOWN_ACCOUNT = "unknown"
DESTROYS_BEFORE_TELLING = 4


def on_offers(
    state: PoolState, now: float, spec: PoolSpec, wishes: tuple[Wish, ...], offers: list[Offer]
) -> None:
    if spec.name in state.pools and state.pools[spec.name].spec == spec:
        market = state.markets[spec.name]
        market.offers = [offer for offer in offers if pool_specs.is_wanted(spec, offer)]
        market.wishes = wishes
        market.offers_due_at = now + OFFERS_SECONDS
        market.avoided = {host: until for host, until in market.avoided.items() if until > now}
        market.errors.pop(Step.OFFERS, None)
        if any(each.on_demand for each in wishes):
            renting.settle_for_spot(state, now)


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
    elif failure is Failure.NO_CAPACITY:
        # An offer that has failed is chosen again only once every other has failed too.
        has_tried_all = market.avoided.get(host_of(rental.offer), 0) > now
        market.avoided[host_of(rental.offer)] = now + SOLD_OUT_SECONDS
        market.paused_until = max(
            market.paused_until, now + (SOLD_OUT_PAUSE if has_tried_all else 1)
        )
        market.errors[Step.CREATE] = why, now
    else:
        market.errors[Step.CREATE] = why, now
        rentals.note_failure(state, now, rental)
    if failure is not Failure.UNCLEAR and not (rental.machine_id or rental.joined_at):
        rentals.end(state, now, rental)


def on_start_failed(state: PoolState, now: float, node: str, printed: str) -> None:
    """The machine's own script has given up."""
    if (rental := state.rentals.get(node)) is not None and rental.state == rentals.STARTING:
        on_last_lines(state, now, node, printed)
        why = rental.last_lines.rpartition("\n")[2].removeprefix("error: ")[:300]
        rentals.fail(state, now, rental, f"it could not start gpuq: {why}")


def on_last_lines(state: PoolState, now: float, node: str, printed: str) -> None:
    if (rental := state.rentals.get(node)) is not None:
        rental.last_lines = printed.strip()[-MAX_LAST_LINES:]
        state.touch(Table.RENTALS, node)


def on_list_failed(state: PoolState, now: float, pool: str, why: str) -> None:
    if market := state.markets.get(pool):
        market.errors[Step.LIST] = why, now


def on_listed(
    state: PoolState,
    now: float,
    name: str,
    asked_at: float,
    machines: list[Listed],
    account: str = "",
) -> None:
    """Takes a whole list. The caller must have proved its lead after the list had arrived.

    Otherwise a later leader's machines would look like strays.
    """
    if name not in state.pools or asked_at < state.markets[name].known_since:
        return  # The list is from the provider that the pool had before.
    pool = state.pools[name]
    market = state.markets[name]
    own = state.rentals_of(name)
    ours = [each for each in machines if _is_ours(state, pool, each.label)]
    if not _is_own_account(state, now, pool, account, ours):
        return
    _charge_strays(state, pool, asked_at, ours)
    market.listed_at = asked_at
    market.errors.pop(Step.LIST, None)
    # The cluster that made the backup may still run, and its machines may not have joined this one.
    for rental in () if state.is_restored else own:
        if rental.created_at <= asked_at:
            _judge(state, now, rental, [each for each in ours if each.label == rental.label])
    rented = {rental.machine_id for rental in own}
    unjudged = {rental.label for rental in own if rental.created_at > asked_at}
    market.strays = {
        each.id: each for each in ours if each.label not in unjudged and each.id not in rented
    }
    _forget_destroys(market, market.strays.keys() | rented, {each.id for each in ours})
    if pool.removing and not (own or market.strays):
        del state.pools[name], state.markets[name]
        state.touch(Table.POOLS, name)


def on_destroyed(
    state: PoolState,
    now: float,
    pool: str,
    machine_id: str,
    error: str | None = None,
    asked_at: float = 0,
    was_gone: bool = False,
) -> None:
    if market := state.markets.get(pool):
        for rental in state.rentals_of(pool):
            is_surely_gone = rental.gone_at and (rental.listed or was_gone or error is not None)
            if rental.machine_id != machine_id or is_surely_gone:
                continue
            if error is not None:  # The request may have been carried out all the same.
                state.meter(rental).doubted_destroy_at = asked_at
            else:
                ended_at = ((asked_at or now) + now) / 2
                rental.gone_at = _likely_end(state, rental, ended_at) if was_gone else ended_at
                state.touch(Table.RENTALS, rental.node)
        if error is not None:
            market.undestroyed[machine_id] = error
            market.failed_destroys[machine_id] += 1
            if market.failed_destroys[machine_id] == DESTROYS_BEFORE_TELLING:
                title = f"Machine {machine_id} of pool {pool} cannot be destroyed"
                body = f"{error}. It costs money until it has gone; gpuq goes on trying."
                outbox.tell_admins(state, now, UNDESTROYED, title, body)
        else:
            market.destroyed[machine_id] = now
            market.undestroyed.pop(machine_id, None)
            market.failed_destroys.pop(machine_id, None)


def _is_ours(state: PoolState, pool: PoolRecord, label: str) -> bool:
    """Whether the label is this pool's, or that of a pool of this cluster which has been removed."""
    ids = (state.cluster.id, *state.cluster.earlier_ids)
    for prefix in (pool.label_prefix, *map(_label_prefix, ids)):
        if label.startswith(prefix):
            owner = label.removeprefix(prefix).rpartition("-")[0]
            return owner == pool.spec.name or owner not in state.pools
    return False


def _label_prefix(cluster_id: str) -> str:
    return f"gpuq-{cluster_id}-"


def _is_own_account(
    state: PoolState, now: float, pool: PoolRecord, account: str, ours: list[Listed]
) -> bool:
    """Another account's list lacks the pool's machines, which would then be taken for gone."""
    market = state.markets[pool.spec.name]
    if not ours and _hears_unlisted(state, now, pool):
        pool.account = _UNKNOWN_ACCOUNT
        state.touch(Table.POOLS, pool.spec.name)
    has_machines = bool(state.rentals_of(pool.spec.name) or market.strays)
    market.wants_other_keys = pool.account not in ("", account) and has_machines and not ours
    if market.wants_other_keys:
        market.errors[Step.LIST] = (
            "the coordinator's keys have changed, and show none of the rented machines; give it "
            f"the earlier keys, or destroy those at the provider and run `gpuqctl pool resume "
            f"{pool.spec.name}`",
            now,
        )
    elif pool.account != account:
        pool.account = account
        state.touch(Table.POOLS, pool.spec.name)
    return not market.wants_other_keys


def _hears_unlisted(state: PoolState, now: float, pool: PoolRecord) -> bool:
    """A provider's program can have keys that gpuq does not see, and so change its account unnoticed."""
    for rental in state.rentals_of(pool.spec.name):
        missed_at = state.meter(rental).missed_at or math.inf
        workers = state.workers.nodes.get(rental.node, ()) if rental.listed else ()
        if any(
            each.heard_at > missed_at + UNLISTED_SECONDS and not each.leaving for each in workers
        ):
            return True
    return False


def _charge_strays(state: PoolState, pool: PoolRecord, asked_at: float, ours: list[Listed]) -> None:
    market = state.markets[pool.spec.name]
    if price := sum(each.price or 0 for each in ours if each.id in market.strays):
        pool.spent += price * max(asked_at - market.listed_at, 0) / 3600
        state.touch(Table.POOLS, pool.spec.name)


def _judge(state: PoolState, now: float, rental: RentalRecord, labelled: list[Listed]) -> None:
    # A provider can be wrong about a machine. One whose workers still beat keeps its jobs.
    is_heard = any(w.connected and not w.late for w in state.workers.nodes.get(rental.node, ()))
    if labelled and not (rental.machine_id and rental.listed):
        rental.machine_id = rental.machine_id or min(labelled, key=lambda e: e.is_stopped).id
        rental.listed = any(each.id == rental.machine_id for each in labelled)
        state.touch(Table.RENTALS, rental.node)
    machine = next((each for each in labelled if each.id == rental.machine_id), None)
    _follow_bill(state, now, rental, machine, is_heard=is_heard)
    if machine is not None:
        if machine.is_stopped and not is_heard:
            what = "the provider has stopped it" if rental.joined_at else "it did not start"
            rentals.fail(state, now, rental, ": ".join(filter(None, [what, machine.message])))
    elif rental.state != rentals.RELEASING:
        if rental.listed and not is_heard:
            rentals.fail(state, now, rental, "the provider no longer has it")
        elif not (rental.machine_id or rental.joined_at) and _has_stayed_absent(state, rental):
            rentals.end(state, now, rental)
    elif not labelled and _is_gone(state, rental):
        rentals.end(state, now, rental)


def _follow_bill(
    state: PoolState, now: float, rental: RentalRecord, machine: Listed | None, *, is_heard: bool
) -> None:
    listed_at = state.markets[rental.pool].listed_at
    meter = state.meter(rental)
    before = rental.gone_at
    meter.missed_at = 0 if machine is not None else meter.missed_at or listed_at
    if machine is not None:
        meter.seen_at = max(meter.seen_at, listed_at)
        if rental.state != rentals.RELEASING or listed_at > rental.gone_at + DESTROY_AGAIN_SECONDS:
            rental.gone_at = 0
        bills.note_listed(state, now, rental, machine)
    elif is_heard:
        rental.gone_at = 0
    elif (rental.machine_id or rental.joined_at) and not rental.gone_at:
        # A new machine may only be late for the list. Its bill then goes on once it is there.
        rental.gone_at = _likely_end(state, rental, listed_at)
    if rental.gone_at != before:
        state.touch(Table.RENTALS, rental.node)


def _likely_end(state: PoolState, rental: RentalRecord, missed_at: float) -> float:
    """When a machine went that has been found gone. After a long gap, it is counted to the full."""
    meter = state.meter(rental)
    # When an earlier leader last saw it is not stored.
    seen_at = max(meter.seen_at, rental.created_at, state.markets[rental.pool].known_since)
    last_known = max(seen_at + 0.5, meter.doubted_destroy_at)
    return min(last_known, missed_at) if missed_at - last_known < RECENT_SECONDS else missed_at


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
    pool = state.pools.setdefault(
        spec.name, PoolRecord(label_prefix=_label_prefix(state.cluster.id))
    )
    budget = spec.budget or pool.spec.budget
    if not pool_specs.is_same_account(pool.spec, spec):
        state.markets[spec.name] = Market(now, wanted_since=now)
    pool.spec.CopyFrom(spec)
    pool.spec.budget = 0 if budget == math.inf else budget
    pool.failures = 0
    state.touch(Table.POOLS, spec.name)
    market = state.markets[spec.name]
    market.unserved.clear()
    market.offers = []
    market.offers_due_at = 0
    market.paused_until = 0

    for rental in state.rentals_of(spec.name):
        for worker in list(state.workers.nodes.get(rental.node, ())):
            state.workers.set_record(worker, worker.record)  # The pool's trust may have changed.
    kept = 0
    for rental in sorted(state.rentals_of(spec.name), key=lambda rental: rental.created_at):
        if rental.state >= rentals.DRAINING:
            continue
        if kept < spec.max_nodes and pool_specs.is_affordable(spec, rental.offer):
            kept += 1
        else:
            rentals.drain(state, now, rental, "the pool's limits were lowered", move_jobs=True)
    rentals.announce_budget(state, pool)
    return views.describe(state, now, pool)


def on_resume(state: PoolState, now: float, name: str) -> pool_pb2.Pool:
    pool = views.known(state, now, name)
    market = state.markets[pool.spec.name]
    pool.stopped = ""
    pool.wasted = pool.failures = 0
    if market.wants_other_keys:
        pool.account = ""
    market.paused_until = 0
    market.unserved.clear()
    market.errors.pop(Step.CREATE, None)
    state.touch(Table.POOLS, pool.spec.name)
    return views.describe(state, now, pool)


def on_remove(state: PoolState, now: float, name: str, *, move_jobs: bool) -> None:
    pool = views.known(state, now, name)
    pool.removing = True
    state.touch(Table.POOLS, pool.spec.name)
    for rental in state.rentals_of(pool.spec.name):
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
