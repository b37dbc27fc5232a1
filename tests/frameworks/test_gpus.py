"""The real PyTorch, beside stand-in drivers that it cannot use."""

import pytest

from tests.frameworks.conftest import OFFLINE, PROJECTS
from tests.rig.gpus import A10, H100, Gpus

pytestmark = pytest.mark.frameworks


def test_a_job_leaves_a_driver_that_is_too_old_and_is_told_when_it_trains_on_the_cpu(rig):
    torch = pytest.importorskip("torch")
    if not torch.version.cuda:
        pytest.skip("needs a build of PyTorch for CUDA")
    for name, card in (("old", A10 | {"cuda": 11040}), ("new", H100)):
        rig.add_worker(name, "--gpu", "0", env=OFFLINE | Gpus(rig.folder / name, card).env)
    program = (
        "import torch; weight = torch.ones(1, requires_grad=True); weight.backward(); "
        "torch.optim.SGD([weight], lr=0.1).step()"
    )
    job = rig.client.submit(["python", "-c", program], workdir=PROJECTS, no_requeue=True)
    job = rig.client.wait(job, timeout=300)
    assert [(each.worker, each.outcome) for each in job.attempts] == [
        ("old", "INTERRUPTED"),
        ("new", "COMPLETED"),
    ]
    assert "and old has CUDA 11.4" in job.attempts[0].message
    assert any("trains on the CPU although it holds a GPU" in note for note in job.notes)
