"""Pools as callers see them, and what the renter has to do for them."""

import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import NamedTuple

from gpuq_coordinator.pools.rules import bills, estimates, pool_specs, rentals, renting
from gpuq_coordinator.pools.rules.market import Market, PoolState, Step, Wish
from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.records import seconds_of, set_time
from gpuq_coordinator.rules.views import reasons, roster
from gpuq_coordinator.rules.views.usage import Tally
from gpuq_sdk.contract.units import format_dollars, plural
from gpuq_sdk.errors import LimitError, NotFoundError, StateError
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.fleet_pb2 import Node
from gpuq_sdk.v1.job_service_pb2 import UsageRow
from gpuq_sdk.v1.pool_pb2 import Offer, Pool, PoolSpec
from gpuq_sdk.v1.records_pb2 import PoolRecord, RentalRecord

MAX_POOLS = 64
POOLS_EXPLAINED = 3
ERROR_SHOWN_SECONDS = 900
LIST_SECONDS = 15
URGENT_LIST_SECONDS = 2
_ON_HOLD = (
    "this cluster was restored, and its pools rent and destroy nothing until `gpuqctl adopt-store`"
)


_FOUND = "it was rented after the backup, and `gpuqctl adopt-store` destroys it"


def known(state: PoolState, now: float, name: str) -> PoolRecord:
    if name.lower() not in state.pools:
        raise NotFoundError(f"no pool is named {name[:40]}; `gpuqctl pool list` lists them")
    return state.pools[name.lower()]


def check_change(state: PoolState, now: float, spec: PoolSpec) -> None:
    """Raises unless a pool may be made with these settings, or changed to them."""
    if (pool := state.pools.get(spec.name)) is None:
        if len(state.pools) >= MAX_POOLS:
            raise LimitError(f"a cluster has at most {MAX_POOLS} pools; remove one first")
        return
    if pool.removing:
        raise StateError(
            f"the pool {spec.name} is being removed; wait for that, or use another name"
        )
    is_elsewhere = not pool_specs.is_same_account(pool.spec, spec)
    if is_elsewhere and (state.rentals_of(spec.name) or state.markets[spec.name].strays):
        raise StateError(
            f"the pool {spec.name} has machines, so its provider and options must stay as they "
            f"are; give them again, or first run `gpuqctl pool rm {spec.name} --wait`"
        )


def changes_only_limits(state: PoolState, now: float, spec: PoolSpec) -> bool:
    if (pool := state.pools.get(spec.name)) is None:
        return False
    wanted = (
        "gpu_models",
        "on_demand",
        "on_demand_after_seconds",
        "disk_bytes",
        "image",
        "options",
    )
    is_same = all(getattr(spec, name) == getattr(pool.spec, name) for name in wanted)
    return is_same and pool_specs.is_same_account(pool.spec, spec)


def spec_of(state: PoolState, name: str) -> PoolSpec:
    """A copy, which stays as it is while a call to the provider is under way."""
    return deepcopy(state.pools[name].spec)


def list_pools(state: PoolState, now: float, *, with_options: bool) -> list[Pool]:
    found = [describe(state, now, pool) for _, pool in sorted(state.pools.items())]
    for pool in () if with_options else found:
        pool.spec.options.clear()
    return found


def describe(state: PoolState, now: float, pool: PoolRecord) -> Pool:
    market = state.markets[pool.spec.name]
    view = Pool(
        spec=pool.spec,
        rate=bills.rate(state, pool),
        spent=bills.spent(state, now, pool),
        error=error_of(state, now, pool.spec.name),
        removing=pool.removing,
        stopped=bool(pool.stopped),
    )
    for rental in sorted(state.rentals_of(pool.spec.name), key=lambda each: each.created_at):
        machine = view.machines.add(
            node=rental.node,
            id=rental.machine_id,
            label=rental.label,
            state=rental.state,
            message=market.undestroyed.get(rental.machine_id, rental.message),
            offer=rental.offer,
            cost=bills.cost(rental, now),
        )
        set_time(machine.created_at, rental.created_at)
    why = _FOUND if state.is_restored else "it has the pool's label, but no rental"
    for machine_id, stray in sorted(market.strays.items()):
        machine = view.machines.add(id=machine_id, label=stray.label, state=rentals.RELEASING)
        machine.message = market.undestroyed.get(machine_id, why)
        machine.offer.price = stray.price or 0
        view.rate += machine.offer.price
        set_time(machine.created_at, stray.started_at or market.listed_at)
    return view


def list_nodes(state: PoolState, now: float, after: str) -> api.ListNodesResponse:
    response = roster.list_nodes(state, now, after)
    for node in response.nodes:
        if rental := state.rentals.get(node.name):
            node.pool = rental.pool
            node.cost = bills.cost(rental, now)
            node.traffic_cost = rental.traffic_cost
    return response


def rented_nodes(state: PoolState, now: float) -> dict[str, Node]:
    return {name: bills.as_node(rental, now) for name, rental in state.rentals.items()}


def unused_rows(tally: Tally, machines: Iterable[Node]) -> list[UsageRow]:
    """The time of the pools' machines that none of the tally's jobs has used."""
    rows: dict[tuple[str, str], UsageRow] = {}
    for node in machines:
        start = seconds_of(node.rented_at)
        end = seconds_of(node.departed_at)
        joined = seconds_of(node.joined_at) or end
        if not tally.counted(start, end):
            continue
        for kind, span in (("start-up", (start, joined)), ("idle", (joined, end))):
            row = rows.setdefault((node.pool, kind), UsageRow(pool=node.pool, unused=kind))
            row.gpu_seconds += tally.counted(*span) * node.rented_gpus
            row.cost += (node.cost - node.traffic_cost) * tally.counted(*span) / (end - start)
        traffic = node.traffic_cost * tally.counted(start, end) / (end - start)
        # A job may end a moment after the next has got its GPU, and both then count that moment.
        used = tally.by_node.pop(node.name, UsageRow())
        row.gpu_seconds = max(row.gpu_seconds - used.gpu_seconds, 0)
        row.cost = max(row.cost + traffic - used.cost, 0)
        row.traffic_cost += max(traffic - used.traffic_cost, 0)
    return [row for _, row in sorted(rows.items()) if row.gpu_seconds or row.cost]


def error_of(state: PoolState, now: float, name: str) -> str:
    """The most serious of the pool's recent failures."""
    market = state.markets[name]
    if state.is_restored:
        found = f"; {plural(len(market.strays), 'machine')} that the backup lacks may cost money"
        return _ON_HOLD + (found if market.strays else "")
    if market.undestroyed and not market.wants_other_keys:
        machine_id, why = min(market.undestroyed.items())
        return f"could not destroy machine {machine_id}, which may still cost money: {why}"
    if (last := state.pools[name].stopped) and not market.wants_other_keys:
        return (
            f"has stopped, since {rentals.MAX_WASTED} machines in a row did no useful work (the last "
            f"was {last}); mend the cause, and run `gpuqctl pool resume {name}`"
        )
    for step in Step:
        why, failed_at = market.errors.get(step, ("", -math.inf))
        if now - failed_at < ERROR_SHOWN_SECONDS:
            return f"could not {step.value}: {why}"
    return ""


def findings(state: PoolState, now: float) -> Iterator[api.Finding]:
    for pool in list_pools(state, now, with_options=False):
        finding = api.Finding(subject=f"the pool {pool.spec.name}", detail=pool.error)
        if pool.error:
            finding.remedy = "see `gpuqctl pool list`, and check the provider's account and keys"
        else:
            machines = plural(len(pool.machines), "machine")
            rate = format_dollars(pool.rate)
            finding.detail = f"{machines} at {rate}/h; {format_dollars(pool.spent)} spent"
        yield finding


def explain(state: PoolState, now: float, needs: Needs) -> list[str]:
    """What the pools that concern a waiting job are doing for it."""
    pools = [pool for _, pool in sorted(state.pools.items())] if not needs.target else []
    pools = [pool for pool in pools if renting.may_serve(state, pool, needs)]
    texts = list(filter(None, (_starting(state, now, pool, needs) for pool in pools)))
    texts = texts or [_not_renting(state, now, pool, needs) for pool in pools]
    return texts[:POOLS_EXPLAINED]


def _starting(state: PoolState, now: float, pool: PoolRecord, needs: Needs) -> str:
    offers = [
        rental.offer
        for rental in state.rentals_of(pool.spec.name)
        if rental.state == rentals.STARTING
        and renting.is_expected(state, now, rental)
        and pool_specs.fits(pool.spec, rental.offer, needs)
    ]
    if not offers:
        return ""
    more = f", and {plural(len(offers) - 1, 'more machine')}" if len(offers) > 1 else ""
    return f"pool {pool.spec.name} is renting {describe_offer(offers[0])}{more}"


def describe_offer(offer: Offer) -> str:
    what = f"{offer.gpus} x {offer.gpu_model}" if offer.gpus else "a machine without a GPU"
    return f"{what} at {format_dollars(offer.price)}/h"


def _not_renting(state: PoolState, now: float, pool: PoolRecord, needs: Needs) -> str:
    spec = pool.spec
    market = state.markets[pool.spec.name]
    error = error_of(state, now, spec.name)
    obstacle = renting.obstacle(state, now, pool)
    if not (spec.trusted or needs.may_go_to(spec.name)):
        return reasons.withheld_from(spec.name)
    if renting.has_given_up(state, pool, needs):
        return (
            f"pool {spec.name} has stopped renting for it, since {renting.MAX_UNSERVED} machines could "
            "not take it; lower the job's --disk or --ram, or change the pool with `gpuqctl pool add`"
        )
    fitting = [offer for offer in market.offers if pool_specs.fits(spec, offer, needs)]
    affordable = [offer for offer in fitting if pool_specs.is_affordable(spec, offer)]
    # A pool that cannot pay tries no other create, so the last one's failure would be shown for long.
    if _lacks_budget(state, now, pool, needs, affordable):
        return (
            f"pool {spec.name} has too little left of its budget of {format_dollars(spec.budget)}"
        )
    if error and not state.is_restored:
        return f"pool {spec.name} {error}"
    if obstacle:
        return f"pool {spec.name} {obstacle}"
    if affordable or not market.offers_due_at:
        return f"pool {spec.name} is looking for a machine"
    if not fitting:
        return f"pool {spec.name} has no offer that fits"
    cheapest = format_dollars(min(map(pool_specs.unit_price, fitting)))
    return (
        f"pool {spec.name} has no offer under {format_dollars(spec.max_price)} a GPU-hour; "
        f"the cheapest is {cheapest}"
    )


def _lacks_budget(
    state: PoolState, now: float, pool: PoolRecord, needs: Needs, offers: list[Offer]
) -> bool:
    if bills.highest_new_price(state, now, pool) <= 0:
        return True
    if not (offers and (lane := state.lanes.by_needs.get(needs))):
        return False
    return not renting.affordable_for(state, now, pool, state.jobs[lane.first], offers)


def searches_due(state: PoolState, now: float) -> list[tuple[PoolSpec, tuple[Wish, ...]]] | None:
    """The pools whose offers must be fetched before one is chosen. None if nothing is to be rented."""
    able = [pool for pool in state.pools.values() if not renting.obstacle(state, now, pool)]
    if not (able and (wanted := renting.demand(state, now))):
        return None
    searches = []
    for pool in able:
        market = state.markets[pool.spec.name]
        wishes = renting.wishes(state, now, pool, wanted)
        if wishes and (now >= market.offers_due_at or not {*wishes} <= {*market.wishes}):
            searches.append((spec_of(state, pool.spec.name), wishes))
    return searches


def seconds_between_lists(state: PoolState, name: str) -> float:
    """Lists are frequent only while one could end a rental or a wait."""
    market = state.markets[name]
    if not market.listed_at and Step.LIST not in market.errors:
        return 0
    if state.is_restored:
        return LIST_SECONDS
    is_urgent = state.pools[name].removing or market.strays or Step.LIST in market.errors
    for rental in state.rentals_of(name):
        workers = state.workers.nodes.get(rental.node, ())
        is_unheard = any(worker.late or not worker.connected for worker in workers)
        if is_unheard or rental.state == rentals.RELEASING or not rental.listed:
            is_urgent = True
    return URGENT_LIST_SECONDS if is_urgent else LIST_SECONDS


def to_destroy(state: PoolState, name: str) -> set[str]:
    if name not in state.pools or state.is_restored:
        return set()
    market = state.markets[name]
    if market.wants_other_keys:
        return set()
    own = state.rentals_of(name)
    released = {
        each.machine_id
        for each in own
        if each.state == rentals.RELEASING and each.machine_id and not _awaits_list(market, each)
    }
    return (released | market.strays.keys()) - market.destroyed.keys()


def _awaits_list(market: Market, rental: RentalRecord) -> bool:
    """A new machine is listed once before it is destroyed, since only then does its absence count at once."""
    is_new = market.listed_at < market.creates.get(rental.node, 0)
    return is_new and not (rental.listed or rental.joined_at or Step.LIST in market.errors)


class Doomed(NamedTuple):
    """Machines of one pool that are to be destroyed."""

    spec: PoolSpec
    ids: list[str]
    unexplained: dict[str, str]
    """The nodes of those that have failed before they joined, and whose last lines are not known."""


def doomed(state: PoolState, now: float, name: str, ids: set[str]) -> Doomed | None:
    """Those of these machines that are still to be destroyed."""
    if not (due := to_destroy(state, name) & ids):
        return None
    failed = (each for each in state.rentals_of(name) if each.has_failed and each.machine_id in due)
    unexplained = {e.machine_id: e.node for e in failed if not (e.joined_at or e.last_lines)}
    return Doomed(spec_of(state, name), sorted(due), unexplained)


def best_first(pool: PoolRecord, offers: list[Offer]) -> list[Offer]:
    """By what a usual job would cost on each of a machine's GPUs."""
    job = estimates.usual_job(pool.spec)

    def cost(offer: Offer) -> float:
        loss_hours = estimates.hours_between_losses(pool, offer)
        return estimates.expected_cost(offer, job, loss_hours, pool_specs.slots(offer))

    return sorted(offers, key=cost)
