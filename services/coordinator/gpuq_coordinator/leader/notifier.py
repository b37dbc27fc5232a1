"""Delivers the outbox's messages at least once. Each receiver has a task, so none waits for another."""

import asyncio
import logging
from collections import Counter, defaultdict
from contextlib import suppress

from gpuq_coordinator.etcd.database import Database
from gpuq_coordinator.leader import courier
from gpuq_coordinator.leader.courier import Message
from gpuq_coordinator.leader.engine import Engine
from gpuq_coordinator.rules.events import receivers
from gpuq_coordinator.rules.events.receivers import Mailbox
from gpuq_coordinator.rules.model.changes import Changes
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.views import summaries
from gpuq_coordinator.store.logs import LogId, Logs
from gpuq_sdk.contract import events
from gpuq_sdk.errors import UnavailableError
from gpuq_sdk.v1.job_pb2 import JOB_STATE_COMPLETED, JOB_STATE_FAILED
from gpuq_sdk.v1.records_pb2 import JobRecord, NoticeRecord

log = logging.getLogger(__name__)
FIRST_PAUSE, MAX_PAUSE = 2, 300
AT_ONCE = 20
LAST_LINES = 8
LOG_SECONDS = 3
LONGEST_LINE, LONGEST_LOG_LINE = 400, 160


class Notifier:
    """A message leaves the outbox only once its receiver has taken it."""

    def __init__(self, engine: Engine[State], database: Database, logs: Logs) -> None:
        self._engine = engine
        self._database = database
        self._logs = logs
        self._due = {key.rpartition("/")[0] for key in engine.state.outbox}
        self._busy: set[str] = set()
        self._wakeup = asyncio.Event()
        self.troubles: dict[str, str] = {}
        """Why the last try failed, by the receiver's key."""
        self.turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """Each check of a receiver takes a process, so a user's checks take turns."""
        engine.listeners.append(self._note)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                self._wakeup.clear()
                for key in sorted(self._due - self._busy):
                    self._busy.add(key)
                    group.create_task(self._serve(key))
                await self._wakeup.wait()

    def _note(self, changes: Changes) -> None:
        for table, name in changes.records:
            if table is Table.OUTBOX and name in self._engine.state.outbox:
                self._due.add(str(name).rpartition("/")[0])
                self._wakeup.set()
            elif table is Table.RECEIVERS and name not in self._engine.state.receivers:
                self.troubles.pop(str(name), None)

    async def _serve(self, key: str) -> None:
        failures: Counter[str] = Counter()
        pause = FIRST_PAUSE
        while key in self._due:
            self._due.remove(key)
            try:
                has_failed = await self._deliver(key, failures)
            except UnavailableError as error:
                log.debug("notifications have to wait: %s", error)
                has_failed = True
            if has_failed:
                self._due.add(key)
                await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE) if has_failed else FIRST_PAUSE
        self._busy.remove(key)

    async def _deliver(self, key: str, failures: Counter[str]) -> bool:
        """Returns whether none got through. One that keeps being refused lets the others go first."""
        mailbox = await self._engine.ask(receivers.mailbox, key)
        if mailbox is None or not mailbox.waiting:
            return False
        chosen = sorted(mailbox.waiting, key=lambda each: (failures[each] // 3, each))[:AT_ONCE]
        messages = [await self._compose(mailbox, mailbox.waiting[each]) for each in chosen]
        outcome = await courier.send(mailbox.url, mailbox.reach, messages)
        if outcome.trouble and outcome.trouble != self.troubles.get(key):
            log.warning("%s cannot be notified: %s", key, outcome.trouble)
        self.troubles[key] = outcome.trouble
        failures.update(chosen[outcome.sent :][:1])
        await self._engine.apply(receivers.on_delivered, chosen[: outcome.sent])
        if len(mailbox.waiting) > outcome.sent:
            self._due.add(key)
        return bool(outcome.trouble) and not outcome.sent

    async def _compose(self, mailbox: Mailbox, notice: NoticeRecord) -> Message:
        stop_worst, hidden = await self._engine.ask(
            summaries.context_of, mailbox.user, notice.job_id
        )
        lines = [notice.body]
        failed = None
        if notice.event in (events.ENDED, events.FAILED):
            sweep = summaries.Sweep(stop_worst)
            span = range(notice.job_id, notice.job_id + max(notice.count, 1))
            async for job in self._database.finished_jobs(span):
                sweep.add(job)
                if not notice.count and job.state in (JOB_STATE_COMPLETED, JOB_STATE_FAILED):
                    lines.append(summaries.last_values(job))
            lines += sweep.lines() if notice.count else []
            failed = sweep.first_failure
        lines = summaries.cleaned(lines, hidden, LONGEST_LINE)
        if printed := summaries.cleaned(await self._last_lines(failed), hidden, LONGEST_LOG_LINE):
            lines += ["Its last lines:", *printed]
        (title,) = summaries.cleaned([notice.title], hidden, LONGEST_LINE)
        body = "\n".join([*lines, f"gpuq event {notice.id}"])
        return Message(title, body, is_good=notice.event == events.ENDED)

    async def _last_lines(self, job: JobRecord | None) -> list[str]:
        """A store that is away does not hold the message back."""
        if job is not None and job.attempts:
            log_id = LogId.of(job, len(job.attempts), job.attempts[-1].first_rank)
            with suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(LOG_SECONDS):
                    tail = await self._logs.tail(log_id, await self._logs.size(log_id), LAST_LINES)
                return [line.decode(errors="replace") for line in tail.lines]
        return []
