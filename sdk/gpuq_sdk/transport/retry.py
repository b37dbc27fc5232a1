"""The one table of which errors are retried, and the pace of the retries.

A worker waits out far more than a client does, because only a fence or a revoked token may end its job.

| Error | A client | A worker's transfer | A worker's stream |
|---|---|---|---|
| The coordinator or the store is away or full | Retries for its `patience` | Retries | Retries |
| The coordinator has failed on a request | Fails | Retries | Retries |
| A certificate is wrong or has expired | Fails | Retries | Retries, if it has ever joined |
| The protocols do not match | | | Retries, if it has ever joined |
| Another cluster does not know the token | Fails | Retries | Retries, if it has ever joined |
| The token has been revoked or has expired | Fails | Retries | The worker exits |
| The worker's name has been taken | | | The worker exits |
| The attempt has been fenced off | | The attempt is dropped | |
"""

import random
import threading
import time

from gpuq_sdk.errors import (
    AuthenticationError,
    CertificateError,
    GpuqError,
    StateError,
    UnavailableError,
)

MAX_PAUSE_SECONDS = 2


def in_client(error: GpuqError) -> bool:
    return isinstance(error, UnavailableError)


def in_transfer(error: GpuqError) -> bool:
    return _is_internal(error) or isinstance(error, UnavailableError | AuthenticationError)


def on_stream(error: GpuqError, has_joined: bool, by_another_cluster: bool) -> bool:
    """Whether a worker dials again after this error on its stream.

    A worker that has never joined exits instead of waiting out a refusal: it has no job, and its
    user is waiting to hear what is wrong. `by_another_cluster` says that the refusal came from a
    cluster other than the one that the worker joined.
    """
    if isinstance(error, CertificateError | StateError):
        return has_joined
    if isinstance(error, AuthenticationError):
        return has_joined and by_another_cluster
    return _is_internal(error) or isinstance(error, UnavailableError)


def _is_internal(error: GpuqError) -> bool:
    return type(error) is GpuqError


class Backoff:
    """Paces the retries of one call, with pauses that grow, until `seconds` are over or `stop` is set."""

    def __init__(self, seconds: float, stop: threading.Event | None = None) -> None:
        self._seconds, self._stop = seconds, stop or threading.Event()
        self._first_failure_at: float | None = None

    def wait(self, error: GpuqError) -> None:
        """Returns when it is time for the next try. If there is to be none, it raises the error."""
        now = time.monotonic()
        if self._first_failure_at is None:
            self._first_failure_at = now
        waited = now - self._first_failure_at
        if waited >= self._seconds:
            raise error from None
        pause = min(0.05 + waited / 20, MAX_PAUSE_SECONDS) * random.uniform(0.5, 1.5)
        if self._stop.wait(pause):
            raise error from None
