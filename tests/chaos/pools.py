"""`make chaos-pools`: two pools rent from faulty stand-ins, while coordinators are killed and deposed.

The stand-ins keep their own ledgers, and the run is judged by those, not by what gpuq believes.
"""

import argparse
import asyncio
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from gpuq_coordinator.etcd.election import LEADER_TTL
from gpuq_coordinator.pools.rules.views import LIST_SECONDS
from gpuq_coordinator.releases.archives import Archives
from gpuq_sdk import Jobs
from tests.rig import Rig, Servers, until
from tests.rig.providers import Ec2, Moto, Vast
from tests.rig.providers.cloud import LOST_ANSWERS, OF_MACHINES, REFUSALS
from tests.rig.providers.vast import THRESHOLDS

LIMITS = {"max_nodes": 4, "max_price": 0.25, "idle": 1, "join_timeout": 10}
WAVE = 8
JOB = ["sh", "-c", "head -c $((MB * 1000000)) /dev/urandom > output/model.pt; sleep 1"]
TOLERANCE = 0.05
# It pays for the ten minutes that a new machine needs, and for little more.
LAST_DOLLARS = 0.06
FAULTS = {
    "offers": (0.03, [*REFUSALS]),
    "create": (0.25, [*REFUSALS, *LOST_ANSWERS, *OF_MACHINES, "hang before"]),
    "list": (0.05, [*REFUSALS, "drop after"]),
    "destroy": (0.2, [*REFUSALS, *LOST_ANSWERS]),
}


def run(folder, seed, rentals, leeway=0):
    """Returns the violations, and figures that show how much was tried.

    `leeway` is in dollars, for a run so short that a few machines' last seconds are much of its bill.
    """
    asyncio.run(Archives().prepare("x86_64"))
    dice, events = random.Random(seed), Counter()
    with ExitStack() as stack:

        def closed(thing):
            return stack.enter_context(closing(thing))

        (folder / "moto").mkdir(parents=True)
        servers, moto = closed(Servers(folder / "servers")), closed(Moto(folder / "moto"))
        clouds = {"vast": closed(Vast(folder / "vast")), "ec2": closed(Ec2(folder / "ec2", moto))}
        variables = clouds["vast"].variables | clouds["ec2"].variables
        rig = closed(Rig(folder, servers, dict.fromkeys("ab", variables), worker_ttl=5)).ready()
        for name, cloud in clouds.items():
            cloud.store_port = rig.config.store_port
            rig.client.add_pool(name, **LIMITS, **cloud.pool)
            cloud.usual_fault = fault_source(f"{seed} {name}")
            cloud.page_size, cloud.hang_seconds = 3, 12

        clouds["vast"].thresholds = {name: each / 5 for name, each in THRESHOLDS.items()}
        for row in clouds["vast"].asks:
            row["inet_up_cost"] = max(row["inet_up_cost"], 0.05)
        # A run that has stopped renting must end too, and is then reported.
        deadline = time.monotonic() + 120 + 6 * rentals
        while (rented := sum(len(cloud.rentals) for cloud in clouds.values())) < rentals:
            if time.monotonic() > deadline:
                break
            if rig.client.cluster().queued_jobs < WAVE and dice.random() < 0.3:
                rig.client.submit_many(JOB, params={"n": f"1..{WAVE}"}, env={"MB": 4}, lost_after=5)
            events["resume"] += _resume_pools(rig)
            events[_disturb(rig, clouds[dice.choice(sorted(clouds))], dice)] += 1
            time.sleep(0.5)

        until(lambda: not (_resume_pools(rig) or rig.client.jobs(rig.unfinished)), 600)
        jobs = rig.client.jobs(Jobs(all_users=True))
        until(lambda: not any(pool.machines for pool in rig.client.pools()), 120)
        budgets = _spend_the_last_dollars(rig, clouds)
        counted = {pool.name: pool.spent for pool in rig.client.pools()}
        violations = [f"job {job.id} is {job.state}" for job in jobs if job.state != "COMPLETED"]
        violations += [f"only {rented} rentals were made"] if rented < rentals else []
        for name, cloud in clouds.items():
            violations += (
                f"{name}: {each}" for each in judge(cloud, counted[name] + leeway, LIMITS)
            )
            billed = sum(each.cost for each in cloud.rentals)
            if abs(counted[name] - billed) > TOLERANCE * billed + leeway or billed > budgets[name]:
                said = f"the count {counted[name]}, and the budget {budgets[name]}"
                violations.append(f"{name}: the bill is {billed}, {said}")
        violations += [f"the worker {each.name} is still listed" for each in rig.client.workers()]
        figures = {name: _figures(cloud, counted[name]) for name, cloud in clouds.items()}
        for node in rig.client.nodes(departed=True):
            own = figures[node.pool]
            own["counted for traffic"] = own.get("counted for traffic", 0) + node.traffic_cost
    return violations, {"jobs": len(jobs), "events": dict(events), **figures}


def _resume_pools(rig):
    """With so many faults, five machines in a row do fail now and then."""
    return len([rig.client.resume_pool(each.name) for each in rig.client.pools() if each.stopped])


def _spend_the_last_dollars(rig, clouds):
    """Gives each pool a budget, and runs jobs whose traffic uses that up."""
    budgets = {pool.name: pool.spent + LAST_DOLLARS for pool in rig.client.pools()}
    for name, cloud in clouds.items():
        rig.client.add_pool(name, **LIMITS, **cloud.pool, budget=budgets[name])
    *_, last = rig.client.submit_many(JOB, params={"n": "1..200"}, env={"MB": 40}, lost_after=5)

    def is_spent():
        _resume_pools(rig)
        is_empty = not any(pool.machines for pool in rig.client.pools())
        return is_empty and rig.job(last.id).message.count("budget") == len(clouds)

    until(is_spent, 600)
    rig.client.cancel(rig.unfinished)
    return budgets


def fault_source(seed):
    dice = {operation: random.Random(f"{seed} {operation}") for operation in FAULTS}

    def draw(operation):
        if operation not in FAULTS:
            return None
        share, faults = FAULTS[operation]
        return dice[operation].choice(faults) if dice[operation].random() < share else None

    return draw


def _disturb(rig, cloud, dice):
    weights = {"none": 60, "vanish": 18, "stop": 12, "start again": 7, "kill": 2, "depose": 1}
    (event,) = dice.choices([*weights], [*weights.values()])
    if event == "kill":
        rig.kill(leader := rig.leader())
        rig.start(leader)
    elif event == "depose":
        rig.freeze(leader := rig.leader())
        time.sleep(LEADER_TTL + 2)
        rig.thaw(leader)
    elif event != "none":
        with cloud.lock:
            machines = [m for m in cloud.billed if m.is_stopped == (event == "start again")]
            if not machines:
                return "none"
            act = {"vanish": cloud.end, "stop": cloud.stop, "start again": cloud.boot}[event]
            act(dice.choice(machines))
    return event


def judge(cloud, counted, limits):
    yield from (f"machine {each.id} was left behind" for each in cloud.billed)
    yield from (f"the stranger's machine {each.id} was touched" for each in cloud.touched_strangers)
    if cloud.peak > limits["max_nodes"]:
        yield f"it had {cloud.peak} machines at one time"
    if (dearest := max((each.price for each in cloud.rentals), default=0)) > limits["max_price"]:
        yield f"a machine cost {dearest} an hour"
    # A machine that vanishes is counted until it was last seen, which may be one list ago.
    slack = limits["max_price"] * LIST_SECONDS / 3600
    if (billed := sum(each.cost for each in cloud.rentals)) > (1 + TOLERANCE) * counted + slack:
        yield f"the bill is {billed}, and the budget was charged only {counted}"


def _figures(cloud, counted):
    return {
        "rentals": len(cloud.rentals),
        "most at one time": cloud.peak,
        "billed": round(sum(each.cost for each in cloud.rentals), 4),
        "of which traffic": round(sum(each.traffic_cost for each in cloud.rentals), 4),
        "counted": round(counted, 4),
        "faults": dict(sorted(cloud.injected.items())),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--rentals", type=int, default=500)
    arguments = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix=f"gpuq-chaos-pools-{arguments.seed}-"))
    print(f"seed {arguments.seed}, in {scratch}", flush=True)
    found, totals = run(scratch, arguments.seed, arguments.rentals)
    print(json.dumps(totals, indent=1), *found, sep="\n")
    if found:
        sys.exit(f"{len(found)} violations; the logs are in {scratch}")
    shutil.rmtree(scratch)
    print("no limit was passed, and no machine was left")
