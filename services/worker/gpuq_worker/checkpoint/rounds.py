"""What a member of an attempt and the coordinator tell each other about the attempt's other nodes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuq_sdk.v1.worker_service_pb2 import Group, MemberReport


class Rounds:
    """Both messages hold a whole state, as all on the stream do."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report
        self.group, self.said = Group(), MemberReport()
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

    async def wait_for_news(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), seconds)
