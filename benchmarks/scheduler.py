"""What a placement costs as the queue grows, and how long a large sweep holds the coordinator."""

import itertools
import statistics
import threading
import time

from benchmarks.bench import cluster, show, timed
from gpuq_coordinator.rules.lifecycle import attempts
from gpuq_coordinator.rules.scheduler.assign import schedule
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED
from gpuq_sdk.v1.worker_service_pb2 import Ending
from tests.unit.coordinator.rules.world import World

CARDS = {"a10": 24, "l40": 48, "a100": 40, "h100": 80, "h200": 141}
SHAPES = [{}, {"gpus": 1}, {"vram": "40G"}, {"classes": ["h100"]}, {"priority": 1, "vram": "80G"}]
DECISIONS = 1000


def placement(waiting: int, hopeless_share: float) -> float:
    """The median cost, in seconds, of giving a freed worker its next job.

    1,000 workers of 5 kinds serve 10 users. Jobs come in submits of 10, and each hopeless submit
    has needs unlike any other's.
    """
    World.is_checked = False
    world, cards = World(), itertools.cycle(CARDS.items())
    for node in range(125):
        model, vram = next(cards)
        world.node(f"node{node}", 8, vram=vram, classes=[model])
    kinds = itertools.cycle(itertools.product(SHAPES, range(10)))

    def submit_ten() -> None:
        shape, user = next(kinds)
        world.submit(f"user{user}", params={"i": "1..10"}, **shape)

    world.submit(params={"i": "1..1000"})
    for index in range(int(waiting * hopeless_share) // 10):
        world.submit(f"user{index % 10}", params={"i": "1..10"}, vram=f"{200 + index}G", priority=2)
    state, seconds = world.state, []
    while len(seconds) < DECISIONS:
        while len(state.jobs.unfinished) - len(state.runs) < waiting:
            submit_ten()
        job = state.jobs[next(iter(state.runs))]
        attempts.close(state, world.now, job, Ending(outcome=OUTCOME_COMPLETED))
        running, cost = len(state.runs), timed(lambda: schedule(state, world.now))
        seconds += [cost] * (len(state.runs) > running)
        world.apply(lambda state, now: None)
    return statistics.median(seconds)


def sweep() -> None:
    with cluster(worker_ttl=5) as rig:
        rig.add_workers("a", "b")
        states, ages, done = set(), [0.0], threading.Event()

        def watch() -> None:
            while not done.wait(0.25):
                for worker in rig.client.workers():
                    states.add(worker.state)
                    ages.append(time.time() - worker.heartbeat_at.timestamp())

        watcher = threading.Thread(target=watch)
        watcher.start()
        accepted, cancelled = [], []
        for first in range(1, 30_000, 10_000):
            options = {"params": {"seed": "1..10000"}, "classes": ["absent"]}
            accepted.append(
                timed(lambda o=options: rig.client.submit_many(["train", "{seed}"], **o))
            )
            cancelled.append(timed(lambda i=first: rig.client.cancel(f"{i}-{i + 9999}")))
        done.set()
        watcher.join()
        for what, seconds in (("accepted", accepted), ("cancelled", cancelled)):
            show(
                f"a sweep of 10,000 {what}",
                " ".join(f"{s:.2f} s" for s in seconds),
                statistics.median(seconds),
                2,
            )
        show(
            "workers meanwhile, beating every 1 s",
            f"{', '.join(states)}; oldest beat {max(ages):.1f} s",
        )


if __name__ == "__main__":
    sweep()
    for share, queue in ((0, "all fit"), (0.9, "90% fit nowhere")):
        short, long = (placement(waiting, share) * 1000 for waiting in (1000, 100_000))
        show(f"placement with 100,000 waiting, {queue}", f"{long:.3f} ms", long, 1)
        show("  against 1,000 waiting", f"{short:.3f} ms", long / short, 2)
