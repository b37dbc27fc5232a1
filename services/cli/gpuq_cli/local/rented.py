"""What `down` does about rented machines, which would go on costing money with no coordinator."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

from gpuq_cli.local import parts
from gpuq_cli.local.cluster import Cluster, Config
from gpuq_cli.views import pools as pool_views
from gpuq_sdk import Client
from gpuq_sdk import join as joins
from gpuq_sdk.contract.units import format_dollars, plural
from gpuq_sdk.errors import GpuqError, StateError, UnavailableError

POLL_SECONDS = 0.25
PATIENCE = 10
FAILING_SECONDS = 45
HOLD_SECONDS = 5
_UNANSWERED = (
    "machines are rented, and the coordinator does not answer to release them; run `gpuqctl up` and "
    "then this again, or leave them with --keep-rented"
)


@contextmanager
def released(
    cluster: Cluster, config: Config, keep: bool, note: Callable[[str], None]
) -> Iterator[None]:
    """Releases the pools' machines, and keeps the pools from renting while this context lasts."""
    join = joins.encode(parts.local_join(cluster, config, "admin"))
    with Client(join, patience=PATIENCE if cluster.rented.exists() else 1) as client:
        try:
            pools = client.pools()
        except GpuqError:
            if cluster.rented.exists() and not keep:
                raise StateError(_UNANSWERED) from None
            pools = []
    if count := sum(len(pool.machines) for pool in pools):
        rate = format_dollars(sum(pool.rate for pool in pools))
        what = f"{plural(count, 'rented machine')}, at {rate}/h"
        note(f"leaving {what}" if keep else f"releasing {what}")
    if keep or not pools:
        yield
        return
    with Client(join, patience=PATIENCE) as client, ThreadPoolExecutor(1) as thread:
        try:
            _release(client, note)
        except UnavailableError:
            raise StateError(_UNANSWERED) from None
        cluster.rented.unlink(missing_ok=True)
        thread.submit(_hold, client, ended := Event())
        try:
            yield
        finally:
            ended.set()


def _release(client: Client, note: Callable[[str], None]) -> None:
    told = ""
    worked_at = time.monotonic()
    while left := [pool for pool in client.release_machines() if pool.machines]:
        if told != (told := pool_views.awaited(left)):
            note(told)
        if not any(m.state == "RELEASING" for pool in left if pool.error for m in pool.machines):
            worked_at = time.monotonic()
        elif time.monotonic() - worked_at > FAILING_SECONDS:
            raise StateError(
                "the cluster stays up, and goes on trying to destroy those machines, but will rent "
                "others for waiting jobs; to prevent that, run `gpuqctl pool rm NAME`, or stop it all "
                "the same with `gpuqctl down --keep-rented`"
            )
        time.sleep(POLL_SECONDS)


def _hold(client: Client, ended: Event) -> None:
    while not ended.wait(HOLD_SECONDS):
        with suppress(GpuqError):
            client.release_machines()
