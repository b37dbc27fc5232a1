"""What metrics cost a worker and the coordinator, and how soon values, tables, plots and outages show."""

import time

import psutil
from pyetcd import etcdrpc

from benchmarks.bench import cluster, medians, show, timed
from tests.rig import Rig, until
from tests.web.browser import chromium

LOSS = {"loss": r"step (?P<step>\d+) loss (\S+)"}
SECONDS = 20
PRINTER = """
import itertools, sys, time
rate, began = int(sys.argv[1]), time.monotonic()
for step in itertools.count(1):
    print(f"step {step} loss {1 / step:.6f} lr 0.0003 tokens/s 51234\\n", end="")
    if step % max(rate // 1000, 1) == 0:
        time.sleep(max(began + step / rate - time.monotonic(), 0))
"""
POINTS = """print("\\n".join(f"step {i} loss {({n} + 9) / (i + 99)}" for i in range(100_000)))"""


def printing(rig: Rig, rate: int, metrics: dict[str, str]) -> int:
    job = rig.client.submit(["python", "-c", PRINTER, str(rate)], metrics=metrics).id
    time.sleep(6)
    return job


def stop(rig: Rig, job: int) -> None:
    rig.client.cancel(job)
    rig.wait(job)


def worker_share(rig: Rig, metrics: dict[str, str]) -> float:
    """The percentage of a core that the worker and its keeper take while every line has a value."""
    job, processes = printing(rig, 1000, metrics), (psutil.Process(rig.pid("w")), rig.keeper("w"))
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(SECONDS)
    used = sum(sum(each.cpu_times()[:2]) for each in processes) - before
    stop(rig, job)
    return 100 * used / SECONDS


def value_delay(rig: Rig) -> float:
    job, delays = (
        rig.sh("while sleep 3.3; do echo at $EPOCHREALTIME; done", metrics={"at": r"at (\S+)"}),
        {},
    )
    while len(delays) < 8:
        for series in rig.client.metrics(job):
            delays.setdefault(series.values[-1], time.time() - series.values[-1])
        time.sleep(0.1)
    stop(rig, job)
    return max(delays.values())


def flood(rig: Rig) -> None:
    def revision() -> int:
        with rig.servers.etcd_channel() as channel:
            return (
                etcdrpc.KVStub(channel)
                .Range(etcdrpc.RangeRequest(key=b"x"), timeout=10)
                .header.revision
            )

    job, coordinator = printing(rig, 17_000, LOSS), psutil.Process(rig.pid("coordinator"))
    time.sleep(SECONDS)
    memory, before = coordinator.memory_info().rss, revision()
    time.sleep(60)
    growth, writes = (coordinator.memory_info().rss - memory) / 1e6, revision() - before
    show("a million points in a minute", "the coordinator's growth in MB", growth, most=10)
    show("the same", "writes to etcd", writes, most=2)
    stop(rig, job)


def sorting(rig: Rig) -> None:
    command = ["echo", "step 1 loss 0.{n}{k}"]
    jobs = rig.client.submit_many(command, params={"n": "1..100", "k": "0..9"}, metrics=LOSS)
    rig.client.wait(jobs[-1], timeout=900)
    ids = f"{jobs[0].id}-{jobs[-1].id}"
    took = medians(
        7,
        plain=lambda: timed(lambda: rig.ctl("status", ids)),
        sort=lambda: timed(lambda: rig.ctl("status", ids, "--sort", "loss")),
    )
    figures = f"{took['sort']:.2f} s, plain {took['plain']:.2f} s"
    show("status --sort over 1,000 jobs", figures, took["sort"] / took["plain"], most=2)


def page(rig: Rig) -> None:
    jobs = rig.client.submit_many(["python", "-c", POINTS], params={"n": "1..50"}, metrics=LOSS)
    rig.client.wait_all(jobs, timeout=900)
    with chromium() as browser:
        tab = browser.new_page()
        tab.goto(rig.client.dashboard())

        def draw() -> None:
            tab.goto(f"{rig.web}/#/compare?ids={jobs[0].id}-{jobs[-1].id}")
            tab.wait_for_selector("figure[data-curves='50']")
            tab.evaluate("new Promise(requestAnimationFrame)")

        def load() -> float:
            tab.goto("about:blank")
            return timed(draw)

        show(
            "a page with 50 runs of 100,000 points",
            "seconds",
            medians(5, page=load)["page"],
            most=2,
        )
        for processes, name in (
            (rig.servers, "store"),
            (rig.servers, "etcd"),
            (rig, "coordinator"),
        ):
            tab.wait_for_selector("#trouble", state="hidden")
            processes.freeze(name)
            took = timed(lambda name=name: until(lambda: name in tab.inner_text("#trouble")))
            processes.thaw(name)
            show(f"the page says that {name} is frozen", "seconds", took, most=5)


def main() -> None:
    with cluster() as rig:
        rig.add_worker("w")
        share = medians(
            3, without=lambda: worker_share(rig, {}), one=lambda: worker_share(rig, LOSS)
        )
        figures = f"{share['one']:.1f}% of a core, without a pattern {share['without']:.1f}%"
        show("1,000 lines a second", figures, share["one"] - share["without"], most=2)
        show("from a print to its point, at the slowest", "seconds", value_delay(rig), most=10)
        flood(rig)
        sorting(rig)
        page(rig)


if __name__ == "__main__":
    main()
