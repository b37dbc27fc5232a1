"""Asks for a node's removal or its workers' upgrade, and waits for the outcome."""

import time

from gpuq_cli.views import pools as pool_views
from gpuq_cli.views.output import note
from gpuq_sdk import Client, Jobs, WorkerState
from gpuq_sdk.contract.units import format_ids
from gpuq_sdk.errors import NotFoundError

POLL_SECONDS = 0.25


def remove(client: Client, name: str, now: bool) -> None:
    if pinned := [job.id for job in client.jobs(Jobs(on=name, states=["QUEUED"]))]:
        note(
            f"{format_ids(pinned)} will wait for {name}; `gpuqctl update --worker` frees pinned jobs"
        )
    if any(w.state is WorkerState.LOST and not w.has_left for w in client.workers(name)):
        note(f"{name} does not answer; if gpuq-worker still runs there, stop it by hand")
    left = client.remove_node(name, now=now)
    if any(worker.job for worker in left) and not now:
        note(f"waiting for the jobs on {name} to finish; --now would move them")
    while left:
        time.sleep(POLL_SECONDS)
        try:
            left = client.remove_node(name, now=now)
        except NotFoundError:
            return


def upgrade(client: Client, target: str, names: set[str], version: str) -> dict[str, str]:
    """Returns why each of these workers that has kept its version did."""
    client.upgrade(target)
    waiting = set(names)
    told: set[str] = set()
    failures = {}
    while waiting:
        found = {worker.name: worker for worker in client.workers(target)}
        for name in sorted(waiting):
            worker = found.get(name)
            if worker is None or worker.state is WorkerState.LOST:
                failures[name] = "it has been lost"
            elif worker.version == version:
                waiting.remove(name)
            elif worker.upgrade_failed:
                failures[name] = worker.upgrade or ""
            elif not worker.upgrade:
                client.upgrade(name)  # A new leader does not know of the request.
            elif worker.upgrade not in told:
                told.add(worker.upgrade)
                note(f"{name} is {worker.upgrade}")
        waiting -= failures.keys()
        time.sleep(POLL_SECONDS if waiting else 0)
    return failures


def remove_pool(client: Client, name: str) -> None:
    """Waits for a pool that is being removed, until its provider lists none of its machines."""
    told = ""
    while left := [each for each in client.pools() if each.name == name]:
        if told != (told := pool_views.awaited(left)) and told:
            note(told)
        time.sleep(POLL_SECONDS)
