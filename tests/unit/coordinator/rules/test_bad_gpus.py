"""A GPU that fails jobs, and software that needs another GPU."""

import pytest

from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.machines.gpu_models import model_class
from gpuq_sdk.v1.job_pb2 import OUTCOME_FAILED
from tests.unit.coordinator.rules.world import World, info


def sweep_with_a_bad_gpu(**ending):
    """Jobs fail on it after 11 s, and take two minutes elsewhere. Returns their states."""
    world = World()
    world.join("bad")
    world.join("good")
    world.submit(params={"n": "1..6"})
    while world.state.jobs.unfinished:
        world.pass_time(1)
        for job, worker in world.running().items():
            ran = world.now - world.job(job).attempts[-1].started_at.timestamp()
            if worker == "bad" and ran >= 11:
                world.end(job, OUTCOME_FAILED, **ending)
            elif ran >= 120:
                world.end(job)
    return [world.job(job).state for job in range(1, 7)]


def test_a_gpu_that_fails_jobs_slowly_costs_a_sweep_one_job():
    assert sweep_with_a_bad_gpu() == ["FAILED"] + ["COMPLETED"] * 5


def test_it_costs_none_if_their_logs_end_with_a_gpus_error():
    assert sweep_with_a_bad_gpu(has_gpu_error=True) == ["COMPLETED"] * 6


def test_a_failure_of_another_kind_on_the_good_gpu_does_not_clear_the_bad_one():
    world = World()
    world.join("good")
    world.submit(params={"n": "1..3"})
    world.end(1, OUTCOME_FAILED)
    world.join("bad")
    world.end(3, OUTCOME_FAILED, has_gpu_error=True)
    assert world.job(3).state == "QUEUED" and world.state.workers["bad"].quarantined_until


def test_a_program_that_fails_everywhere_runs_once_for_each_job():
    world = World()
    world.node("box", 2)
    world.submit(params={"n": "1..6"})
    while running := world.running():
        world.pass_time(11)
        for job in running:
            world.end(job, OUTCOME_FAILED)
    assert [len(world.job(job).attempts) for job in range(1, 7)] == [1] * 6


@pytest.mark.parametrize(
    ("options", "worker"),
    [
        ({}, "old"),
        ({"cuda": "12.4"}, "new"),
        ({"cuda": 12}, "old"),
        ({"image": "pytorch/pytorch:2.9.0-cuda13.0-cudnn9-runtime"}, "new"),
        ({"image": "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime"}, "old"),
        ({"image": "nvidia/cuda:13.0.1-base-ubuntu24.04", "cuda": "0"}, "old"),
    ],
)
def test_a_job_goes_to_a_driver_that_is_new_enough(options, worker):
    world = World()
    for name, version, vram in (("old", "12.2", 8), ("new", "13.0", 80)):
        world._infos[name] = info(name, vram=vram, container_runtime="podman")
        world._infos[name].gpu.cuda_version = version
        world.join(name)
    job = world.submit(**options)
    assert world.running()[job] == worker


@pytest.mark.parametrize(
    ("versions", "needed"),
    [
        ("numpy==2.1\nnvidia-cuda-runtime==13.0.96\ntorch==2.14.1", (13, 0)),
        ("nvidia-cuda-runtime-cu12==12.8.90", (12, 0)),
        ("torch==2.4.0+cu118", (11, 0)),
        ("conda cuda-version=12.6", (12, 0)),
        ("nvidia-cuda-runtime==13.0.96\nnvidia-cuda-runtime-cu12==12.8.90", (12, 0)),
        ("torch==2.4.0+cpu", ()),
    ],
)
def test_the_packages_tell_the_cuda_that_a_job_needs(versions, needed):
    assert cuda.needed_by_packages(versions) == needed


@pytest.mark.parametrize(
    ("of_vast", "of_nvml", "name"),
    [
        ("RTX 4080S", "NVIDIA GeForce RTX 4080 SUPER", "rtx4080super"),
        ("RTX 4070S Ti", "NVIDIA GeForce RTX 4070 Ti SUPER", "rtx4070tisuper"),
        ("GTX 1660 S", "NVIDIA GeForce GTX 1660 SUPER", "gtx1660super"),
        ("RTX 3060 laptop", "NVIDIA GeForce RTX 3060 Laptop GPU", "rtx3060laptop"),
        ("RTX 4090D", "NVIDIA GeForce RTX 4090 D", "rtx4090d"),
        ("RTX 6000Ada", "NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("Q RTX 8000", "Quadro RTX 8000", "rtx8000"),
        ("L40S", "NVIDIA L40S", "l40s"),
    ],
)
def test_a_provider_and_the_driver_put_a_card_in_the_same_class(of_vast, of_nvml, name):
    assert {model_class(each) for each in (of_vast, of_nvml, name)} == {name}
