"""The one loop that runs rules, commits their changes, and only then replies and dispatches."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from gpuq_coordinator.etcd.client import EtcdError
from gpuq_coordinator.etcd.database import Database
from gpuq_coordinator.etcd.election import Deposed
from gpuq_coordinator.rules.model.changes import Changes, Measure
from gpuq_coordinator.rules.model.records import Key, NotInMemory
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler.assign import schedule
from gpuq_host import clock
from gpuq_sdk.errors import GpuqError, UnavailableError

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound=State, covariant=True)
Rule = Callable[Concatenate[S, float, P], T]

# Each event may add a request id, and those must all fit in the commit's last transaction.
MAX_BATCH = 100
MAX_WAITING = 20_000


@dataclass(slots=True)
class _Event:
    """A rule that waits for its turn, and then for the commit."""

    run: Callable[[Any, float], Any]
    reply: asyncio.Future[Any] | None
    is_view: bool = False
    result: Any = None
    error: Exception | None = None


class Engine(Generic[S]):
    """Runs the rules one at a time, so none sees another half done. No reply goes out before its commit."""

    def __init__(self, state: S, database: Database) -> None:
        self.state = state
        """The state may be ahead of etcd, so answers about jobs must come through ask()."""
        self.listeners: list[Callable[[Changes], None]] = []
        """The listeners are called after each commit, while the state is exactly what etcd holds."""
        self._database = database
        self._waiting: deque[_Event] = deque()
        self._batch: list[_Event] = []
        self._wakeup = asyncio.Event()
        self._stopped = False
        self._successor: Callable[[], Awaitable[None]] | None = None

    async def apply(self, rule: Rule[S, P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a rule, and returns its result once everything it saw or changed is in etcd."""
        return await self._reply_to(
            lambda state, now: rule(state, now, *args, **kwargs), is_view=False
        )

    async def ask(self, view: Rule[S, P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Like apply, for a rule that changes nothing. So a bug in it fails only this call."""
        return await self._reply_to(
            lambda state, now: view(state, now, *args, **kwargs), is_view=True
        )

    async def _reply_to(self, run: Callable[[S, float], T], *, is_view: bool) -> T:
        if self._stopped or len(self._waiting) >= MAX_WAITING:
            raise UnavailableError("the coordinator is overloaded or stepping down; try again")
        reply: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Event(run, reply, is_view))
        self._wakeup.set()
        return await reply

    def post(self, rule: Rule[S, P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Like apply, for a rule that cannot refuse and whose caller need not wait."""
        self._waiting.append(_Event(lambda state, now: rule(state, now, *args, **kwargs), None))
        self._wakeup.set()

    async def hand_over(
        self, check: Rule[S, [], None], work: Callable[[], Awaitable[None]]
    ) -> None:
        """If `check` passes, stops the rules and runs `work`. The term then ends, and the next one
        reloads.
        """

        def take_over(state: Any, now: float) -> None:
            check(state, now)
            self._successor = work
            self._stopped = True

        await self.apply(take_over)

    async def run(self) -> None:
        try:
            while True:
                if not self._waiting:
                    self._wakeup.clear()
                    await self._wakeup.wait()
                # One commit carries whatever queued while the last one was in flight.
                count = min(len(self._waiting), MAX_BATCH)
                self._batch = [self._waiting.popleft() for _ in range(count)]
                await self._decide(self._batch)
                await self._commit()
                if self._successor is not None:
                    await self._successor()
                    self._reply(self._batch)
                    raise Deposed("the state has been replaced")
                self._reply(self._batch)
                if self._waiting:
                    await asyncio.sleep(0)
        finally:
            self._stopped = True
            unanswered = [*self._batch, *self._waiting]
            for event in unanswered:
                if event.error is None or isinstance(event.error, GpuqError):
                    event.error = UnavailableError("the coordinator has stepped down; try again")
            self._reply(unanswered)

    async def _decide(self, events: list[_Event]) -> None:
        while events:
            missing: list[Key] = []
            deferred = []
            for event in events:
                if keys := self._run(event):
                    missing += keys
                    deferred.append(event)
            if not (events := deferred):
                return
            try:
                await self._database.recall(self.state, missing)
            except EtcdError as error:
                for event in events:
                    event.error = error
                return

    def _run(self, event: _Event) -> list[Key]:
        if event.reply is not None and event.reply.cancelled():
            return []
        if self._stopped:
            event.error = UnavailableError("the coordinator is loading its state; try again")
            return []
        now = clock.now()
        try:
            event.result = event.run(self.state, now)
        except NotInMemory as missing:
            return missing.keys
        except GpuqError as refusal:
            event.error = refusal
        except Exception as bug:
            event.error = bug
            if not event.is_view:
                raise  # The state may be half changed. Ending the term reloads it from etcd.
        if not event.is_view:
            schedule(self.state, now)
        return []

    async def _commit(self) -> None:
        changes = self.state.take_changes()
        if changes.records:
            began = clock.now()
            await self._database.commit(self.state, changes)
            changes.measured.append((Measure.COMMIT, clock.now() - began, ""))
        for listener in self.listeners:
            listener(changes)
        self._database.evict(self.state)

    @staticmethod
    def _reply(events: list[_Event]) -> None:
        for event in events:
            if event.reply is None or event.reply.done():
                continue
            if event.error is not None:
                event.reply.set_exception(event.error)
            else:
                event.reply.set_result(event.result)
