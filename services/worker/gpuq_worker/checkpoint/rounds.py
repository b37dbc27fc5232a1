"""What a member of an attempt and the coordinator tell each other about the attempt's nodes.

The coordinator's rules/lifecycle/rounds.py describes a round. A member asks for one when it has a new
save, stages its files when one is open, and uploads them only if every member has confirmed its own.
A member that is alone has nobody to wait for, so it opens and confirms a round at once.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuq_sdk.v1.job_pb2 import Reason
from gpuq_sdk.v1.worker_service_pb2 import Group, MemberReport


class Rounds:
    """Both messages hold a whole state, as all on the stream do."""

    def __init__(self, rank: int, nodes: int, report: Callable[[], None]) -> None:
        self.rank = rank
        self.has_peers = nodes > 1
        self.group = Group()
        self.said = MemberReport()
        self._report = report
        self._seen = self.group
        self._is_asking = False
        self._news = asyncio.Event()

    def hear(self, group: Group) -> None:
        """Also call it when the attempt is stopped, to end the waits."""
        if not group.ports:  # A new leader does not know the ports of members that have ended.
            group.ports.extend(self.group.ports)
        self.group = group
        self._news.set()
        self._news = asyncio.Event()

    def say(self, **fields: Any) -> None:
        self.said.MergeFrom(MemberReport(**fields))
        self._report()

    def agree(self, limit: Reason.ValueType, *, is_passed: bool) -> bool:
        """Tells the other nodes whether this one has passed a limit, and returns whether all have."""
        if self.has_peers and is_passed != (limit in self.said.passed_limits):
            self.said.passed_limits[:] = sorted({*self.said.passed_limits} ^ {limit})
            self._report()
        return is_passed and (not self.has_peers or limit in self.group.passed_limits)

    async def wait_for_news(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()

    async def rest(self, seconds: float) -> None:
        """Sleeps between two looks at the folder, unless the other nodes have news."""
        if not self.has_peers:
            await asyncio.sleep(seconds)
        elif self.group == self._seen:
            await self.wait_for_news(seconds)

    def begin_look(self) -> None:
        self._seen = self.group
        self._is_asking &= not self.group.round

    def ask(self) -> None:
        if self.has_peers and not (self._is_asking or self.group.round):
            self._is_asking = True
            self.say(requests=self.said.requests + 1)

    def is_open(self, *, is_due: bool, is_uploading: bool) -> bool:
        """Whether this member should stage its files now, for the round `group.round`."""
        if not self.has_peers:
            return is_due
        return self.group.round > self.said.staged and not is_uploading

    def note_staged(self, number: int) -> None:
        if self.has_peers:
            self.say(staged=number)

    def is_confirmed(self, number: int) -> bool:
        return not self.has_peers or number == self.group.confirmed_round
