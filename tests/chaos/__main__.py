"""`make chaos`. A failed run keeps its seed, history and logs."""

import argparse
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.guards import GUARDS
from tests.chaos.run import run

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
parser.add_argument("--faults", type=int, default=200)
parser.add_argument(
    "--without", choices=GUARDS, help="Take out a guard. The checker must then fail."
)
arguments = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix=f"gpuq-chaos-{arguments.seed}-"))
print(f"seed {arguments.seed}, in {folder}", flush=True)
violations, figures = run(
    folder, arguments.seed, faults=arguments.faults, without=arguments.without
)
print(json.dumps(figures, indent=1), *violations, sep="\n")
if violations:
    sys.exit(f"{len(violations)} violations; the history is in {folder}/history")
shutil.rmtree(folder)
print("every promise held")
