"""Decides which machine to rent next: the one that will cost least for the first job that none will serve."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from gpuq_coordinator.pools.rules import bills, estimates, pool_specs, rentals
from gpuq_coordinator.pools.rules.market import PoolState, Step, Wish, host_of
from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.records import seconds_of
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.scheduler.demand import Demand, Spare, Wanted, forget_bad_luck, unserved
from gpuq_sdk.contract.units import format_dollars, format_duration, plural
from gpuq_sdk.v1.pool_pb2 import Offer
from gpuq_sdk.v1.records_pb2 import JobRecord, PoolRecord, RentalRecord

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
            network = pool_specs.network_of(spec, rental.offer)
            yield Spare(fits, pool_specs.slots(rental.offer) - taken, network)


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
    if pool.stopped:
        return "has stopped"
    if len(state.rentals_of(spec.name)) + len(market.strays) >= spec.max_nodes:
        return f"has its limit of {plural(spec.max_nodes, 'machine')}"
    if bills.highest_new_price(state, now, pool) <= 0:
        return f"has too little left of its budget of {format_dollars(spec.budget)}"
    # Without a list, it cannot know how many machines it has.
    if Step.LIST in market.errors or not market.listed_at:
        return "is waiting for its provider's list of machines"
    if now < market.paused_until:
        return f"pauses for {format_duration(market.paused_until - now)}"
    return ""


def may_serve(state: PoolState, pool: PoolRecord, needs: Needs) -> bool:
    """Whether the job's classes leave it any machine of this pool."""
    if pool_specs.required_class(pool.spec) not in ("", *needs.classes):
        return False
    models = _models(pool, needs)
    allowed = frozenset(pool.spec.gpu_models)
    return len(models) <= 1 and models.isdisjoint(state.pools) and models <= (allowed or models)


def _models(pool: PoolRecord, needs: Needs) -> frozenset[str]:
    return frozenset(needs.classes) - {pool.spec.name, pool_specs.ARCHITECTURE}


def wishes(state: PoolState, now: float, pool: PoolRecord, demand: Demand) -> tuple[Wish, ...]:
    """What to search the pool's offers by. It is empty if no waiting job could run in this pool."""
    found: dict[Wish, None] = {}
    allowed = frozenset(pool.spec.gpu_models)
    for wanted in demand:
        needs = wanted.needs
        if may_serve(state, pool, needs):
            wish = Wish(
                needs.gpus, needs.vram, _models(pool, needs) or allowed, needs.ram, needs.software
            )
            if _is_due_on_demand(state, now, pool, wanted):
                found[wish._replace(on_demand=True)] = None
            found[wish] = None
    # Lanes beyond the limit share a search that rules nothing out.
    rest = {Wish(models=allowed, on_demand=each.on_demand) for each in list(found)[MAX_WISHES:]}
    return (*list(found)[:MAX_WISHES], *sorted(rest))


def _is_due_on_demand(state: PoolState, now: float, pool: PoolRecord, wanted: Wanted) -> bool:
    if not (patience := pool.spec.on_demand_after_seconds):
        return False
    job = wanted.first
    market = state.markets[pool.spec.name]
    queued_at = (seconds_of(job.attempts[-1].finished_at) or now) if job.attempts else 0
    # A job may have waited for another, or for its turn in a sweep, before a machine was wanted.
    since = max(job.submitted_at, queued_at, market.full_at, market.wanted_since)
    return wanted.needs.is_unlucky or now - since >= patience


def settle_for_spot(state: PoolState, now: float) -> None:
    """A job that could afford no steady machine must not go on refusing the others."""
    steady = [
        (pool.spec, offer)
        for name, pool in state.pools.items()
        for offer in state.markets[name].offers
        if offer.on_demand and pool_specs.is_affordable(pool.spec, offer)
    ]
    for needs in list(state.lanes.by_needs):
        if needs.is_unlucky and not any(pool_specs.fits(*each, needs) for each in steady):
            forget_bad_luck(state, now, needs)


def choose(state: PoolState, now: float) -> tuple[PoolRecord, Offer] | None:
    options = []
    for name, pool in sorted(state.pools.items()):
        if now < state.markets[name].offers_due_at and not obstacle(state, now, pool):
            offers = state.markets[name].offers
            options += [(pool, o) for o in offers if pool_specs.is_affordable(pool.spec, o)]
    for wanted in demand(state, now) if options else ():
        needs = wanted.needs
        fitting = []
        for _, pool in sorted(state.pools.items()):
            offers = [offer for each, offer in options if each is pool]
            if not has_given_up(state, pool, needs):
                fitting += [(pool, offer) for offer in _fitting(state, now, pool, wanted, offers)]
        if needs.is_group:
            fitting = _that_complete_a_group(state, now, needs, fitting)
        if fitting:
            return _best(state, now, wanted, fitting)
    return None


def _fitting(
    state: PoolState, now: float, pool: PoolRecord, wanted: Wanted, offers: list[Offer]
) -> list[Offer]:
    """The offers that could run the job, and for which the budget leaves room."""
    is_due = _is_due_on_demand(state, now, pool, wanted)
    paid = affordable_for(state, now, pool, wanted.first, offers)
    fitting = [offer for offer in paid if pool_specs.fits(pool.spec, offer, wanted.needs)]
    steady = [offer for offer in fitting if offer.on_demand]
    if pool.spec.on_demand or (is_due and steady):
        return steady
    return [offer for offer in fitting if not offer.on_demand]


def affordable_for(
    state: PoolState, now: float, pool: PoolRecord, job: JobRecord, offers: list[Offer]
) -> list[Offer]:
    """The budget must also pay for bringing the job to the machine, and for taking it away again."""
    if not (pool.spec.budget and offers):
        return offers
    download = estimates.profile_of(state, pool.spec, job).download
    upload = bills.LAST_CHECKPOINTS * estimates.checkpoint_gb(job)
    most = bills.highest_new_price(state, now, pool)

    def price_with_traffic(offer: Offer) -> float:
        traffic = download * offer.price_per_gb_in + upload * offer.price_per_gb_out
        return offer.price + traffic * estimates.HOUR / bills.PAID_TO_RENT

    return [offer for offer in offers if price_with_traffic(offer) <= most]


def _that_complete_a_group(
    state: PoolState, now: float, needs: Needs, options: list[tuple[PoolRecord, Offer]]
) -> list[tuple[PoolRecord, Offer]]:
    """The offers in the network that lacks the fewest machines, among those that may rent all they lack."""
    spares = (
        each for each in _spares(state, now) if each.count >= needs.team_size and each.fits(needs)
    )
    present = Counter(spare.network for spare in spares)
    able = []
    for pool, offer in options:
        lacking = needs.nodes - present[pool_specs.network_of(pool.spec, offer)] % needs.nodes
        has_room = len(state.rentals_of(pool.spec.name)) + lacking <= pool.spec.max_nodes
        if has_room and lacking * offer.price <= bills.highest_new_price(state, now, pool):
            able.append((lacking, pool, offer))
    fewest = min((lacking for lacking, _, _ in able), default=0)
    return [(pool, offer) for lacking, pool, offer in able if lacking == fewest]


def _best(
    state: PoolState, now: float, wanted: Wanted, options: list[tuple[PoolRecord, Offer]]
) -> tuple[PoolRecord, Offer]:
    """Hosts that have not failed come first, then those that failed longest ago, and then the cost."""
    pools = {pool.spec.name: pool for pool, _ in options}
    profiles = {
        n: estimates.profile_of(state, pool.spec, wanted.first) for n, pool in pools.items()
    }

    def rank(option: tuple[PoolRecord, Offer]) -> tuple[float, float, float]:
        pool, offer = option
        name = pool.spec.name
        avoided_for = max(state.markets[name].avoided.get(host_of(offer), 0) - now, 0)
        served = min(wanted.jobs, pool_specs.slots(offer) // wanted.needs.team_size)
        loss_hours = estimates.hours_between_losses(pool, offer)
        cost = estimates.expected_cost(offer, profiles[name], loss_hours, served)
        return avoided_for, cost, offer.price

    return min(options, key=rank)
