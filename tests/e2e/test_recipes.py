import re
from pathlib import Path

import pytest

from tests.rig import until

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"


def run_with_a_killed_worker(rig, recipe):
    """The log of the second attempt."""
    rig.add_worker("a")
    job = rig.client.submit(
        script=RECIPES / recipe, checkpoint_every=1, env={"OMP_NUM_THREADS": "1"}
    ).id
    saved = (".pt", "last.ckpt", "trainer_state.json", ".done")
    until(
        lambda: rig.job(job).checkpoint and any(f.endswith(saved) for f in rig.client.files(job)),
        120,
    )
    rig.kill("a")
    rig.add_worker("b")
    assert rig.wait(job).state == "COMPLETED", rig.output(job)
    assert rig.outcomes(job) == ["LOST", "COMPLETED"]
    return rig.output(job, attempt=2)


@pytest.mark.frameworks
@pytest.mark.parametrize("recipe", ["pytorch_loop.py", "hf_trainer.py", "lightning_trainer.py"])
def test_a_framework_resumes_at_a_later_step(make_rig, recipe):
    log = run_with_a_killed_worker(make_rig(worker_ttl=4), recipe)
    assert int(re.search(r"starting at step (\d+)", log)[1]) >= 25


def test_an_existing_bash_job_skips_what_it_had_finished(make_rig):
    log = run_with_a_killed_worker(rig := make_rig(worker_ttl=4), "existing_job.sh")
    assert "shard 1" not in log
    assert len(rig.client.files(1)) == 8
