"""Sends an attempt's spooled log to the coordinator: every few seconds, or live while followed."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from gpuq_sdk.contract.limits import LOG_BLOCK
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_sdk.v1.worker_service_pb2 import AppendLogRequest, Assignment, AttemptReport, Fence
from gpuq_worker.attempt import chores, endings
from gpuq_worker.attempt.hooks.base import Context, Hook
from gpuq_worker.attempt.runner import Task
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Exit

FIRST_STORE_SECONDS = 0.5
SEND_SECONDS = 5.0
# The coordinator stores logs at its own pace. This is how often a worker insists that it does.
STORE_SECONDS = 60.0
LIVE_SECONDS = 0.05


class LogHook(Hook):
    """Starts the sender only when there may be something to send, since most short jobs print nothing."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._trouble = context.transfers.trouble("its log is not being stored")
        remote = context.transfers.open(self._trouble.note)
        self._sender = LogSender(context.workspace.log.path, context.workspace.fence, remote)
        self._sending: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        if self._context.is_slow:
            self._send()

    def beside(self) -> list[Task]:
        self._send()
        return []

    def checkpoint_taken(self) -> None:
        self._sender.store_soon()

    def exited(self, exit: Exit) -> bool:
        return not self._sender.is_empty

    async def store(self) -> None:
        self._sender.end()
        if not self._sender.is_empty:
            self._send()

    async def flush(self) -> None:
        context = self._context
        await chores.wait_for(
            self._sending,
            lambda: context.is_hurried or bool(context.unstored and self._trouble.text),
        )

    def update(self, assignment: Assignment) -> None:
        self._sender.set_followed(assignment.followed)

    def describe(self, report: AttemptReport) -> None:
        report.trouble = endings.text(self._trouble.text) or report.trouble
        if (silent_seconds := self._sender.silent_seconds()) is not None:
            report.silent_seconds = silent_seconds

    async def activity(self) -> object:
        return self._sender.state()

    def take_over(self, state: RunningAttempt) -> None:
        self._sender.take_over()

    def _send(self) -> None:
        if self._sending is None:
            self._sending = self._context.chores.start("its log cannot be sent", self._sender.run)


class LogSender:
    """Sends from the offset that the coordinator last confirmed, so no byte is lost or sent twice."""

    def __init__(self, spool: Path, fence: Fence, remote: Remote) -> None:
        self._spool = spool
        self._fence = fence
        self._remote = remote
        self._sent = self._stored = 0
        self._pause = 0.0
        self._followed = self._ended = False
        self._send_at = self._store_at = now() + FIRST_STORE_SECONDS
        self._wakeup = asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._size()

    def state(self) -> tuple[int, int]:
        """Returns a value that changes whenever the job prints, even past the log's size limit."""
        try:
            found = self._spool.stat()
        except FileNotFoundError:
            return 0, 0
        return found.st_size, found.st_mtime_ns

    def silent_seconds(self) -> float | None:
        """How long ago the job last printed, or None if it has not."""
        size, changed_ns = self.state()
        return max(time.time() - changed_ns / 1e9, 0) if size else None

    def set_followed(self, followed: bool) -> None:
        if followed != self._followed:
            self._followed = followed
            self._wakeup.set()

    def take_over(self) -> None:
        """Asks how much the coordinator has, rather than send the log from its start."""
        self._sent = self._size()

    def store_soon(self) -> None:
        """Stores the log now, so that the stored log reaches as far as the new checkpoint does."""
        self._store_at = now()
        self._wakeup.set()

    def end(self) -> None:
        self._ended = True
        self._wakeup.set()

    async def run(self) -> None:
        """Returns once end() has been called and the whole log is in the store."""
        while True:
            self._wakeup.clear()
            size = self._size()
            ended = self._ended
            store = size > self._stored and (ended or now() >= self._store_at)
            # A call with no new bytes still finds out whether a new coordinator lacks earlier ones.
            due = size > self._stored and now() >= self._send_at
            if store or due or (self._followed and size != self._sent):
                if store:
                    self._store_at = now() + STORE_SECONDS
                await asyncio.to_thread(self._send, size, store)
                self._send_at = now() + max(SEND_SECONDS, self._pause)
            if ended and self._stored >= size:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(LIVE_SECONDS if self._followed else FIRST_STORE_SECONDS):
                    await self._wakeup.wait()

    def _size(self) -> int:
        return self.state()[0]

    def _send(self, size: int, store: bool) -> None:
        with self._spool.open("rb") as file:
            while True:
                offset = min(self._sent, size)
                data = os.pread(file.fileno(), min(LOG_BLOCK, size - offset), offset)
                last = offset + len(data) >= size
                request = AppendLogRequest(
                    fence=self._fence,
                    offset=offset,
                    data=data,
                    store=store and last,
                    silent_seconds=self.silent_seconds() or 0,
                )
                answer = self._remote.call(lambda to: to.workers.AppendLog, request)
                self._sent = answer.next_offset
                self._pause = answer.pause_seconds
                if last and self._sent >= size:
                    self._stored = size if store else self._stored
                    return
