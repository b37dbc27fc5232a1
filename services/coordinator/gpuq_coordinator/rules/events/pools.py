"""What admins do to pools."""

from gpuq_coordinator.rules.lifecycle import rentals
from gpuq_coordinator.rules.model import pool_specs
from gpuq_coordinator.rules.model.market import Market
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import pools
from gpuq_sdk.v1 import pool_pb2
from gpuq_sdk.v1.records_pb2 import PoolRecord

PAUSE_AFTER_RELEASE_SECONDS = 60


def on_add(state: State, now: float, spec: pool_pb2.PoolSpec) -> pool_pb2.Pool:
    """`spec` must have been checked. Machines that its limits no longer allow are released."""
    pools.check_change(state, now, spec)
    prefix = f"gpuq-{state.cluster.id}-"
    pool = state.pools.setdefault(spec.name, PoolRecord(label_prefix=prefix))
    if not pool_specs.is_same_account(pool.spec, spec):
        state.markets[spec.name] = Market(now)
    pool.spec.CopyFrom(spec)
    pool.failures = 0
    state.touch(Table.POOLS, spec.name)
    market = state.markets[spec.name]
    market.unserved.clear()
    market.offers, market.offers_due_at, market.paused_until = [], 0, 0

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
    return pools.describe(state, now, pool)


def on_remove(state: State, now: float, name: str, move_jobs: bool) -> None:
    pool = pools.known(state, now, name)
    pool.removing = True
    state.touch(Table.POOLS, pool.spec.name)
    for rental in rentals.of_pool(state, pool.spec.name):
        rentals.drain(state, now, rental, "its pool was removed", move_jobs)


def on_release_all(state: State, now: float) -> list[pool_pb2.Pool]:
    for market in state.markets.values():
        market.paused_until = max(market.paused_until, now + PAUSE_AFTER_RELEASE_SECONDS)
    for rental in state.rentals.values():
        rentals.drain(state, now, rental, "an admin released all machines", move_jobs=True)
    return pools.list_pools(state, now, with_options=True)
