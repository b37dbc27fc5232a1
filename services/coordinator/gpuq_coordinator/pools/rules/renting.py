"""Decides which machine to rent next: the cheapest for the first waiting job that nothing will serve."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from gpuq_coordinator.pools.rules import pool_specs, rentals
from gpuq_coordinator.pools.rules.market import PoolState, Step, Wish, host_of
from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.scheduler.demand import Demand, Spare, unserved
from gpuq_sdk.contract.units import format_dollars, format_duration, plural
from gpuq_sdk.v1.pool_pb2 import Offer
from gpuq_sdk.v1.records_pb2 import PoolRecord, RentalRecord

MAX_WISHES = 4
MAX_UNSERVED = 3
# After a create without a clear answer, another machine may be rented once this has passed.
UNCLEAR_SECONDS = 20


def demand(state: PoolState, now: float) -> Demand:
    return unserved(state, _spares(state, now))


def _spares(state: PoolState, now: float) -> Iterator[Spare]:
    # A rented machine counts even if it takes no job, or a pool would rent ever more of its kind.
    for rental in state.rentals.values():
        if is_expected(state, now, rental):
            workers = state.workers.nodes.get(rental.node, ())
            taken = sum(_is_taken(worker, rental) for worker in workers)
            spec = state.pools[rental.pool].spec
            fits = partial(pool_specs.fits, spec, rental.offer)
            yield Spare(fits, pool_specs.slots(rental.offer) - taken, pool_specs.network_of(spec))


def _is_taken(worker: Worker, rental: RentalRecord) -> bool:
    # A machine that runs other jobs is kept with its faulty GPU, so another is needed in its place.
    is_faulty = rental.used and (worker.unhealthy or worker.occupied or worker.quarantined_until)
    is_retired = worker.lost or worker.drained or worker.leaving or worker.shape.is_outdated
    return bool(worker.on_gpu or is_retired or is_faulty)


def has_given_up(state: PoolState, pool: PoolRecord, needs: Needs) -> bool:
    """Whether the pool's machines keep turning out not to fit these jobs, whatever the offers say."""
    return state.markets[pool.spec.name].unserved[needs] >= MAX_UNSERVED


def is_expected(state: PoolState, now: float, rental: RentalRecord) -> bool:
    """Whether the machine is there to take jobs, or is likely to be."""
    if rental.state != rentals.STARTING:
        return rental.state == rentals.RUNNING
    asked_until = state.markets[rental.pool].creates.get(rental.node, rental.created_at)
    return bool(rental.machine_id) or now < asked_until + UNCLEAR_SECONDS


def obstacle(state: PoolState, now: float, pool: PoolRecord) -> str:
    """Why the pool can rent nothing now, whatever is on offer, or else ""."""
    spec = pool.spec
    market = state.markets[pool.spec.name]
    if state.is_restored:
        return "is on hold until `gpuqctl adopt-store`"
    if pool.removing:
        return "is being removed"
    if len(rentals.of_pool(state, spec.name)) + len(market.strays) >= spec.max_nodes:
        return f"has its limit of {plural(spec.max_nodes, 'machine')}"
    if rentals.highest_new_price(state, now, pool) <= 0:
        return f"has too little left of its budget of {format_dollars(spec.budget)}"
    # Without a list, it cannot know how many machines it has.
    if Step.LIST in market.errors or not market.listed_at:
        return "is waiting for its provider's list of machines"
    if now < market.paused_until:
        return f"pauses for {format_duration(market.paused_until - now)}"
    return ""


def wishes(state: PoolState, pool: PoolRecord, wanted: Demand) -> tuple[Wish, ...]:
    """What to search the pool's offers by. It is empty if no waiting job could run in this pool."""
    found: dict[Wish, None] = {}
    for needs, _ in wanted:
        models = frozenset(needs.classes) - {pool.spec.name, pool_specs.ARCHITECTURE}
        allowed = frozenset(pool.spec.gpu_models)
        if len(models) > 1 or models & state.pools.keys() or (allowed and not models <= allowed):
            continue
        found[Wish(needs.gpus, needs.vram, models or allowed)] = None
    # Lanes beyond the limit share one search that rules nothing out.
    rest = [Wish(models=frozenset(pool.spec.gpu_models))] if len(found) > MAX_WISHES else []
    return (*list(found)[:MAX_WISHES], *rest)


def choose(state: PoolState, now: float) -> tuple[PoolRecord, Offer] | None:
    options = []
    for name, pool in sorted(state.pools.items()):
        if now < state.markets[name].offers_due_at and not obstacle(state, now, pool):
            most = rentals.highest_new_price(state, now, pool)
            offers = (each for each in state.markets[name].offers if each.price <= most)
            options += [(pool, o) for o in offers if pool_specs.is_affordable(pool.spec, o)]
    for needs, jobs in demand(state, now) if options else ():
        hopeful = (each for each in options if not has_given_up(state, each[0], needs))
        fitting = [each for each in hopeful if pool_specs.fits(each[0].spec, each[1], needs)]
        if needs.is_group:
            fitting = _that_complete_a_group(state, now, needs, fitting)
        if fitting:
            return min(fitting, key=partial(_preference, state, now, needs, jobs))
    return None


def _that_complete_a_group(
    state: PoolState, now: float, needs: Needs, options: list[tuple[PoolRecord, Offer]]
) -> list[tuple[PoolRecord, Offer]]:
    """The offers of the pool that lacks the fewest machines, among those that may rent all they lack."""
    spares = (
        each for each in _spares(state, now) if each.count >= needs.team_size and each.fits(needs)
    )
    present = Counter(spare.network for spare in spares)
    able = []
    for pool, offer in options:
        lacking = needs.nodes - present[pool_specs.network_of(pool.spec)] % needs.nodes
        has_room = len(rentals.of_pool(state, pool.spec.name)) + lacking <= pool.spec.max_nodes
        if has_room and lacking * offer.price <= rentals.highest_new_price(state, now, pool):
            able.append((lacking, pool, offer))
    fewest = min((lacking for lacking, _, _ in able), default=0)
    return [(pool, offer) for lacking, pool, offer in able if lacking == fewest]


def _preference(
    state: PoolState, now: float, needs: Needs, jobs: int, option: tuple[PoolRecord, Offer]
) -> tuple[bool, float, float]:
    """Hosts that have not failed come first, and then the lowest price for each job that would run."""
    pool, offer = option
    is_avoided = now < state.markets[pool.spec.name].avoided.get(host_of(offer), 0)
    served = min(jobs, pool_specs.slots(offer) // needs.team_size)
    return is_avoided, offer.price / served, offer.price
