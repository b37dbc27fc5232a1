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
    from gpuq_sdk.client.client import Client
    from gpuq_sdk.contract.selection import Jobs
    from gpuq_sdk.errors import GpuqError
    from gpuq_sdk.models.fleet import Worker, WorkerState
    from gpuq_sdk.models.jobs import Attempt, Job, JobState, Outcome
    from gpuq_sdk.models.logs import LogPart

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
_MODULES = {
    "Client": "client.client",
    "GpuqError": "errors",
    "Jobs": "contract.selection",
    "LogPart": "models.logs",
    "Worker": "models.fleet",
    "WorkerState": "models.fleet",
}


def __getattr__(name: str) -> object:
    # Import on first use, so that importing one small module of this package does not load gRPC.
    if name not in __all__:
        raise AttributeError(f"module 'gpuq_sdk' has no attribute {name!r}")
    return getattr(import_module(f"gpuq_sdk.{_MODULES.get(name, 'models.jobs')}"), name)
