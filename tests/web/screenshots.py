"""Pictures every view: with an empty fleet, with 8 workers that lose a node, and with 64.

The first 8 are real workers on stand-in GPUs, and the others are simulated.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

from benchmarks.bench import cluster
from gpuq_sdk.units import GIB
from tests.rig import until
from tests.rig.gpus import A10, H100
from tests.web.browser import chromium

JOB = """step=$(cat output/step 2> /dev/null || echo 0); echo "starting from step $step"
while ((step++ < $1)); do sleep 1; echo $step > output/step; echo "step $step"; done; exit ${2:-0}"""
VIEWS = ("fleet", "timeline?seconds=60", "jobs", "jobs/1", "jobs/27")
SIZES = {"wide": (1280, 720, "light"), "narrow": (390, 800, "dark")}


def picture(browser, rig, folder, scene, views):
    for size, (width, height, scheme) in SIZES.items():
        viewport = {"width": width, "height": height}
        with browser.new_context(viewport=viewport, color_scheme=scheme) as context:
            page = context.new_page()
            page.goto(rig.client.dashboard())
            for view in views:
                page.goto(f"{rig.web}/#/{view}")
                page.wait_for_timeout(700)
                name = view.partition("?")[0].replace("/", "-")
                page.screenshot(
                    path=folder / f"{scene}-{name}-{size}.png", full_page=size == "wide"
                )


def train(rig):
    def submit(name, steps, code=0, **options):
        command = ["bash", "-c", JOB, "train", str(steps), str(code)]
        return rig.client.submit(command, name=name, checkpoint_every=2, **options).id

    rented = rig.add_node("rented", H100, H100)
    submit("pretrain", 300)
    submit("finetune", 30)
    lab = rig.add_node("lab", *[A10] * 6)
    for seed in range(24):
        submit(f"seed-{seed}", random.randint(7, 22), int(seed == 3), classes=["a10"])
    submit("large", 60, vram="141G")
    time.sleep(12)
    rig.kill("rented")
    for worker in rig.client.workers("rented"):
        os.kill(worker.pid, signal.SIGKILL)
    time.sleep(36)
    for gpus, count in ((rented, 2), (lab, 6)):
        for index in range(count):
            gpus.set(index, load=random.randint(70, 99), used=random.randint(9, 21) * GIB)
    time.sleep(3)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    with cluster(worker_ttl=5) as rig, chromium() as browser:
        picture(browser, rig, folder, "empty", VIEWS[:4])
        train(rig)
        picture(browser, rig, folder, "8", VIEWS)
        rig.add_simulated(56)
        rig.client.submit_many(["sleep", "600"], name="sweep", params={"seed": "1..10000"})
        until(lambda: rig.client.cluster().running_jobs >= 62)
        time.sleep(5)
        picture(browser, rig, folder, "64", VIEWS[:3])
