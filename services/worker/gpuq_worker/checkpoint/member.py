"""Takes one node's part of the checkpoints of a job on several nodes.

The coordinator's rules/lifecycle/rounds.py describes a round. A member asks for one when it has a new
save, stages its files when one is open, and uploads them only if every member has confirmed its own.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuq_sdk.errors import GpuqError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.tree import Tree
from gpuq_sdk.v1.manifest_pb2 import Manifest
from gpuq_worker.checkpoint.capture.staging import Staged
from gpuq_worker.checkpoint.capture.watch import MIN_POLL_SECONDS, differences, quiet_period
from gpuq_worker.checkpoint.checkpointer import NOT_DUE, Blocked, Checkpointer, NothingNew, Taken
from gpuq_worker.checkpoint.rounds import Rounds
from gpuq_worker.keeper.clock import now
from gpuq_worker.threads import blocking

_OTHERS = Blocked("the job's other nodes have not finished a save at the same time")


class MemberCheckpointer(Checkpointer):
    """A Checkpointer that takes a checkpoint only together with the other members."""

    def __init__(self, rounds: Rounds, rank: int, own: set[bytes], *arguments: Any) -> None:
        """`own` are the restored paths at which this rank has another version than the others."""
        super().__init__(*arguments)
        self._rounds, self._rank, self.own = rounds, rank, own
        self._held: Staged | None = None
        """What it has staged for a round that has not been decided."""
        self._is_asking = False
        self._seen = rounds.group
        self._taken_count = 0
        self._uploader.describe_part = self.describe_part

    def describe_part(self, tree: Tree) -> Manifest:
        """Tells the merge which of these files this node has not written, and which it has deleted."""
        changed, start = set(differences(self.start, tree)), self.start.nodes
        untouched = (path for path in start if path not in changed and path not in self.own)
        return Manifest(is_part=True, untouched=untouched, removed=start.keys() - tree.nodes.keys())

    async def settle(self, grace: float, may_wait: Callable[[float], bool]) -> None:
        """Waits for one more round. That also has all nodes send their stop signals together."""
        began, count = now(), self._taken_count
        self._parts()[1].is_urgent = True
        while self._every and now() - began < grace and not self._rounds.group.is_ending:
            if not may_wait((now() - began) / quiet_period(self._every)):
                return
            self._ask()
            await self._look(capture=True)
            if self._taken_count > count:
                return
            await self._rest(MIN_POLL_SECONDS)

    def outdates_last_capture(self, tree: Tree) -> bool:
        """The other nodes need this one's part, whatever it has saved since."""
        return False

    async def _rest(self, seconds: float) -> None:
        if self._rounds.group == self._seen:
            await self._rounds.wait_for_news(seconds)

    async def _look(self, capture: bool) -> Taken | NothingNew | Blocked:
        async with self._turn:
            group = self._seen = self._rounds.group
            self._is_asking &= not group.round
            if (held := self._held) is not None and held.round != group.round:
                self._held = None
                if held.round == group.confirmed_round:
                    self._taken_count += 1
                    return self._accept(held)
                await blocking(remove_tree, held.folder)
            if self._held is not None:
                if group.is_confirming and self._rounds.said.confirmed != group.round:
                    await self._answer(self._held)
                    return _OTHERS
            elif group.round > self._rounds.said.staged and not self._backlog:
                return await self._stage_for(group.round)
            found = await self._stage(capture=False)
            assert not isinstance(found, Staged)
            if found != Blocked(NOT_DUE):
                return found
            if capture:
                self._ask()
            return _OTHERS

    def _ask(self) -> None:
        if not (self._is_asking or self._rounds.group.round):
            self._is_asking = True
            self._rounds.say(requests=self._rounds.said.requests + 1)

    async def _stage_for(self, number: int) -> NothingNew | Blocked:
        found = await self._stage(capture=True, even_if_same=True)
        if not isinstance(found, Staged):
            return found
        self._held, found.round = found, number
        self._rounds.say(staged=number)
        return _OTHERS

    async def _answer(self, held: Staged) -> None:
        is_same = False
        with suppress(OSError, GpuqError):
            is_same = await blocking(self._is_unchanged, held) and await self._is_intact()
        if is_same:
            self._rounds.say(confirmed=held.round)
        else:
            self._held = None
            self._rounds.say(refused=held.round)
            await blocking(remove_tree, held.folder)

    def _is_unchanged(self, held: Staged) -> bool:
        watch, stager = self._parts()
        self.written.sweep()
        return not (watch.has_saved_since(held.tree) or stager.is_locked())
