"""The bill for 1,000 jobs on a simulated market: by gpuq's choice, by the hour's price, and in hindsight.

The choice and the interval are the product's own. A job's length, its state and the hosts' losses are
hidden from gpuq until it could have seen them. Each way of choosing meets the same market and losses.
"""

import math
import random
from collections import Counter
from typing import NamedTuple

from gpuq_coordinator.pools.providers import completed
from gpuq_coordinator.pools.providers.ec2 import TRAFFIC_PRICE
from gpuq_coordinator.pools.rules import estimates, pool_specs
from gpuq_coordinator.pools.rules.estimates import HOUR, Profile
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec
from gpuq_sdk.v1.records_pb2 import PoolRecord

JOBS, OFFERS, SEED = 1000, 40, 1
TARGET = 1.2
ENVIRONMENT_GB = 3.5
# How often a job saves by itself. A checkpoint sends nothing unless there is a new save.
SAVE_SECONDS = (60, 600)
INTERVALS = (60, 120, 300, 600, 1200, 1800, 3600)


class Job(NamedTuple):
    hours: float
    state: float
    save_seconds: float


class Host(NamedTuple):
    offer: Offer
    hours_until_lost: float


def log_uniform(dice, low, high):
    return math.exp(dice.uniform(math.log(low), math.log(high)))


def vast_offer(dice):
    """One model of GPU. The manual's page on performance says where the ranges come from."""
    traffic = dice.choice([0, log_uniform(dice, 0.001, 0.04), log_uniform(dice, 0.001, 0.04)])
    mbit = log_uniform(dice, 50, 8000)
    return Offer(
        price=0.3 * dice.lognormvariate(0, 0.3),
        price_per_gb_out=traffic,
        price_per_gb_in=traffic * dice.uniform(0.3, 1),
        mbit_out=mbit * dice.uniform(0.5, 1),
        mbit_in=mbit,
    )


def ec2_offer(dice):
    return Offer(
        price=dice.uniform(0.35, 0.6), price_per_gb_out=TRAFFIC_PRICE, mbit_out=2000, mbit_in=2000
    )


def hosts_for(make_offer, number, attempt):
    dice = random.Random(f"{SEED} {number} {attempt}")
    hosts = [(make_offer(dice), log_uniform(dice, 2, 40)) for _ in range(OFFERS)]
    # One draw serves all hosts, so that hindsight knows which is steadier, but cannot foretell a loss.
    luck = dice.expovariate(1)
    return [Host(offer, usual_hours * luck) for offer, usual_hours in hosts]


def run_on(host, job, done, interval):
    """Returns the bill, the hours of work that are stored afterwards, and the hours on the machine."""
    offer = host.offer
    download = ENVIRONMENT_GB + (job.state if done else 0)
    start = estimates.BOOT_SECONDS / HOUR + download * 8000 / offer.mbit_in / HOUR
    send = job.state * 8000 / offer.mbit_out / HOUR
    period = max(interval / HOUR, job.save_seconds / HOUR, send)
    left = job.hours - done
    is_lost = host.hours_until_lost < start + left + send
    hours = host.hours_until_lost if is_lost else start + left + send
    # The first save is stored at once, and the later ones at the interval.
    first = job.save_seconds / HOUR
    stored = max(math.floor((min(hours - start - send, left) - first) / period) + 1, 0)
    sent = job.state * (stored + (0.5 if is_lost else 1))
    bill = hours * offer.price + download * offer.price_per_gb_in + sent * offer.price_per_gb_out
    kept = first + (stored - 1) * period if stored else 0
    return bill, done + kept if is_lost else job.hours, hours


def cost_of(make_offer, number, job, choose):
    """`choose` takes the hosts and the hours that are done, and returns a host and an interval."""
    bill = done = 0
    for attempt in range(200):
        host, interval = choose(hosts_for(make_offer, number, attempt), done)
        paid, done, hours = run_on(host, job, done, interval)
        bill += paid
        is_lost = done < job.hours
        if note := getattr(choose, "note", None):
            note(hours, is_lost)
        if not is_lost:
            break
    return bill


def by_the_hour(hosts, done):
    return min(hosts, key=lambda host: host.offer.price), 60


class ByGpuq:
    """One pool, which learns how often its machines are lost."""

    def __init__(self):
        self._pool = PoolRecord(
            spec=completed(PoolSpec(name="p", provider="p", max_nodes=1, max_price=9))
        )
        self.job = None

    def __call__(self, hosts, done):
        spec, usual = self._pool.spec, estimates.usual_job(self._pool.spec)
        seen = Profile(self.job.state, ENVIRONMENT_GB + self.job.state, max(done, usual.hours))
        loss_hours = estimates.hours_between_losses(self._pool, hosts[0].offer)
        wanted = [host for host in hosts if pool_specs.is_wanted(spec, host.offer)]
        profile = seen if done else usual
        host = min(
            wanted, key=lambda host: estimates.expected_cost(host.offer, profile, loss_hours)
        )
        sending = self.job.state * host.offer.price_per_gb_out
        return host, estimates.interval(sending, host.offer.price, loss_hours)

    def note(self, hours, is_lost):
        self._pool.spot_seconds += hours * HOUR
        self._pool.spot_losses += is_lost


def in_hindsight(job):
    """Takes the host and the interval that turn out to cost least for each hour of work that is kept."""

    def choose(hosts, done):
        def price_of_work(choice):
            bill, now_done, _ = run_on(choice[0], job, done, choice[1])
            return (0, bill / (now_done - done)) if now_done > done else (1, bill)

        return min(((host, each) for host in hosts for each in INTERVALS), key=price_of_work)

    return choose


def measure(make_offer):
    dice, bills, gpuq = random.Random(SEED), Counter(), ByGpuq()
    for number in range(JOBS):
        job = Job(log_uniform(dice, 0.5, 48), log_uniform(dice, 0.1, 30), dice.choice(SAVE_SECONDS))
        gpuq.job = job
        for name, choose in (
            ("hour", by_the_hour),
            ("gpuq", gpuq),
            ("hindsight", in_hindsight(job)),
        ):
            bills[name] += cost_of(make_offer, number, job, choose)
    return bills


if __name__ == "__main__":
    for market, make in (("like vast.ai", vast_offer), ("like EC2", ec2_offer)):
        found = measure(make)
        print(
            f"A market {market}: gpuq ${found['gpuq']:,.0f}, which is "
            f"{found['gpuq'] / found['hindsight']:.2f} times hindsight's ${found['hindsight']:,.0f} "
            f"(target: {TARGET}); cheapest by the hour, a checkpoint each minute: ${found['hour']:,.0f}"
        )
