"""`make simulate`. It spreads the faults over seeds, each of which gives one history."""

import argparse
import json
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.chaos.guards import GUARDS
from tests.sim.launch import SimulationError, simulate
from tests.sim.run import Result, run

FAULTS_PER_SEED = 500


def main():
    parser = argparse.ArgumentParser("make simulate")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--faults", type=int, default=FAULTS_PER_SEED)
    parser.add_argument("--without", choices=GUARDS, help="Take out a guard, to see the run fail.")
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error("FAULTS must be 1 or more")
    shares = {
        arguments.seed + number: min(FAULTS_PER_SEED, arguments.faults - done)
        for number, done in enumerate(range(0, arguments.faults, FAULTS_PER_SEED))
    }
    print(f"make simulate FAULTS={arguments.faults} SEED={arguments.seed}", flush=True)

    def run_seed(seed):
        keep_in = Path(f"build/simulation/{seed}").absolute() if len(shares) == 1 else None
        try:
            return simulate(run, seed, shares[seed], arguments.without, keep_in, seed=seed)
        except SimulationError as error:
            return Result(seed, [f"the run broke off: {error}"], {}, "")

    began, totals, failed = time.monotonic(), {}, 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        for result in threads.map(run_seed, shares):
            _add(totals, result.figures)
            if result.violations:
                failed += 1
                print(f"seed {result.seed}:", *result.violations[:5], sep="\n  ")
                replay = f"make simulate FAULTS={shares[result.seed]} SEED={result.seed}"
                replay += f" WITHOUT={arguments.without}" if arguments.without else ""
                print(f"  replay it with `{replay}`", flush=True)
    print(json.dumps(totals, sort_keys=True))
    if len(shares) == 1 and result.digest:
        print(f"the history {result.digest[:16]} is in build/simulation/{result.seed}")
    if failed:
        sys.exit(f"{failed} of {len(shares)} seeds broke a promise")
    print(f"every promise held, in {time.monotonic() - began:.0f} s")


def _add(totals, figures):
    for name, value in figures.items():
        if isinstance(value, dict):
            totals.setdefault(name, Counter()).update(value)
        else:
            totals[name] = totals.get(name, 0) + value


if __name__ == "__main__":
    main()
