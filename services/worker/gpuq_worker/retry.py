"""Which of gpuq's own errors a worker waits out. Only a fence or a revoked token may end its job.

| Error | In a transfer | On the stream |
|---|---|---|
| The coordinator or the store is away, failing or full | Retried | Retried |
| A certificate is wrong or has expired | Retried | Retried, once the worker has joined |
| The protocols do not match | | The same |
| The token is unknown to another cluster, such as one that awaits its restore | Retried | The same |
| The token has been revoked or has expired | Retried, until the stream learns of it | The worker exits |
| The worker's name has been taken | | The worker exits |
| The attempt is fenced off | The attempt is dropped | |
"""

from gpuq_sdk import errors
from gpuq_sdk.errors import GpuqError


def in_transfer(error: GpuqError) -> bool:
    coordinator_failed = type(error) is GpuqError
    return coordinator_failed or isinstance(
        error, errors.UnavailableError | errors.AuthenticationError
    )


def on_stream(error: GpuqError, has_joined: bool, by_another_cluster: bool) -> bool:
    """A worker that has never joined has no job, and its user is waiting to hear what is wrong."""
    if isinstance(error, errors.CertificateError | errors.StateError):
        return has_joined
    if isinstance(error, errors.AuthenticationError):
        return has_joined and by_another_cluster
    return type(error) is GpuqError or isinstance(error, errors.UnavailableError)
