"""A rental, from its machine's start to its end, and what it costs.

    STARTING -> RUNNING -> DRAINING -> RELEASING -> deleted

A state may be skipped, but none is ever returned to. So a leader that has been deposed, and still
destroys a RELEASING machine, does no harm.
"""

import math

from gpuq_coordinator.pools.rules import pool_specs
from gpuq_coordinator.pools.rules.market import PoolState, Step, host_of
from gpuq_coordinator.rules.lifecycle import nodes
from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.records import Table, set_time
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.v1 import pool_pb2
from gpuq_sdk.v1.fleet_pb2 import Node
from gpuq_sdk.v1.records_pb2 import PoolRecord, RentalRecord

STARTING = pool_pb2.RENTAL_STATE_STARTING
RUNNING = pool_pb2.RENTAL_STATE_RUNNING
DRAINING = pool_pb2.RENTAL_STATE_DRAINING
RELEASING = pool_pb2.RENTAL_STATE_RELEASING

# How long the rest of the budget must last, at the pool's rate, for each of these:
PAID_TO_RENT = 600
PAID_TO_RUN_JOBS = 300
PAID_TO_KEEP = 120

# However short --idle is, a machine has this long to become ready for the jobs that wait.
READY_SECONDS = 30
AVOID_SECONDS = 3600
FAILURES_WITHOUT_PAUSE = 2
FIRST_PAUSE = 2
MAX_PAUSE = 900


def of_pool(state: PoolState, name: str) -> list[RentalRecord]:
    return [rental for rental in state.rentals.values() if rental.pool == name]


def cost(rental: RentalRecord, now: float) -> float:
    return rental.offer.price * max(now - rental.created_at, 0) / 3600


def as_node(rental: RentalRecord, now: float) -> Node:
    """The record that the machine would leave if it departed now."""
    node = Node(name=rental.node, workers=rental.workers, message=rental.message, pool=rental.pool)
    node.cost = cost(rental, now)
    node.rented_gpus = pool_specs.slots(rental.offer)
    set_time(node.rented_at, rental.created_at)
    set_time(node.departed_at, now)
    if rental.joined_at:
        set_time(node.joined_at, rental.joined_at)
    return node


def spent(state: PoolState, now: float, pool: PoolRecord) -> float:
    return pool.spent + sum(cost(rental, now) for rental in of_pool(state, pool.spec.name))


def rate(state: PoolState, pool: PoolRecord) -> float:
    return sum(rental.offer.price for rental in of_pool(state, pool.spec.name))


def paid_seconds(state: PoolState, now: float, pool: PoolRecord) -> float:
    """How long the rest of the budget pays for the pool's machines."""
    if not (pool.spec.budget and (per_hour := rate(state, pool))):
        return math.inf
    return (pool.spec.budget - spent(state, now, pool)) / per_hour * 3600


def highest_new_price(state: PoolState, now: float, pool: PoolRecord) -> float:
    """The most that the budget allows one more machine to cost an hour."""
    if not pool.spec.budget:
        return math.inf
    return (pool.spec.budget - spent(state, now, pool)) * 3600 / PAID_TO_RENT - rate(state, pool)


def announce_budget(state: PoolState, pool: PoolRecord) -> None:
    """Tells the pool's workers again how long they are paid for."""
    for rental in of_pool(state, pool.spec.name):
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
    if rental.state != RELEASING:
        rental.state = RELEASING
        rental.message = why
        state.touch(Table.RENTALS, rental.node)
    workers = state.workers.nodes.get(rental.node, [])
    rental.workers.extend(nodes.remove_workers(state, now, workers, f"{rental.node}: {why}"))
    if rental.node in state.tokens:
        state.tokens.remove(rental.node)
        state.touch(Table.TOKENS, rental.node)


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
    release(state, now, rental, why)


def end(state: PoolState, now: float, rental: RentalRecord) -> None:
    """Deletes a rental whose machine is gone, or never was."""
    release(state, now, rental, rental.message)
    pool = state.pools[rental.pool]
    market = state.markets[rental.pool]
    if rental.machine_id or rental.joined_at:
        node = as_node(rental, now)
        pool.spent += node.cost
        state.touch(Table.POOLS, rental.pool)
        nodes.record_departure(state, now, node)
    del state.rentals[rental.node]
    state.touch(Table.RENTALS, rental.node)
    market.creates.pop(rental.node, None)
    market.needed_at.pop(rental.node, None)
    if pool.spec.budget:
        announce_budget(state, pool)


def review(state: PoolState, now: float, pool: PoolRecord) -> None:
    """Releases the pool's machines that are late, idle, drained, or no longer paid for."""
    paid = paid_seconds(state, now, pool)
    unserved = state.markets[pool.spec.name].unserved
    for needs in unserved.keys() - state.lanes.by_needs.keys():
        del unserved[needs]
    for rental in of_pool(state, pool.spec.name):
        if rental.state == RELEASING:
            continue
        if paid <= PAID_TO_KEEP:
            release(state, now, rental, "the pool's budget is spent")
        elif paid <= PAID_TO_RUN_JOBS:
            drain(state, now, rental, "the pool's budget is spent", move_jobs=True)
        elif rental.state == DRAINING:
            drain(state, now, rental, rental.message, move_jobs=False)
        else:
            _review_use(state, now, pool, rental)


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


def _is_awaited(state: PoolState, pool: PoolRecord, rental: RentalRecord) -> bool:
    """Whether a job waits for this machine to start, or for the others that it is to run with."""
    if rental.state == STARTING:
        return bool(_awaiting(state, pool, rental))
    if not pool.spec.shared_network:
        return False
    is_growing = any(each.state == STARTING for each in of_pool(state, pool.spec.name))
    return is_growing and any(needs.is_group for needs in _awaiting(state, pool, rental))


def _awaiting(state: PoolState, pool: PoolRecord, rental: RentalRecord) -> list[Needs]:
    """The lanes whose waiting jobs the machine was expected to fit."""
    return [each for each in state.lanes.by_needs if pool_specs.fits(pool.spec, rental.offer, each)]
