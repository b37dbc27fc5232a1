"""Pictures every view: with an empty fleet, with 4 GPUs that lose a node, with 64, with 500,
and with a pool.

The first 4 are real workers on stand-in GPUs, and the others are simulated. The manual's pictures are
4-timeline-wide.png and 4-compare-wide.png.
"""

import os
import random
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.bench import cluster
from gpuq_sdk.contract.units import GIB
from tests.rig import until
from tests.rig.gpus import A10, H100
from tests.rig.providers import Vast
from tests.web.browser import chromium

JOB = """
import math, pathlib, random, sys, time
rate, steps, state = float(sys.argv[1]), int(sys.argv[2]), pathlib.Path("output/state")
for step in range(int(state.read_text()) + 1 if state.exists() else 1, steps + 1):
    time.sleep(0.05)
    loss = 0.1 + 4 * rate + 2 * math.exp(-step * rate) + random.gauss(0, 0.015)
    print(f"step {step} loss {loss:.4f} acc {math.exp(-loss):.3f}")
    if step % 120 == 0 or step == steps:
        state.write_text(str(step))
"""
METRICS = {"loss": r"step (?P<step>\d+) loss (\S+)", "acc": r"acc (\S+)"}
VIEWS = ("fleet", "timeline?seconds=60", "jobs", "compare?search=sweep", "usage?by=node", "jobs/1")
SIZES = {"wide": (1280, 500, "light"), "narrow": (390, 800, "dark")}


def picture(browser, rig, folder, scene, views):
    for size, (width, height, scheme) in SIZES.items():
        viewport = {"width": width, "height": height}
        with browser.new_context(viewport=viewport, color_scheme=scheme) as context:
            page = context.new_page()
            page.on("pageerror", lambda error: print("script error:", error))
            page.goto(rig.client.dashboard())
            for view in views:
                page.goto(f"{rig.web}/#/{view}")
                page.wait_for_timeout(1500 if scene == "500" else 700)
                name = view.partition("?")[0].replace("/", "-")
                end = page.evaluate("document.querySelector('main').getBoundingClientRect().bottom")
                clip = {"x": 0, "y": 0, "width": width, "height": min(end, 1600)}
                page.screenshot(
                    path=folder / f"{scene}-{name}-{size}.png", full_page=True, clip=clip
                )


def train(rig):
    options = {"checkpoint_every": 2, "metrics": METRICS}
    rented = rig.add_node("rented", H100, H100, flags=["--price", "1.90"])
    for name, steps in (("pretrain", "4000"), ("finetune", "600")):
        rig.client.submit(["python", "-c", JOB, "0.004", steps], name=name, **options)
    lab = rig.add_node("lab", A10, A10, flags=["--price", "0.40"])
    rates = {"lr": "0.002,0.005,0.01,0.02,0.05,0.1"}
    rig.client.submit_many(
        ["python", "-c", JOB, "{lr}", "200"], name="sweep", params=rates, **options
    )
    rig.client.submit(["python", "train.py"], name="large", vram="141G")
    time.sleep(25)
    rig.kill("rented")
    for worker in rig.client.workers("rented"):
        os.kill(worker.pid, signal.SIGKILL)
    time.sleep(24)
    for gpus in (rented, lab):
        for index in range(2):
            gpus.set(index, load=random.randint(70, 99), used=random.randint(9, 21) * GIB)
    time.sleep(2)


def picture_pool(browser, folder):
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Vast(Path(scratch, "vast"))) as cloud,
        cluster(coordinators={"coordinator": cloud.variables}) as rig,
    ):
        rig.client.add_pool("spot", max_nodes=2, max_price=1, budget=25, **cloud.pool)
        command = ["python", "-c", JOB, "{lr}", "2000"]
        rig.client.submit_many(command, name="sweep", params={"lr": "0.01,0.1"}, metrics=METRICS)
        until(lambda: all(job.metrics for job in rig.client.jobs()), 180)
        picture(browser, rig, folder, "pool", VIEWS)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    with cluster(worker_ttl=5) as rig, chromium() as browser:
        picture(browser, rig, folder, "empty", VIEWS)
        train(rig)
        picture(browser, rig, folder, "4", VIEWS)
        rig.add_simulated(60, per_node=1)
        rig.client.submit_many(["sleep", "600"], name="search", params={"seed": "1..50"})
        until(lambda: len(rig.client.workers()) == 64)
        picture(browser, rig, folder, "64", VIEWS[:5])
        rig.add_simulated(436, prefix="rack")
        rig.client.submit_many(["sleep", "600"], name="search", params={"seed": "51..470"})
        until(lambda: len(rig.client.workers()) == 500)
        picture(browser, rig, folder, "500", VIEWS[:5])
    with chromium() as browser:
        picture_pool(browser, folder)
