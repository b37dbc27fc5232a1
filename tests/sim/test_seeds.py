"""Whole runs of the simulation."""

import random
import subprocess
import sys

import pytest

from tests.chaos.guards import GUARDS
from tests.rig.releases import ROOT
from tests.sim.launch import simulate
from tests.sim.run import run


@pytest.mark.faults
@pytest.mark.parametrize("seed", [1, 2, 3, 4, "fresh"])
def test_no_promise_is_broken(seed, capsys):
    if seed == "fresh":
        seed = random.SystemRandom().randrange(10**9)
        with capsys.disabled():
            print(f"\nthe fresh seed: make simulate FAULTS=500 SEED={seed}", file=sys.stderr)
    result = simulate(run, seed, 500, seed=seed)
    assert not result.violations, f"replay it with `make simulate FAULTS=500 SEED={seed}`"
    assert result.figures["faults"] == 500 and result.figures["resumes"]


@pytest.mark.faults
def test_one_seed_gives_one_history_in_every_process_and_another_seed_another(tmp_path):
    def history(seed, name):
        source = "from tests.sim.launch import simulate; from tests.sim.run import run; "
        source += f"simulate(run, {seed}, 60, keep_in={str(tmp_path / name)!r}, seed={seed})"
        subprocess.run([sys.executable, "-c", source], cwd=ROOT, check=True)
        return {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}

    first = history(2, "first")
    assert first["records.jsonl"] and first["log"]
    assert first == history(2, "second") and first["log"] != history(3, "other")["log"]


@pytest.mark.checker
@pytest.mark.parametrize("guard", GUARDS)
def test_the_simulation_notices_a_guard_that_is_taken_out(guard):
    runs = (simulate(run, seed, 200, guard, seed=seed) for seed in range(1, 21))
    violations = (violation for result in runs for violation in result.violations)
    assert any(violation.startswith(GUARDS[guard].violation) for violation in violations)
