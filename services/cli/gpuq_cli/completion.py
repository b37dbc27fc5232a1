"""Completes job ids, workers, classes and tokens. Without a cluster, it offers nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import click
from click.shell_completion import CompletionItem

from gpuq_host.program import printable
from gpuq_sdk import Client
from gpuq_sdk.contract.selection import Jobs
from gpuq_sdk.errors import GpuqError, NotFoundError
from gpuq_sdk.models.jobs import Job, JobState

MAX_JOBS = 200
_UNFINISHED = [state for state in JobState if not state.final]
_STATES_FOR = {
    "cancel": _UNFINISHED,
    "update": _UNFINISHED,
    "retry": [JobState.FAILED, JobState.CANCELLED],
    "rm": [state for state in JobState if state.final],
}

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def _completer(find: Callable[[Client, str, str], Iterable[tuple[str, str]]]) -> Completer:
    """Makes a click completer from `find`, which yields each word with its help text."""

    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
        try:
            with Client(patience=0.3) as client:
                found = dict(find(client, ctx.command.name or "", typed))
        except GpuqError:
            return []
        return [CompletionItem(w, help=printable(found[w])) for w in found if w.startswith(typed)]

    return complete


@_completer
def job_ids(client: Client, command: str, typed: str) -> Iterable[tuple[str, str]]:
    states = _STATES_FOR.get(command, ())
    if command in ("approve", "reject"):
        jobs = client.reviews()
    elif typed:
        jobs = _starting_with(client, typed, states)
    else:
        running = client.jobs(Jobs(states=["RUNNING", "PENDING_REVIEW"]), limit=MAX_JOBS)
        queued = client.jobs(Jobs(states=["QUEUED"]), limit=MAX_JOBS)
        jobs = [*running, *queued, *client.recently_finished()]
    return ((str(j.id), f"{j.state} {j.name}") for j in jobs if j.state in states or not states)


def _starting_with(client: Client, digits: str, states: Sequence[str]) -> list[Job]:
    """Returns the jobs whose ids start with `digits`: for 12, those are 12, 120-129 and so on."""
    if not digits.isdecimal():
        return []
    jobs: list[Job] = []
    for zeros in range(12 - len(digits)):
        first = int(digits) * 10**zeros
        with suppress(NotFoundError):
            ids = f"{first}-{first + 10**zeros - 1}"
            jobs += client.jobs(Jobs(ids, states=states), limit=MAX_JOBS)
        if len(jobs) >= MAX_JOBS:
            break
    return jobs


@_completer
def targets(client: Client, command: str, typed: str) -> Iterable[tuple[str, str]]:
    for worker in client.workers():
        yield from ((worker.node, "node"), (worker.name, worker.state))


@_completer
def classes(client: Client, command: str, typed: str) -> Iterable[tuple[str, str]]:
    return sorted((name, "class") for worker in client.workers() for name in worker.classes)


@_completer
def tokens(client: Client, command: str, typed: str) -> Iterable[tuple[str, str]]:
    return ((token.name, token.role) for token in client.tokens())


@_completer
def pools(client: Client, command: str, typed: str) -> Iterable[tuple[str, str]]:
    return ((pool.name, pool.provider) for pool in client.pools())


def states(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return [state for state in JobState if state.startswith(typed.upper())]
