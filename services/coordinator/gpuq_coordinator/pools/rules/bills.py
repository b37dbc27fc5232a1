"""What rentals have cost in rent and in traffic, and how long a pool's budget lasts."""

import math

from gpuq_coordinator.pools.rules import estimates, pool_specs
from gpuq_coordinator.pools.rules.estimates import GB, HOUR
from gpuq_coordinator.pools.rules.market import Listed, PoolState
from gpuq_coordinator.rules.model.records import Table, set_time
from gpuq_sdk.contract.limits import BEATS_PER_TTL
from gpuq_sdk.contract.members import is_group
from gpuq_sdk.v1.fleet_pb2 import Node, Traffic
from gpuq_sdk.v1.records_pb2 import JobRecord, PoolRecord, RentalRecord

# How long the rest of the budget must last, at the pool's rate, for each of these:
PAID_TO_RENT = 600
PAID_TO_RUN_JOBS = 300
PAID_TO_KEEP = 120
# Traffic is heard of with a beat, and goes on until a machine has been destroyed.
UNCOUNTED_SECONDS = 8
# A checkpoint may be on its way when a job is asked for its last.
LAST_CHECKPOINTS = 2
# The counters are stored with the cost, so a new leader charges what the old one had not stored.
STORE_FROM_DOLLARS = 0.001
BOOT_SLACK_SECONDS = 60


def cost(rental: RentalRecord, now: float) -> float:
    seconds = (rental.gone_at or now) - (rental.priced_from or rental.created_at)
    return rental.earlier_cost + rental.offer.price * max(seconds, 0) / HOUR + rental.traffic_cost


def as_node(rental: RentalRecord, now: float) -> Node:
    """The record that the machine would leave if it departed now."""
    node = Node(name=rental.node, workers=rental.workers, message=rental.message, pool=rental.pool)
    node.cost = cost(rental, now)
    node.traffic_cost = rental.traffic_cost
    node.last_lines = rental.last_lines
    node.rented_gpus = pool_specs.slots(rental.offer)
    set_time(node.rented_at, rental.created_at)
    set_time(node.departed_at, now)
    if rental.joined_at:
        set_time(node.joined_at, rental.joined_at)
    return node


def spent(state: PoolState, now: float, pool: PoolRecord) -> float:
    return pool.spent + sum(cost(rental, now) for rental in state.rentals_of(pool.spec.name))


def rate(state: PoolState, pool: PoolRecord) -> float:
    return sum(rental.offer.price for rental in state.rentals_of(pool.spec.name))


def paid_seconds(state: PoolState, now: float, pool: PoolRecord, *, to_move: bool = False) -> float:
    """How long the rest of the budget pays for the pool's machines.

    With `to_move`, it must also pay for their jobs' last checkpoints, and for the time that those take.
    """
    if not pool.spec.budget:
        return math.inf
    left = _left(state, now, pool, to_move=to_move)
    if per_hour := rate(state, pool):
        return left / per_hour * HOUR
    return math.inf if left > 0 else 0


def highest_new_price(state: PoolState, now: float, pool: PoolRecord) -> float:
    """The most that the budget allows one more machine to cost an hour."""
    if not pool.spec.budget:
        return math.inf
    left = _left(state, now, pool, to_move=True)
    return left * HOUR / PAID_TO_RENT - rate(state, pool)


def checkpoint_cost(state: PoolState, job: JobRecord) -> float:
    """Of a running job. Its nodes are taken to send equal parts."""
    shares = job.attempts[-1].shares
    rented = (state.rentals[each.node] for each in shares if each.node in state.rentals)
    price = sum(rental.offer.price_per_gb_out for rental in rented)
    return price and price / len(shares) * estimates.checkpoint_gb(job)


def _left(state: PoolState, now: float, pool: PoolRecord, *, to_move: bool) -> float:
    meters = state.markets[pool.spec.name].meters.values()
    left = pool.spec.budget - spent(state, now, pool)
    left -= UNCOUNTED_SECONDS * sum(meter.peak_rate for meter in meters)
    if to_move:
        own = state.rentals_of(pool.spec.name)
        jobs = {job.id: job for rental in own for job in state.jobs_on(rental.node)}
        sending = sum(checkpoint_cost(state, job) for job in jobs.values())
        seconds = max((_upload_seconds(state, rental) for rental in own), default=0)
        left -= LAST_CHECKPOINTS * (sending + rate(state, pool) * seconds / HOUR)
    return left


def _upload_seconds(state: PoolState, rental: RentalRecord) -> float:
    return sum(estimates.upload_seconds(job, rental.offer) for job in state.jobs_on(rental.node))


def note_listed(state: PoolState, now: float, rental: RentalRecord, machine: Listed) -> None:
    """Follows what the provider says of when the machine's bill began, and of its price."""
    if machine.started_at and not rental.priced_from:
        rental.priced_from = min(max(machine.started_at, rental.created_at), now)
        state.touch(Table.RENTALS, rental.node)
    if machine.price is not None and not math.isclose(machine.price, rental.offer.price):
        rental.earlier_cost = cost(rental, now) - rental.traffic_cost
        rental.priced_from = now
        rental.offer.price = machine.price
        state.touch(Table.RENTALS, rental.node)


def note_traffic(state: PoolState, now: float, rental: RentalRecord, traffic: Traffic) -> None:
    """Charges what the counters have gained. They may arrive out of order, from several workers."""
    last = rental.traffic
    if last.boot_id != traffic.boot_id:
        is_all_ours = rental.HasField("traffic") or _is_fresh(state, now, rental)
        last.CopyFrom(traffic)
        if is_all_ours and not traffic.is_loopback:
            last.sent = last.received = 0
        state.touch(Table.RENTALS, rental.node)
    sent = max(traffic.sent - last.sent, 0)
    received = max(traffic.received - last.received, 0)
    last.sent += sent
    last.received += received
    if (sent or received) and not _has_group(state, rental):
        offer = rental.offer
        dollars = (sent * offer.price_per_gb_out + received * offer.price_per_gb_in) / GB
        _charge(state, now, rental, state.jobs_on(rental.node), dollars)


def charge_unreported(state: PoolState, rental: RentalRecord) -> None:
    """A machine that is cut off has gone on at its usual rate for half a beat, on average."""
    if rental.joined_at and (seconds := state.meter(rental).seen_at - rental.joined_at) > 0:
        half_a_beat = state.settings.worker_ttl / BEATS_PER_TTL / 2
        rental.traffic_cost *= 1 + min(half_a_beat / seconds, 1)


def note_upload(
    state: PoolState, now: float, rental: RentalRecord, job: JobRecord, size: int
) -> None:
    if _has_group(state, rental):
        _charge(state, now, rental, [job], size / GB * rental.offer.price_per_gb_out)


def _has_group(state: PoolState, rental: RentalRecord) -> bool:
    """The counters then have what the job's nodes send each other for free, so uploads count instead."""
    return any(is_group(job.attempts[-1]) for job in state.jobs_on(rental.node))


def _charge(
    state: PoolState, now: float, rental: RentalRecord, jobs: list[JobRecord], dollars: float
) -> None:
    meter = state.meter(rental)
    if meter.charged_at:
        meter.peak_rate = max(meter.peak_rate, dollars / max(now - meter.charged_at, 1))
    meter.charged_at = now
    meter.unstored += dollars
    rental.traffic_cost += dollars
    for share in (each for job in jobs for each in job.attempts[-1].shares):
        if share.node == rental.node:
            share.traffic_cost += dollars / len(jobs)
    if meter.unstored >= STORE_FROM_DOLLARS:
        meter.unstored = 0
        state.touch(Table.RENTALS, rental.node)
        for job in jobs:
            state.save(job)


def _is_fresh(state: PoolState, now: float, rental: RentalRecord) -> bool:
    """Whether the machine's counters began with this rental, as a new container's or a new VM's do."""
    uptimes = (each.readings.uptime_seconds for each in state.workers.nodes[rental.node])
    has_just_booted = max(uptimes) <= now - rental.created_at + BOOT_SLACK_SECONDS
    return has_just_booted or bool(state.pools[rental.pool].spec.container_image)
