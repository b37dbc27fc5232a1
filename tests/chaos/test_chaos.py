import pytest

from tests.chaos import pools
from tests.chaos.guards import GUARDS
from tests.chaos.run import run


@pytest.mark.faults
def test_a_minute_of_chaos_breaks_no_promise(tmp_path):
    violations, figures = run(tmp_path, seed=1, seconds=60)
    assert not violations, f"the history is in {tmp_path}/history"
    assert figures["faults"] > 30 and figures["jobs"]["COMPLETED"]
    assert figures["warmings"] and figures["resumes with no download"]


@pytest.mark.checker
@pytest.mark.slow
@pytest.mark.parametrize("guard", GUARDS)
def test_the_checker_fails_when_a_guard_is_taken_out(tmp_path, guard):
    # A missing guard shows only if a fault meets a job at the right moment, so this is a search.
    violations = (
        violation
        for seed in range(1, 7)
        for violation in run(tmp_path / str(seed), seed=seed, seconds=30, without=guard)[0]
    )
    assert any(violation.startswith(GUARDS[guard].violation) for violation in violations)


@pytest.mark.faults
def test_twenty_rentals_from_faulty_providers_pass_no_limit_and_leak_nothing(tmp_path):
    violations, figures = pools.run(tmp_path, seed=1, rentals=20, leeway=0.01)
    assert not violations and figures["vast"]["faults"] and figures["ec2"]["faults"]
