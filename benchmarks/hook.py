"""What the hook adds to the start of a job's Python, and to a training step."""

from statistics import median

from benchmarks.bench import cluster, show
from tests.rig import Rig

STEP_SECONDS = 0.010
# Each program runs itself with and without the hook's variables, in turns, and prints two times.
TURNS = """
import os, subprocess, sys, time
bare = {{n: v for n, v in os.environ.items() if not n.startswith("GPUQ_HOOK") and n != "PYTHONPATH"}}
for _ in range({turns}):
    for env in (os.environ, bare):
        began = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-c", {program!r}], env=env)
        print(float(printed or time.perf_counter() - began))
"""
# The model is tiny, so that the hook's share is not lost in the noise of a real step.
STEPS = """
import time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
model(torch.ones(2)).backward()
def steps():
    began = time.perf_counter()
    for _ in range(1000):
        optimizer.step()
        schedule.step()
    return (time.perf_counter() - began) / 1000
print(min(steps() for _ in range(10)))
"""


def added(rig: Rig, program: str, turns: int) -> tuple[float, float]:
    """The seconds that the hook adds, and those that the program takes without it."""
    job = rig.py(TURNS.format(program=program, turns=turns))
    rig.client.wait(job, timeout=600)
    times = [float(line) for line in rig.output(job).split()]
    return median(times[::2]) - median(times[1::2]), median(times[1::2])


def main() -> None:
    with cluster() as rig:
        rig.add_worker("w")
        for name, program in (("an empty program", "pass"), ("argparse", "import argparse")):
            more, bare = added(rig, program, 40)
            figures = f"{more * 1000:.1f} ms, to {bare * 1000:.1f} ms"
            show(f"added to a start with {name}", figures, more, most=0.010)
        more, _ = added(rig, STEPS, 3)
        figures = f"{more * 1e6:.0f} µs, or {more / STEP_SECONDS:.2%} of 10 ms"
        show("added to a step and its schedule", figures, more / STEP_SECONDS, most=0.01)


if __name__ == "__main__":
    main()
