import pytest

from tests.chaos.guards import GUARDS
from tests.chaos.run import run


def test_a_minute_of_chaos_breaks_no_promise(tmp_path):
    violations, figures = run(tmp_path, seed=1, seconds=60)
    assert not violations, f"the history is in {tmp_path}/history"
    assert figures["faults"] > 30 and figures["jobs"]["COMPLETED"]


@pytest.mark.checker
@pytest.mark.parametrize("guard", GUARDS)
def test_the_checker_fails_when_a_guard_is_taken_out(tmp_path, guard):
    violations, _ = run(tmp_path, seed=1, seconds=60, without=guard)
    assert any(violation.startswith(GUARDS[guard].violation) for violation in violations)
