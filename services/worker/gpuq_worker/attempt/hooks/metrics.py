"""Reads an attempt's metrics every few seconds, in a thread of low priority, and sends what is new."""

import asyncio
import time
from contextlib import suppress

from gpuq_sdk.contract.patterns import compile_pattern
from gpuq_sdk.contract.series import MAX_SERIES
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.transport import retry
from gpuq_sdk.v1.worker_service_pb2 import PHASE_DONE, AttemptReport, PutMetricsRequest
from gpuq_worker.attempt import chores
from gpuq_worker.attempt.hooks.base import Context, Hook
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Exit
from gpuq_worker.metrics.curves import MAX_IN_SECTION, Curves
from gpuq_worker.metrics.event_files import EventFiles
from gpuq_worker.metrics.event_reader import EventReader
from gpuq_worker.metrics.log_reader import LogReader
from gpuq_worker.threads import blocking, yielding

READ_SECONDS = 4.0
# With --stop-worst, each second that a value is late is a second that a hopeless run goes on.
RACE_READ_SECONDS = 1.0
# The readings alone are sent after a tenth of the run so far, and at least this often.
READINGS_SECONDS = 60
# One reading of the log may take this much processor time, and so may one of the event files.
WORK_SECONDS = 2.0
# After a reading, the next waits for at least this many times as long as it took.
REST = 10
# The same holds for a search for event files.
SEARCH_REST = 600
RESEND_SECONDS = 61
RETRY_SECONDS = 1.0
BYTES_A_SECOND = 50_000
# The last values cost the coordinator less than the points, so they go this many times as often.
VALUES_PER_PUT = 5


class MetricsHook(Hook):
    """Sends the last values whenever they change, and all points as often as the coordinator allows."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._workspace = context.workspace
        self._sending: asyncio.Task[None] | None = None
        self._event_files: EventFiles | None = None
        self._search_at = 0.0
        self._curves = Curves()
        self._logs: dict[str, LogReader] = {}
        self._events: dict[bytes, EventReader] = {}
        self._has_news = self._has_unsent_points = self._has_ended = self._wants_points = False
        self._stored = 0
        self._sent_readings_at = 0.0
        self._read_seconds = RACE_READ_SECONDS if self._workspace.spec.stop_worst else READ_SECONDS
        self._send_at = self._points_at = 0.0
        self._resend_at: float | None = None
        self._wakeup = asyncio.Event()
        self._turn = asyncio.Lock()
        """Held while a thread uses the curves."""

    def started(self) -> None:
        if not self._workspace.fence.rank:
            self._sending = self._context.chores.start("its metrics cannot be sent", self._run)

    def checkpoint_taken(self) -> None:
        """Sends the points now, so that the stored series reach as far as the new checkpoint does."""
        self._wants_points = True
        self._wakeup.set()

    def exited(self, exit: Exit) -> bool:
        has_series = self._workspace.spec.metrics or self._context.readings.latest()
        return self._sending is not None and bool(has_series)

    async def store(self) -> None:
        if self._sending is not None:
            await self._context.chores.run("its metrics cannot be read", self._read_the_rest)

    async def flush(self) -> None:
        context = self._context
        await chores.wait_for(self._sending, lambda: context.is_hurried or bool(context.unstored))

    def describe(self, report: AttemptReport) -> None:
        is_done = report.phase == PHASE_DONE
        (report.attempt_notes if is_done else report.warnings).extend(self._notes(is_done=is_done))

    def _notes(self, *, is_done: bool) -> list[str]:
        """What the job's user should know about metrics that are missing."""
        found = []
        latest = self._curves.latest()
        for name, reader in list(self._logs.items()):
            if name in latest:
                continue
            if reader.unreadable:
                text = reader.unreadable[:80].decode(errors="replace")
                found.append(
                    f"--metric {name} matched {text!r}, but its group holds no number there"
                )
            elif is_done:
                found.append(f"--metric {name} matched nothing in the log")
        if name := self._curves.turned_away:
            found.append(
                f"there is no room for the metric {name} and later ones; gpuq keeps {MAX_SERIES}, and "
                f"{MAX_IN_SECTION} whose names are alike up to the first /"
            )
        for name in self._curves.rewound()[:1]:
            found.append(
                f"the step of {name} went back, which replaced its points from that step on"
            )
        return found

    async def _read_the_rest(self) -> None:
        try:
            await self._read_on(is_last=True)
        finally:
            self._has_ended = True
            self._wakeup.set()

    async def _run(self) -> None:
        """Returns once _read_the_rest() has been called and everything is stored."""
        rest = self._read_seconds
        while not self._has_ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(rest):
                    await self._wakeup.wait()
            self._wakeup.clear()
            if not self._has_ended:
                rest = max(self._read_seconds, REST * await self._read_on(is_last=False))
                await self._send(is_last=False)
        while not await self._send(is_last=True):
            await asyncio.sleep(RETRY_SECONDS)

    async def _read_on(self, is_last: bool) -> float:
        async with self._turn:
            may_have_any = self._workspace.spec.metrics or not self._context.folder.is_empty()
            is_due = may_have_any and not self._has_ended
            return await blocking(yielding, self._read, is_last) if is_due else 0

    def _read(self, is_last: bool) -> float:
        """Returns the processor time that it took."""
        began = time.thread_time()
        workspace = self._workspace
        patterns = workspace.spec.metrics
        found = False
        for name in sorted(patterns):
            if name not in self._logs:
                pattern = compile_pattern(name, patterns[name])
                curve = self._curves.named(name, is_counted=not pattern.step_group)
                assert curve is not None
                files = workspace.log.path, workspace.log.times
                self._logs[name] = LogReader(pattern, curve, *files, self._context.started_at)
            with suppress(OSError):
                found |= self._logs[name].read(WORK_SECONDS / len(patterns), is_last)
        if is_last or now() >= self._search_at:
            self._search()
        deadline = time.thread_time() + WORK_SECONDS
        for reader in self._events.values():
            with suppress(OSError):  # The job may have deleted the file.
                found |= reader.read(deadline, deadline + WORK_SECONDS)
        self._has_news |= found
        self._has_unsent_points |= found
        return time.thread_time() - began

    def _search(self) -> None:
        began = time.thread_time()
        workspace = self._workspace
        root = self._context.folder.root
        self._event_files = self._event_files or EventFiles(root, workspace.cell.holds)
        given = self._curves, self._context.started_at, workspace.spec.metrics, workspace.cell.holds
        self._events = {
            path: self._events.get(path) or EventReader(root, path, *given)
            for path in self._event_files.find(workspace.selection)
        }
        self._search_at = now() + SEARCH_REST * (time.thread_time() - began)

    async def _send(self, is_last: bool) -> bool:
        """Tries once, so that an outage holds up no reading. Returns False if that try has failed."""
        self._note_readings(is_last)
        is_urgent = is_last or self._wants_points
        with_points = self._has_unsent_points and (is_urgent or now() >= self._points_at)
        is_overdue = self._resend_at is not None and (is_last or now() >= self._resend_at)
        # The coordinator must hear that a restart has ended, to drop the values of work that was lost.
        is_overdue |= is_last and self._workspace.launch.has_metrics
        self._wants_points = False
        if not (with_points or is_overdue or (self._has_news and now() >= self._send_at)):
            return True
        async with self._turn:
            request = await blocking(self._request, with_points, is_last)
            self._add_readings(request)
            self._has_news = False
            self._has_unsent_points &= not with_points
        answer = None
        try:
            call = self._workspace.resources.connection.call
            once = retry.Backoff(0)
            answer = await asyncio.to_thread(call, lambda to: to.workers.PutMetrics, request, once)
        except GpuqError as error:
            if not retry.in_transfer(error):
                raise
            return False
        finally:
            if answer is None:
                self._resend_at = 0
                self._wants_points = is_urgent
                self._has_unsent_points |= with_points
        self._send_at = now() + answer.pause_seconds / VALUES_PER_PUT
        self._resend_at = (
            None if answer.is_recorded or not request.latest else now() + RESEND_SECONDS
        )
        if with_points:
            self._stored = request.sequence
            self._points_at = now() + max(answer.pause_seconds, request.ByteSize() / BYTES_A_SECOND)
        return True

    def _note_readings(self, is_last: bool) -> None:
        read_at = self._context.readings.last_time()
        pause = 0 if is_last else min(self._sent_readings_at / 10, READINGS_SECONDS)
        if read_at > self._sent_readings_at + pause:
            self._sent_readings_at = read_at
            self._has_news = self._has_unsent_points = True

    def _add_readings(self, request: PutMetricsRequest) -> None:
        """A series of the job's own keeps its name."""
        request.resumed_from.CopyFrom(self._context.report().resumed_from)
        for series in self._context.readings.pack().series:
            if series.name not in request.latest:
                request.readings[series.name] = series.values[-1]
                series.is_reading = True
                if request.sequence:
                    request.points.series.append(series)

    def _request(self, with_points: bool, is_last: bool) -> PutMetricsRequest:
        request = PutMetricsRequest(
            fence=self._workspace.fence, latest=self._curves.latest(), is_last=is_last
        )
        if with_points:
            request.points.CopyFrom(self._curves.pack())
            # This clock goes on across an upgrade in place, as a counter would not.
            request.sequence = int(now() * 1e6)
            request.replaces = self._stored
        return request
