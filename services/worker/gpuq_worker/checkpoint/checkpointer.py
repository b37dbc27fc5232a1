"""Stores what an attempt saves: its checkpoints while the job runs, and its result at the end."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.errors import FencedError, GpuqError, StateError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.layout import home_of
from gpuq_sdk.snapshot.tree import Tree
from gpuq_sdk.snapshot.writer import Stored, wasteful_files
from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_sdk.v1.snapshot_service_pb2 import VERDICT_LOGS
from gpuq_worker.checkpoint import file_states, kinds, saves, verdict
from gpuq_worker.checkpoint.bulk_sender import BulkSender
from gpuq_worker.checkpoint.capture.bulk import MIN_BYTES as MIN_BULK
from gpuq_worker.checkpoint.capture.resume import ended_between_saves
from gpuq_worker.checkpoint.capture.staging import Copy, Deferred, Staged, Stager
from gpuq_worker.checkpoint.capture.watch import MIN_POLL_SECONDS, Watch, differences, quiet_period
from gpuq_worker.checkpoint.capture.writers import Writers
from gpuq_worker.checkpoint.resumption import Resumption
from gpuq_worker.checkpoint.uploader import AbandonedError, NoRoomError, Uploader
from gpuq_worker.checkpoint.verdict import Verdict
from gpuq_worker.checkpoint.written import Written
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Exit
from gpuq_worker.resources import Resources
from gpuq_worker.threads import blocking, yielding

log = logging.getLogger(__name__)

T = TypeVar("T")
# A capture is accepted only after this wait, in which a crash of the job's writer would show.
CRASH_SECONDS = 0.05
FAILURE_PAUSE = 2.0
SWEEP_SECONDS = 0.5
# After a sweep, the next of its kind waits for this many times as long as it took.
SWEEP_REST = 600
MAX_CANDIDATES = 500
NOT_DUE = "none is due"


@dataclass(frozen=True)
class Taken:
    """A checkpoint was captured, and awaits its upload."""


@dataclass(frozen=True)
class NothingNew:
    """The saved files are as they were in the last capture."""


@dataclass(frozen=True)
class Blocked:
    """There is something new, but no whole copy of it can be had now."""

    reason: str


class Checkpointer:
    """Captures and uploads one attempt's checkpoints. A periodic capture waits for the last one's
    upload.
    """

    def __init__(
        self,
        resources: Resources,
        uploader: Uploader,
        written: Written,
        resumption: Resumption,
        folder: Path,
        every: float,
    ) -> None:
        """`folder` is the attempt's own. `every` is the least time between checkpoints, or 0."""
        self._resources, self._uploader, self.written = resources, uploader, written
        self._resumption, self._folder, self._every = resumption, folder, every
        self.start = Tree()
        self._stored = Tree()
        """The files of the last checkpoint that was stored, or else those of the start."""
        self._rank: int | None = None
        """Its rank, if the job runs on several nodes."""
        self.is_clean = False
        """Earlier attempts' files were not restored, so what it writes has been written before."""
        self._captured: Tree | None = None
        """The files as of the last capture before the worker was upgraded."""
        self.is_paused = False
        """No periodic capture begins, since the worker is about to be upgraded."""
        self._capture: tuple[Watch, Stager] | None = None
        self._queue: asyncio.Queue[Staged | None] = asyncio.Queue()
        self._backlog, self._is_staging, self._due_at = 0, False, 0.0
        self.bulk_sender = BulkSender(uploader, lambda: self._is_staging or self._backlog > 0)
        self._last_copies: dict[bytes, Copy] = {}
        self._holds_lock = False
        """At the last look, the job held GPUQ_SAVE_LOCK and had begun to save."""
        self._in_locked_save = False
        """The job has held the lock, and has not been seen alive since the lock became free."""
        self._turn = asyncio.Lock()
        """Held for each scan of the job's folder, since scans run in threads and must not overlap."""
        self._troubles = {"capture": "", "upload": ""}
        self.started_at = 0.0
        """When the job's command started, by the wall clock; 0 until it has."""

    @property
    def trouble(self) -> str:
        """Why the job's saves are not being stored, if they are not."""
        return self._troubles["capture"] or self._troubles["upload"] or self.bulk_sender.trouble

    def note_start(self, parent: Stored | None) -> None:
        """Call before the job starts. Restored files that it leaves alone are never read again."""
        self.start = self._stored = self.written.scan()
        if parent is not None:
            for entry in parent.manifest.entries:
                node = self.start.nodes.get(home_of(entry))
                # --setup may have changed a file since it was restored.
                untouched = node and (node.size, node.mtime_ns) == (entry.size, entry.mtime_ns)
                entry.stamp = node.stamp if node and untouched else 0
        self._uploader.parent = parent

    @property
    def is_at_rest(self) -> bool:
        """No capture or upload is under way, and the job is not in a save that it has locked."""
        is_sending = self._backlog or self.bulk_sender.is_busy
        return not (is_sending or self._turn.locked() or self._in_locked_save)

    def hand_over(self, state: RunningAttempt) -> None:
        stager, parent = self._parts()[1], self._uploader.parent
        state.start.extend(file_states.pack(self.start.nodes))
        state.captured.extend(
            file_states.pack((stager.saved if stager.is_sure else self.start).nodes)
        )
        if parent is not None:
            state.parent.CopyFrom(parent.snapshot)
            state.parent_manifest.CopyFrom(parent.manifest)

    def take_over(self, state: RunningAttempt) -> None:
        """Call it in place of note_start(), for a job that started before the worker's upgrade."""
        self.start = Tree(file_states.unpack(state.start))
        self._captured = self._stored = Tree(file_states.unpack(state.captured))
        if state.HasField("parent"):
            self._uploader.parent = Stored(state.parent, state.parent_manifest)

    async def watch_folder(self, on_look: Callable[[], None], after: Callable[[], None]) -> None:
        """Sweeps the folder, and looks for a sign that the job has resumed, until it is cancelled.

        `on_look` is called in a thread, while no other looks at the folder, and then `after`.
        """
        due = {True: 0.0, False: 0.0}

        def look() -> None:
            for folders_only in (kind for kind in due if now() >= due[kind]):
                began = time.thread_time()
                self.written.sweep(folders_only)
                due[folders_only] = now() + SWEEP_REST * (time.thread_time() - began)
            self._resumption.observe(self.written.scan)
            on_look()

        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            async with self._turn:
                await blocking(look)
            after()

    async def take_checkpoints(self, on_taken: Callable[[], None]) -> None:
        """Runs until it is cancelled."""
        waiting_since, pause = math.inf, CRASH_SECONDS
        while self._every:
            # The jitter keeps the polls from falling in step with the job's saves.
            await self._rest(pause * random.uniform(0.7, 1.3))
            began = now()
            due = began >= self._due_at and not (self._backlog or self.is_paused)
            found = await self._look(capture=due)
            pause = self._pause_after(found)
            if isinstance(found, Taken):
                self._due_at, waiting_since = began + self._every, math.inf
                on_taken()
            elif due and isinstance(found, NothingNew):
                waiting_since = math.inf
            elif due:
                waiting_since = min(waiting_since, began)
            if waiting_since == math.inf:
                self._set_trouble("capture", "")
            elif isinstance(found, Blocked) and began - waiting_since > max(2 * self._every, 5):
                # In steps of five seconds, so that the text does not change with every scan.
                waited = format_duration((began - waiting_since) // 5 * 5)
                self._set_trouble(
                    "capture", f"no checkpoint could be taken for {waited}: {found.reason}"
                )

    async def _rest(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def _pause_after(self, found: Taken | NothingNew | Blocked) -> float:
        """While nothing waits to be captured, a job with a long interval is scanned less often."""
        least = self._parts()[0].poll_seconds
        if isinstance(found, Blocked):
            return least
        return max(least, min(self._every / 200, 1))

    async def settle(self, grace: float, may_wait: Callable[[float], bool]) -> None:
        """Before an interruption: lets a save in progress finish, and captures it.

        `may_wait` says whether the stop signal can still be put off, after so many quiet periods.
        """
        began, quiet = now(), quiet_period(self._every)
        self._parts()[1].is_urgent = True
        while self._every and may_wait((now() - began) / quiet):
            if not isinstance(await self._look(capture=True), Blocked):
                return
            watch, _ = self._parts()
            changed_at = (watch.tree.nodes[path].ctime_ns / 1e9 for path in watch.being_written())
            is_saving = time.time() - max(changed_at, default=0) < 3 * quiet
            if now() - began > (grace if is_saving else min(grace, 3 * quiet)):
                return
            # Time is short, so even a large folder is scanned with hardly a break.
            await asyncio.sleep(MIN_POLL_SECONDS)

    async def upload_checkpoints(self) -> None:
        """Runs until end_checkpoints(), and then until those already taken are stored."""
        while (staged := await self._queue.get()) is not None:
            try:
                store = partial(self._store_staged, staged)
                await blocking(store if self._parts()[1].is_urgent else partial(yielding, store))
                if self._uploader.parent is not None:
                    self._parts()[1].repack = await blocking(
                        wasteful_files, self._uploader.parent.manifest
                    )
                self._set_trouble("upload", "")
            except AbandonedError:
                log.info("a checkpoint's upload gives way to a newer save")
            except FencedError:
                raise
            except Exception as error:  # Even a bug here must not end the job.
                if not isinstance(error, GpuqError | OSError):
                    log.exception("a checkpoint's upload failed")
                self._set_trouble("upload", f"the last checkpoint could not be stored: {error}")
                self._note_failure(error)
            self._backlog -= 1

    def _store_staged(self, staged: Staged) -> None:
        try:
            start, judged = self._resumption.start, self.judge(staged.tree)
            seconds = self.time_of_save(staged.tree)
            self._uploader.store_staged(staged, seconds, start=start, verdict=judged)
            self._stored = staged.tree
        finally:
            remove_tree(staged.folder)

    def _note_failure(self, error: Exception) -> None:
        stager = self._parts()[1]
        if isinstance(error, NoRoomError):
            self._due_at = max(self._due_at, now() + self._uploader.pause_when_full)
        if isinstance(error, StateError):  # What it was to be built upon is not whole.
            self._uploader.parent, stager.bulk = None, {}
        stager.forget(self._stamps_of_parent())

    def _stamps_of_parent(self) -> dict[bytes, int]:
        parent = self._uploader.parent
        return {home_of(entry): entry.stamp for entry in parent.manifest.entries} if parent else {}

    def end_checkpoints(self, abandon: bool) -> None:
        if abandon:
            self._uploader.abandon_checkpoint()
        self._queue.put_nowait(None)

    async def look(self, look: Callable[[], T]) -> T:
        """Runs a function that looks at the folder. A cancelled poll may still be in its thread."""
        async with self._turn:
            return await blocking(look)

    async def saved_state(self) -> object:
        """Something that changes whenever the job writes."""
        with suppress(OSError, GpuqError):
            return (await self.look(self.written.result)).nodes
        return None

    async def is_resumable(self, exit: Exit) -> bool:
        if exit.status == 0 and not exit.asked:
            return True
        async with self._turn:
            watch, stager = self._parts()
            if self._in_locked_save and exit.status != 0 and not exit.handled:
                return False
            return await blocking(ended_between_saves, watch, stager.saved, exit, self._every)

    def judge(self, tree: Tree, since_start: bool = False) -> Verdict:
        """The verdict on these files, compared with the last checkpoint or with the start."""

        def is_redone(path: bytes) -> bool:
            if self.is_clean and not self.written.selection.is_named(path):
                return True
            return not self.is_clean and self._resumption.start.ignored and path in self.start.nodes

        kind = self._capture[0].kind if self._capture else kinds.by_name
        return verdict.judge(self.start if since_start else self._stored, tree, kind, is_redone)

    def store_save_first(self, result: Tree) -> None:
        """Stores what the job has ended with as a checkpoint, if its result has bulk besides."""
        if self._capture is None or self._rank is not None:
            return
        bulk = self._capture[0].bulk
        bulk.add_data(bulk.hide(self.written.scan()), (), lambda: self._in_locked_save)
        tree = bulk.hide(self.written.scan())
        if result.size - tree.size < MIN_BULK or (judged := self.judge(tree)) == VERDICT_LOGS:
            return
        self._is_staging = True
        try:
            kind = {"checkpoint": True, "start": self._resumption.start, "verdict": judged}
            self._uploader.store_last(tree, self.time_of_save(tree), **kind)
            self._stored = tree
        finally:
            self._is_staging = False

    @property
    def has_bulk(self) -> bool:
        """Whether some files are set aside."""
        return self._capture is not None and bool(self._capture[0].bulk.files)

    @property
    def left_out(self) -> list[bytes]:
        """The files that checkpoints no longer wait for."""
        return list(self._capture[0].left_out) if self._capture else []

    def time_of_save(self, tree: Tree) -> float:
        """How long the job had run when it wrote its newest save in this tree, or 0 if it wrote none."""
        nodes = tree.nodes
        written = [path for path in differences(self.start, tree) if path in nodes]
        # Choosing among all of a large folder's files would delay the upload by seconds.
        likely = list(filter(kinds.is_checkpoint_format, written)) or written
        likely.sort(key=lambda path: nodes[path].mtime_ns, reverse=True)
        newest = islice((p for p in likely if saves.holds_progress(p, nodes[p])), MAX_CANDIDATES)
        save = saves.latest(files := {path: nodes[path] for path in newest})
        return max(files[save.alike[0]].mtime_ns / 1e9 - self.started_at, 0) if save else 0

    def outdates_last_capture(self, tree: Tree) -> bool:
        """Most of the bytes that the last capture copied have been replaced since."""
        outdated = sum(
            copy.size
            for path, copy in self._last_copies.items()
            if tree.nodes.get(path) != copy.node
        )
        return 2 * outdated > sum(copy.size for copy in self._last_copies.values())

    def _parts(self) -> tuple[Watch, Stager]:
        """Returns the watch and the stager. They are made on first use, to spare short jobs."""
        if self._capture is None:
            writers = Writers(self._folder, lambda: self._resources.keeper.pid)
            quiet, root = quiet_period(self._every), self._uploader.root
            before, scan = self._captured or self.start, self.written.scan
            watch = Watch(root, quiet, writers, before, scan=scan, rank=self._rank)
            room = self._resources.cache.make_room
            save_lock, is_own = self._folder / "save.lock", self._uploader.is_own
            stager = Stager(watch, writers, self._folder, save_lock, room, is_own)
            stager.stamps = self._stamps_of_parent()
            self._capture = watch, stager
        return self._capture

    async def _look(self, capture: bool) -> Taken | NothingNew | Blocked:
        """Scans the saved files. With `capture`, it also takes a checkpoint if they have settled."""
        async with self._turn:
            found = await self._stage(capture)
            return self._accept(found) if isinstance(found, Staged) else found

    async def _stage(
        self, capture: bool, even_if_same: bool = False
    ) -> Staged | NothingNew | Blocked:
        # A crash frees the save lock too, so a free lock ends a save only if the job is still alive.
        if self._in_locked_save and not self._holds_lock:
            self._in_locked_save = not await self._is_intact()
        try:
            staged = await blocking(self._poll_and_take, capture, even_if_same)
        except Deferred as obstacle:
            return Blocked(str(obstacle))
        except (OSError, GpuqError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            self._set_trouble("capture", f"no checkpoint can be taken: {reason}")
            await asyncio.sleep(FAILURE_PAUSE)
            return Blocked(str(reason))
        if staged is None:
            return NothingNew()
        if not await self._is_intact():
            await blocking(remove_tree, staged.folder)
            return Blocked("a process of the job is ending")
        self._in_locked_save = False
        return staged

    async def _is_intact(self) -> bool:
        await asyncio.sleep(CRASH_SECONDS)
        return await self._resources.keeper.is_intact()

    def _accept(self, staged: Staged) -> Taken:
        self._parts()[1].accept(staged)
        self._parts()[0].bulk.has_just_joined = False
        self._last_copies = staged.copies
        self._backlog += 1
        self._queue.put_nowait(staged)
        self._troubles["capture"] = ""
        # Report now, since the capture may have shown that the job started over.
        self._resources.report(urgent=False)
        return Taken()

    def _poll_and_take(self, capture: bool, even_if_same: bool) -> Staged | None:
        watch, stager = self._parts()
        if self.bulk_sender.advance(watch, stager):
            self._due_at = 0
        obstacle = watch.poll(lambda: self._in_locked_save or stager.is_locked())
        has_news = stager.has_news
        self._holds_lock = has_news and stager.is_locked()
        self._in_locked_save |= self._holds_lock
        if not (has_news or even_if_same):
            return None
        if obstacle or not capture:
            raise Deferred(obstacle or NOT_DUE)
        # The save may go on in files that only a sweep looks at.
        if self.written.sweep():
            raise Deferred("its saved files keep changing")
        if not self._in_locked_save and watch.set_aside_burst(stager.saved):
            raise Deferred(NOT_DUE)
        self._resumption.observe(lambda: watch.tree)
        self._is_staging = True
        try:
            return stager.take()
        finally:
            self._is_staging = False

    def _set_trouble(self, step: str, trouble: str) -> None:
        if trouble != self._troubles[step]:
            self._troubles[step] = trouble
            self._resources.report(urgent=False)
