"""The Python client of gpuq. Only the names in __all__ and the modules errors, join and v1 are public.

from gpuq_sdk import Client

with Client() as client:
    job = client.submit(["python", "train.py"], workdir=".", gpus=1)
    job = client.wait(job.id)
    client.fetch(job.id, "results/")
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuq_sdk.client.jobs import Client
    from gpuq_sdk.contract.selection import Jobs
    from gpuq_sdk.errors import GpuqError
    from gpuq_sdk.models.jobs import Attempt, Job, JobState, LogPart, Outcome, Worker, WorkerState

__all__ = [
    "Attempt",
    "Client",
    "GpuqError",
    "Job",
    "JobState",
    "Jobs",
    "LogPart",
    "Outcome",
    "Worker",
    "WorkerState",
]


def __getattr__(name: str) -> object:
    # Import on first use, so that importing one small module of this package does not load gRPC.
    if name not in __all__:
        raise AttributeError(f"module 'gpuq_sdk' has no attribute {name!r}")
    modules = {"Client": "client.jobs", "GpuqError": "errors", "Jobs": "contract.selection"}
    module = modules.get(name, "models.jobs")
    return getattr(import_module(f"gpuq_sdk.{module}"), name)
