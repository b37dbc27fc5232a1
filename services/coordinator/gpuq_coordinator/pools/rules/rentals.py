"""A rental, from its machine's start to its end.

    STARTING -> RUNNING -> DRAINING -> RELEASING -> deleted

A state may be skipped, but none is ever returned to. So a leader that has been deposed, and still
destroys a RELEASING machine, does no harm.
"""

from gpuq_coordinator.pools.rules import bills, pool_specs
from gpuq_coordinator.pools.rules.market import PoolState, Step, host_of
from gpuq_coordinator.rules.lifecycle import nodes
from gpuq_coordinator.rules.model import outbox
from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.scheduler.demand import leaving_jobs
from gpuq_sdk.contract import events
from gpuq_sdk.contract.units import format_dollars, format_duration
from gpuq_sdk.v1 import pool_pb2
from gpuq_sdk.v1.records_pb2 import PoolRecord, RentalRecord

STARTING = pool_pb2.RENTAL_STATE_STARTING
RUNNING = pool_pb2.RENTAL_STATE_RUNNING
DRAINING = pool_pb2.RENTAL_STATE_DRAINING
RELEASING = pool_pb2.RENTAL_STATE_RELEASING

# However short --idle is, a machine has this long to become ready for the jobs that wait.
READY_SECONDS = 30
AVOID_SECONDS = 3600
FAILURES_WITHOUT_PAUSE = 2
FIRST_PAUSE = 2
MAX_PAUSE = 900
MAX_WASTED = 5
NEARLY_SPENT = 0.9


def announce_budget(state: PoolState, pool: PoolRecord) -> None:
    """Tells the pool's workers again how long they are paid for."""
    for rental in state.rentals_of(pool.spec.name):
        for worker in state.workers.nodes.get(rental.node, ()):
            state.dispatch(worker.name)


def drain(state: PoolState, now: float, rental: RentalRecord, why: str, *, move_jobs: bool) -> None:
    """Releases the machine once its jobs have gone."""
    if nodes.is_empty(state, rental.node):
        release(state, now, rental, why)
        return
    if rental.state < DRAINING:
        rental.state = DRAINING
        rental.message = why
        state.touch(Table.RENTALS, rental.node)
    nodes.drain(state, rental.node)
    if move_jobs:
        why = f"{rental.node} was released: {why}"
        nodes.move_jobs(state, now, state.workers.nodes[rental.node], why)


def release(state: PoolState, now: float, rental: RentalRecord, why: str) -> None:
    """Cuts the machine off from the cluster, and marks it to be destroyed."""
    read_meter(state, now, rental)
    if rental.state != RELEASING:
        if rental.has_failed or state.jobs_on(rental.node):
            bills.charge_unreported(state, rental)
        rental.state = RELEASING
        rental.message = why
        state.touch(Table.RENTALS, rental.node)
        if rental.has_failed:
            _note_loss(state, now, rental)
    workers = state.workers.nodes.get(rental.node, [])
    rental.workers.extend(nodes.remove_workers(state, now, workers, f"{rental.node}: {why}"))
    if rental.node in state.tokens:
        state.tokens.remove(rental.node)
        state.touch(Table.TOKENS, rental.node)


def _note_loss(state: PoolState, now: float, rental: RentalRecord) -> None:
    """Stops the pool after too many machines in a row that have cost money and done nothing for it."""
    pool = state.pools[rental.pool]
    state.touch(Table.POOLS, rental.pool)
    pool.spot_losses += rental.used and not rental.offer.on_demand
    pool.wasted += not rental.is_useful
    if pool.wasted >= MAX_WASTED and not pool.stopped:
        pool.stopped = f"{rental.node}: {rental.message}"
        body = (
            f"{MAX_WASTED} machines in a row were of no use. The last was {pool.stopped}. "
            f"`gpuqctl pool resume {rental.pool}` goes on."
        )
        outbox.tell_admins(state, now, events.POOL_STOPPED, f"Pool {rental.pool} has stopped", body)


def read_meter(state: PoolState, now: float, rental: RentalRecord) -> None:
    """Takes in what the machine's workers have told with their last beats."""
    meter = state.meter(rental)
    if workers := state.workers.nodes.get(rental.node):
        last = max(workers, key=lambda worker: worker.heard_at)
        meter.seen_at = max(meter.seen_at, last.heard_at)
        if last.readings.HasField("traffic"):
            bills.note_traffic(state, now, rental, last.readings.traffic)


def note_failure(state: PoolState, now: float, rental: RentalRecord) -> None:
    """Avoids the rental's host, and pauses the pool for longer with each failure in a row."""
    pool = state.pools[rental.pool]
    market = state.markets[rental.pool]
    market.avoided[host_of(rental.offer)] = now + AVOID_SECONDS
    pool.failures += 1
    state.touch(Table.POOLS, rental.pool)
    if (excess := pool.failures - FAILURES_WITHOUT_PAUSE) > 0:
        pause = min(FIRST_PAUSE * 2 ** min(excess - 1, 16), MAX_PAUSE)
        market.paused_until = max(market.paused_until, now + pause)


def fail(state: PoolState, now: float, rental: RentalRecord, why: str) -> None:
    if rental.state != RELEASING and not rental.used:
        note_failure(state, now, rental)
        if rental.machine_id:  # Otherwise the create's own failure says more.
            state.markets[rental.pool].errors[Step.CREATE] = f"{rental.node} ran no job: {why}", now
    rental.has_failed = True
    release(state, now, rental, why)


def end(state: PoolState, now: float, rental: RentalRecord) -> None:
    """Deletes a rental whose machine is gone, or never was."""
    release(state, now, rental, rental.message)
    pool = state.pools[rental.pool]
    market = state.markets[rental.pool]
    if rental.machine_id or rental.joined_at:
        node = bills.as_node(rental, now)
        pool.spent += node.cost
        if rental.used and not rental.offer.on_demand:
            pool.spot_seconds += max(now - rental.joined_at, 0)
        state.touch(Table.POOLS, rental.pool)
        nodes.record_departure(state, now, node)
    del state.rentals[rental.node]
    state.touch(Table.RENTALS, rental.node)
    market.creates.pop(rental.node, None)
    market.needed_at.pop(rental.node, None)
    market.meters.pop(rental.node, None)
    if pool.spec.budget:
        announce_budget(state, pool)


def review(state: PoolState, now: float, pool: PoolRecord) -> None:
    """Releases the pool's machines that are late, idle, drained, or no longer paid for."""
    market = state.markets[pool.spec.name]
    own = state.rentals_of(pool.spec.name)
    for rental in own:
        read_meter(state, now, rental)
    if sum(rental.used and rental.state == RUNNING for rental in own) >= pool.spec.max_nodes:
        market.full_at = now
    if not state.lanes.by_needs:
        market.wanted_since = now
    paid = bills.paid_seconds(state, now, pool)
    paid_to_move = bills.paid_seconds(state, now, pool, to_move=True)
    _warn_of_budget(state, now, pool, paid_to_move)
    for needs in market.unserved.keys() - state.lanes.by_needs.keys():
        del market.unserved[needs]
    for rental in own:
        if rental.state == RELEASING:
            continue
        if paid <= bills.PAID_TO_KEEP:
            release(state, now, rental, "the pool's budget is spent")
        elif paid_to_move <= bills.PAID_TO_RUN_JOBS:
            drain(state, now, rental, "the pool's budget is spent", move_jobs=True)
        elif not pool_specs.is_affordable(pool.spec, rental.offer):
            drain(state, now, rental, "it costs more than the pool's --max-price", move_jobs=True)
        elif rental.state == DRAINING:
            drain(state, now, rental, rental.message, move_jobs=False)
        else:
            _review_use(state, now, pool, rental)


def _warn_of_budget(state: PoolState, now: float, pool: PoolRecord, paid_seconds: float) -> None:
    budget = pool.spec.budget
    if not budget or pool.told_budget == budget:
        return
    spent = bills.spent(state, now, pool)
    if spent >= NEARLY_SPENT * budget or paid_seconds <= bills.PAID_TO_RUN_JOBS:
        pool.told_budget = budget
        state.touch(Table.POOLS, pool.spec.name)
        body = (
            f"It has spent {format_dollars(spent)} of {format_dollars(budget)}; `gpuqctl pool add` with a "
            "higher --budget raises that."
        )
        title = f"Pool {pool.spec.name} has nearly spent its budget"
        outbox.tell_admins(state, now, events.BUDGET, title, body)


def _review_use(state: PoolState, now: float, pool: PoolRecord, rental: RentalRecord) -> None:
    spec = pool.spec
    market = state.markets[rental.pool]
    workers = state.workers.nodes.get(rental.node, [])
    if _is_awaited(state, pool, rental):
        market.needed_at[rental.node] = now
    # After a fail-over, a machine is not blamed for the time in which no coordinator answered.
    awaited_since = max(rental.created_at, market.known_since)
    idle_for = now - market.needed_at.get(rental.node, awaited_since)
    if nodes.is_in_use(state, now, rental.node):
        market.needed_at[rental.node] = now
    elif rental.state == STARTING and now - awaited_since >= spec.join_timeout_seconds:
        limit = format_duration(spec.join_timeout_seconds)
        fail(state, now, rental, f"it did not join within {limit}")
    elif workers and all(worker.record.left for worker in workers):
        fail(state, now, rental, "its workers shut down")
    elif workers and all(each.failures and each.quarantined_until for each in workers):
        market.avoided[host_of(rental.offer)] = now + AVOID_SECONDS
        fail(state, now, rental, f"it {workers[0].quarantine_reason}")
    elif fault := _lasting_fault(state, now, rental):
        fail(state, now, rental, fault)
    elif idle_for >= spec.idle_seconds:
        if rental.state == STARTING:
            release(state, now, rental, "no job waits for it any more")
        elif _awaiting(state, pool, rental) and not any(
            each.drained or each.shape.is_outdated for each in workers
        ):
            if idle_for < READY_SECONDS:
                return
            market.avoided[host_of(rental.offer)] = now + AVOID_SECONDS
            market.unserved.update(_awaiting(state, pool, rental))
            fail(state, now, rental, "it could not take the waiting jobs")
        else:
            release(state, now, rental, f"it was idle for {format_duration(spec.idle_seconds)}")


def _lasting_fault(state: PoolState, now: float, rental: RentalRecord) -> str:
    """What has kept all of the machine's workers from taking a job for a while, if anything has."""
    meter = state.meter(rental)
    workers = state.workers.nodes.get(rental.node, [])
    faults = [each.connected and (each.unhealthy or each.occupied) for each in workers]
    if not (faults and all(faults)):
        meter.unfit_since = 0
        return ""
    meter.unfit_since = meter.unfit_since or now
    return f"it is unfit for a job: {faults[0]}" if now - meter.unfit_since >= READY_SECONDS else ""


def _is_awaited(state: PoolState, pool: PoolRecord, rental: RentalRecord) -> bool:
    """Whether a job waits for this machine to start, or for the others that it is to run with."""
    if rental.state == STARTING:
        return bool(_awaiting(state, pool, rental))
    if not pool.spec.shared_network:
        return False
    is_growing = any(each.state == STARTING for each in state.rentals_of(pool.spec.name))
    return is_growing and any(needs.is_group for needs in _awaiting(state, pool, rental))


def _awaiting(state: PoolState, pool: PoolRecord, rental: RentalRecord) -> list[Needs]:
    """The lanes whose waiting jobs the machine was expected to fit."""
    wanted = dict.fromkeys([*state.lanes.by_needs, *leaving_jobs(state)])
    return [each for each in wanted if pool_specs.fits(pool.spec, rental.offer, each)]
