"""What a job is likely to cost on an offer, and how often its checkpoints pay."""

import math
from itertools import islice
from typing import NamedTuple

from gpuq_coordinator.pools.rules import pool_specs
from gpuq_coordinator.pools.rules.market import PoolState
from gpuq_coordinator.rules.model import snapshots
from gpuq_coordinator.rules.model.records import seconds_of
from gpuq_coordinator.rules.model.specs import DEFAULT_CHECKPOINT_EVERY
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec
from gpuq_sdk.v1.records_pb2 import JobRecord, PoolRecord

GB = 10**9
HOUR = 3600
LONGEST_INTERVAL = HOUR
# These stand in for what has not been seen yet.
CHECKPOINT_GB = 2
ENVIRONMENT_GB = 3.5
JOB_HOURS = 4
BOOT_SECONDS = 180
MBIT = 500
SPOT_HOURS = 6
ON_DEMAND_HOURS = 200
SIBLINGS_ASKED = 50


class Profile(NamedTuple):
    """What decides the cost of a job. Sizes are in GB."""

    checkpoint: float
    """What each checkpoint sends."""
    download: float
    """What a new machine must fetch before the job can start."""
    hours: float


def hours_between_losses(pool: PoolRecord, offer: Offer) -> float:
    """The assumed value counts as one loss, and gives way to those that the pool has seen."""
    if offer.on_demand:
        return ON_DEMAND_HOURS
    return (SPOT_HOURS + pool.spot_seconds / HOUR) / (1 + pool.spot_losses)


def interval(checkpoint_cost: float, price: float, loss_hours: float) -> float:
    """The seconds between checkpoints at which they and the lost work cost least, by Young and Daly."""
    if checkpoint_cost <= 0:
        return DEFAULT_CHECKPOINT_EVERY
    best = HOUR * math.sqrt(2 * checkpoint_cost * loss_hours / price) if price else math.inf
    return min(max(best, DEFAULT_CHECKPOINT_EVERY), LONGEST_INTERVAL)


def expected_cost(offer: Offer, job: Profile, loss_hours: float, served: int = 1) -> float:
    """For one job, if the machine runs `served` of its kind."""
    price = offer.price / served
    sending = job.checkpoint * offer.price_per_gb_out
    send_hours = _hours_to_move(job.checkpoint * served, offer.mbit_out)
    every = max(interval(sending, price, loss_hours) / HOUR, send_hours)
    start = price * (BOOT_SECONDS / HOUR + _hours_to_move(job.download, offer.mbit_in))
    start += job.download * offer.price_per_gb_in / served
    each_loss = start + price * (every / 2 + send_hours)
    each_hour = price + sending / every + each_loss / loss_hours
    return start + job.hours * each_hour + sending + price * send_hours


def usual_job(spec: PoolSpec) -> Profile:
    return Profile(pool_specs.number(spec, "traffic", CHECKPOINT_GB), ENVIRONMENT_GB, JOB_HOURS)


def profile_of(state: PoolState, spec: PoolSpec, job: JobRecord) -> Profile:
    """A job that has not saved yet is taken to be like the others of its submit that run."""
    submission = state.submission(job)
    siblings = (state.jobs[i] for i in state.runs if i in submission.unfinished)
    sizes = map(checkpoint_gb, (job, *islice(siblings, SIBLINGS_ASKED)))
    own = submission.record.spec
    has_environment = own.requirements or own.requirements_file or own.image
    download = sum(each.bytes for each in snapshots.to_fetch(state, job)) / GB
    return Profile(
        checkpoint=next(filter(None, sizes), usual_job(spec).checkpoint),
        download=download + (ENVIRONMENT_GB if has_environment else 0),
        hours=min(max(hours_run(job), JOB_HOURS), job.time_limit_seconds / HOUR or math.inf),
    )


def checkpoint_gb(job: JobRecord) -> float:
    """The newest checkpoint may have added only logs."""
    return max([job.save_bytes, *(each.uploaded_bytes for each in job.checkpoints[:1])]) / GB


def upload_seconds(job: JobRecord, offer: Offer) -> float:
    return HOUR * _hours_to_move(checkpoint_gb(job), offer.mbit_out)


def hours_run(job: JobRecord, now: float = 0) -> float:
    ends = ((seconds_of(each.finished_at) or now, each) for each in job.attempts)
    return sum(max(end - seconds_of(each.started_at), 0) for end, each in ends) / HOUR


def _hours_to_move(gigabytes: float, mbit: float) -> float:
    return gigabytes * 8000 / (mbit or MBIT) / HOUR
