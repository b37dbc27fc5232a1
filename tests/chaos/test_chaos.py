import random

import pytest

from tests.chaos.run import run


def test_a_minute_of_chaos_breaks_no_promise(tmp_path):
    seed = random.randrange(10**6)
    violations, figures = run(tmp_path, seed, seconds=60)
    assert not violations, f"seed {seed}; the history is in {tmp_path}/history"
    assert figures["faults"] > 30 and figures["jobs"]["COMPLETED"]


@pytest.mark.slow
def test_the_checker_fails_without_the_generation_check(tmp_path):
    violations, _ = run(tmp_path, seed=1, seconds=60, fenced=False)
    assert any(violation.startswith("promise 2") for violation in violations)
