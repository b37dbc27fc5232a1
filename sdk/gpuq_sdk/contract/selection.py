"""Ways to name jobs: an id, ids and ranges, or filters."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from gpuq_sdk.errors import InvalidArgumentError, LimitError
from gpuq_sdk.v1.job_pb2 import JobState as WireState
from gpuq_sdk.v1.job_service_pb2 import IdRange, Selector


@runtime_checkable
class Job(Protocol):
    """Whatever has a job's id, such as the jobs that the client returns."""

    @property
    def id(self) -> int: ...


Ids = int | str | Job | Iterable[int | str | Job]
"""7, "12-19", "7 12-19", a job, or a list of those."""
MAX_LISTED = 100_000
_STATES = [name.removeprefix("JOB_STATE_") for name in WireState.keys()[1:]]
_RANGE = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12}))?")


@dataclass(frozen=True)
class Jobs:
    """The jobs that match every field that is set."""

    ids: Ids = ()
    name: str = ""
    """A shell-style pattern."""
    states: Sequence[str] = ()
    user: str = ""
    on: str = ""
    """A worker or node that they are pinned to, run on, or ended on."""
    all_users: bool = False
    """Lets filters match other users' jobs in a call that changes jobs."""


def id_ranges(ids: Ids) -> list[tuple[int, int]]:
    given = [ids] if isinstance(ids, int | str | Job) else ids
    words = (getattr(each, "id", each) for each in given)
    found = []
    for word in (part for each in words for part in str(each).replace(",", " ").split()):
        match = _RANGE.fullmatch(word)
        if match is None:
            raise InvalidArgumentError(f"{word[:40]!r} is not a job id; write ids like 7 or 12-19")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise InvalidArgumentError(f"the range {word} is empty; write {last}-{first}")
        found.append((first, last))
    return found


def one_id(job: int | str | Job) -> int:
    if len(ids := id_list(job)) != 1:
        raise InvalidArgumentError(f"{job!r} is not one job's id")
    return ids[0]


def id_list(ids: Ids) -> list[int]:
    ranges = id_ranges(ids)
    if sum(last - first + 1 for first, last in ranges) > MAX_LISTED:
        raise LimitError(f"name at most {MAX_LISTED:,} jobs")
    return list(dict.fromkeys(i for first, last in ranges for i in range(first, last + 1)))


def selector(jobs: Jobs | Ids) -> Selector:
    jobs = jobs if isinstance(jobs, Jobs) else Jobs(ids=jobs)
    states = [jobs.states] if isinstance(jobs.states, str) else jobs.states
    return Selector(
        ids=[IdRange(first=first, last=last) for first, last in id_ranges(jobs.ids)],
        name=utf8(jobs.name),
        states=[_state(each) for state in states for each in state.split(",")],
        user=utf8(jobs.user),
        target=utf8(jobs.on),
        all_users=jobs.all_users,
    )


def utf8(text: str) -> str:
    """Refuses an argument that the shell passed in another encoding."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(
            f"{text[:200]!r} is not valid UTF-8; rename or re-encode it"
        ) from None
    return text


def _state(name: str) -> WireState.ValueType:
    name = name.strip().upper().replace("-", "_")
    if name == "STOPPED":
        raise InvalidArgumentError("a run that was stopped early has the state CANCELLED; use that")
    if name not in _STATES:
        raise InvalidArgumentError(f"{name!r} is not a state; use one of {', '.join(_STATES)}")
    return WireState.Value(f"JOB_STATE_{name}")
