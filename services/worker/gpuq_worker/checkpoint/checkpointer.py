"""Stores what an attempt saves: its checkpoints while the job runs, and its result at the end."""

import asyncio
import logging
import math
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from gpuq_sdk.errors import FencedError, GpuqError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.layout import OUTPUT, home_of
from gpuq_sdk.snapshot.tree import Tree
from gpuq_sdk.snapshot.writer import Stored, wasteful_files
from gpuq_sdk.units import format_duration
from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_worker.checkpoint import file_states, saves
from gpuq_worker.checkpoint.capture import kinds
from gpuq_worker.checkpoint.capture.kinds import FileKind
from gpuq_worker.checkpoint.capture.resume import ended_between_saves
from gpuq_worker.checkpoint.capture.staging import Copy, Deferred, Staged, Stager
from gpuq_worker.checkpoint.capture.watch import MIN_POLL_SECONDS, Watch, differences, quiet_period
from gpuq_worker.checkpoint.capture.writers import Writers
from gpuq_worker.checkpoint.resumption import Resumption
from gpuq_worker.checkpoint.saved_paths import SavedPaths
from gpuq_worker.checkpoint.uploader import AbandonedError, Uploader
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Exit
from gpuq_worker.resources import Resources
from gpuq_worker.threads import blocking, yielding

log = logging.getLogger(__name__)

# A capture is accepted only after this wait, in which a crash of the job's writer would show.
CRASH_SECONDS = 0.05
FAILURE_PAUSE = 2.0
SEARCH_SECONDS = 0.5
# The search for model files rests for this many times as long as it took.
SEARCH_REST = 250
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
        saved: SavedPaths,
        resumption: Resumption,
        folder: Path,
        every: float,
    ) -> None:
        """`folder` is the attempt's own. `every` is the least time between checkpoints, or 0."""
        self._resources, self._uploader, self._saved = resources, uploader, saved
        self._resumption, self._folder, self._every = resumption, folder, every
        self._start = Tree()
        self._rank: int | None = None
        """Its rank, if the job runs on several nodes."""
        self._captured: Tree | None = None
        """The files as of the last capture before the worker was upgraded."""
        self.is_paused = False
        """No periodic capture begins, since the worker is about to be upgraded."""
        self._capture: tuple[Watch, Stager] | None = None
        self._queue: asyncio.Queue[Staged | None] = asyncio.Queue()
        self._backlog = 0
        self._last_copies: dict[bytes, Copy] = {}
        self._holds_lock = False
        """At the last look, the job held GPUQ_SAVE_LOCK and had begun to save."""
        self._in_locked_save = False
        """The job has held the lock, and has not been seen alive since the lock became free."""
        self._turn = asyncio.Lock()
        """Held for each scan of the job's folder, since scans run in threads and must not overlap."""
        self._capture_trouble = self._upload_trouble = ""
        self.skipped = ""
        """A note about a file that cannot be kept at all."""
        self.unkept: list[str] = []
        """Warnings about what the job writes and gpuq does not keep."""
        self.left_out = ""
        """A warning about files that checkpoints do not wait for."""
        self.started_at = 0.0
        """When the job's command started, by the wall clock; 0 until it has."""

    @property
    def trouble(self) -> str:
        """Why the job's saves are not being stored, if they are not."""
        return self._capture_trouble or self._upload_trouble

    def note_start(self, parent: Stored | None) -> None:
        """Call before the job starts. Restored files that it leaves alone are never read again."""
        self._saved.search()
        self._start = self._saved.scan()
        if parent is not None:
            for entry in parent.manifest.entries:
                node = self._start.nodes.get(home_of(entry))
                # --setup may have changed a file since it was restored.
                untouched = node and (node.size, node.mtime_ns) == (entry.size, entry.mtime_ns)
                entry.stamp = node.stamp if node and untouched else 0
        self._uploader.parent = parent
        self._saved.note_stored(self._start)

    @property
    def is_at_rest(self) -> bool:
        """No capture or upload is under way, and the job is not in a save that it has locked."""
        return not (self._backlog or self._turn.locked() or self._in_locked_save)

    def hand_over(self, state: RunningAttempt) -> None:
        stager, parent = self._parts()[1], self._uploader.parent
        state.start.extend(file_states.pack(self._start.nodes))
        state.captured.extend(
            file_states.pack((stager.saved if stager.is_sure else self._start).nodes)
        )
        if parent is not None:
            state.parent.CopyFrom(parent.snapshot)
            state.parent_manifest.CopyFrom(parent.manifest)

    def take_over(self, state: RunningAttempt) -> None:
        """Call it in place of note_start(), for a job that started before the worker's upgrade."""
        self._start = Tree(file_states.unpack(state.start))
        self._captured = Tree(file_states.unpack(state.captured))
        if state.HasField("parent"):
            self._uploader.parent = Stored(state.parent, state.parent_manifest)
        self._saved.note_stored(self._captured)
        # Otherwise the first scan would lack the models that gpuq has found, and be captured so.
        self._saved.search()

    async def watch_folder(self) -> None:
        """Looks for model files, and for a sign that the job has resumed, until it is cancelled."""
        rest, reported = SEARCH_SECONDS, None
        while True:
            await asyncio.sleep(rest)
            async with self._turn:
                rest = max(SEARCH_SECONDS, SEARCH_REST * await blocking(self._survey))
            news = self.unkept, self.left_out, self._resumption.start, self._resumption.warning
            if news != reported:
                reported = news
                self._resources.report(urgent=False)

    async def take_checkpoints(self, on_taken: Callable[[], None]) -> None:
        """Runs until it is cancelled."""
        due_at, waiting_since, pause = 0.0, math.inf, CRASH_SECONDS
        while self._every:
            # The jitter keeps the polls from falling in step with the job's saves.
            await self._rest(pause * random.uniform(0.7, 1.3))
            began = now()
            due = began >= due_at and not (self._backlog or self.is_paused)
            found = await self._look(capture=due)
            pause = self._pause_after(found)
            if isinstance(found, Taken):
                due_at, waiting_since = began + self._every, math.inf
                on_taken()
            elif due and isinstance(found, NothingNew):
                waiting_since = math.inf
            elif due:
                waiting_since = min(waiting_since, began)
            if waiting_since == math.inf:
                self._set_capture_trouble("")
            elif isinstance(found, Blocked) and began - waiting_since > max(2 * self._every, 5):
                # In steps of five seconds, so that the text does not change with every scan.
                waited = format_duration((began - waiting_since) // 5 * 5)
                self._set_capture_trouble(
                    f"no checkpoint could be taken for {waited}: {found.reason}"
                )

    async def _rest(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def _pause_after(self, found: Taken | NothingNew | Blocked) -> float:
        """While nothing waits to be captured, a job with a long interval is scanned less often."""
        least = self._parts()[0].poll_seconds
        if isinstance(found, Blocked):
            return least
        return max(least, min(self._every / 200, 1))

    async def settle(self, grace: float) -> None:
        """Before an interruption: lets a save in progress finish, and captures it."""
        began = now()
        async with self._turn:
            self._parts()[1].is_urgent = True
            await blocking(self._survey)
        while self._every and isinstance(await self._look(capture=True), Blocked):
            watch, _ = self._parts()
            longest_wait = grace if watch.being_written() else 3 * quiet_period(self._every)
            if now() - began > min(grace, longest_wait):
                return
            # Time is short, so even a large folder is scanned with hardly a break.
            await asyncio.sleep(MIN_POLL_SECONDS)

    async def upload_checkpoints(self) -> None:
        """Runs until end_checkpoints(), and then until those already taken are stored."""
        while (staged := await self._queue.get()) is not None:
            try:
                start, no_progress = self._resumption.start, not self.has_progressed(staged.tree)
                run_seconds = await blocking(self.time_of_save, staged.tree)
                store = partial(
                    self._uploader.store_checkpoint, staged, start, no_progress, run_seconds
                )
                await blocking(store if self._parts()[1].is_urgent else partial(yielding, store))
                if self._uploader.parent is not None:
                    self._parts()[1].repack = await blocking(
                        wasteful_files, self._uploader.parent.manifest
                    )
                self._set_upload_trouble("")
            except AbandonedError:
                log.info("a checkpoint's upload gives way to a newer save")
            except FencedError:
                raise
            except Exception as error:  # Even a bug here must not end the job.
                if not isinstance(error, GpuqError | OSError):
                    log.exception("a checkpoint's upload failed")
                self._set_upload_trouble(f"the last checkpoint could not be stored: {error}")
                self._parts()[1].forget()
            self._backlog -= 1

    def end_checkpoints(self, abandon: bool) -> None:
        if abandon:
            self._uploader.abandon_checkpoint()
        self._queue.put_nowait(None)

    async def current_files(self) -> Tree:
        """The saved files as they are now, after a fresh search for models."""

        def look() -> Tree:
            self._survey()
            return self._saved.scan()

        async with self._turn:  # A cancelled poll may still be in its thread.
            return await blocking(look)

    async def saved_state(self) -> object:
        """Something that changes whenever the job saves, even a model that is not kept."""
        with suppress(OSError, GpuqError):
            return (await self.current_files()).nodes, self._saved.models
        return None

    def scan(self) -> Tree:
        """Lists the saved files. Call it only once the job has ended, since it takes no lock."""
        return self._saved.scan()

    async def is_resumable(self, exit: Exit) -> bool:
        if exit.status == 0 and not exit.asked:
            return True
        async with self._turn:
            watch, stager = self._parts()
            if self._in_locked_save and exit.status != 0 and not exit.handled:
                return False
            return await blocking(ended_between_saves, watch, stager.saved, exit, self._every)

    def has_only_new_logs(self, tree: Tree) -> bool:
        """Whether only logs have changed since the last capture, or since the start if there was none."""
        before = self._capture[1].saved if self._capture else self._captured or self._start
        nodes = before.nodes | tree.nodes
        kind = self._capture[0].kind if self._capture else kinds.by_name
        return all(kind(path, nodes[path]) is FileKind.LOG for path in differences(before, tree))

    def has_progressed(self, tree: Tree) -> bool:
        """Whether the job has written or deleted more than logs and settings since it started."""
        nodes = self._start.nodes | tree.nodes
        kind = self._capture[0].kind if self._capture else kinds.by_name
        return any(
            saves.holds_progress(path, nodes[path])
            or kind(path, nodes[path]) is not kinds.by_name(path, nodes[path])
            for path in differences(self._start, tree)
        )

    def time_of_save(self, tree: Tree) -> float:
        """How long the job had run when it wrote its newest save in this tree, or 0 if it wrote none."""
        nodes = tree.nodes
        written = [path for path in differences(self._start, tree) if path in nodes]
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

    def _survey(self) -> float:
        """Updates the model search and the warnings, and returns the processor time that took."""
        began = time.thread_time()
        with suppress(OSError, GpuqError):  # The next capture meets the same fault, and reports it.
            self._saved.search()
            if (
                not self._every
            ):  # With checkpoints off, only this scan finds event files in output/.
                self._saved.scan()
            self.unkept = self._saved.warnings()
            self.left_out = self._about_left_out()
            self._resumption.observe(self._saved.scan)
        return time.thread_time() - began

    def _about_left_out(self) -> str:
        paths = self._capture[0].left_out if self._capture else {}
        if not paths:
            return ""
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        return (
            f"checkpoints go on without the newest version of {os.fsdecode(min(paths))}{more}, "
            "which the job has not finished writing"
        )

    def _parts(self) -> tuple[Watch, Stager]:
        """Returns the watch and the stager. They are made on first use, to spare short jobs."""
        if self._capture is None:
            writers = Writers(self._folder, lambda: self._resources.keeper.pid)
            quiet, root = quiet_period(self._every), self._uploader.root
            scan, is_optional = self._saved.scan, self._saved.is_optional
            before = self._captured or self._start
            watch = Watch(
                root, quiet, writers, before, scan=scan, is_optional=is_optional, rank=self._rank
            )
            room = self._resources.cache.make_room
            stager = Stager(watch, writers, self._folder, self._folder / "save.lock", room)
            if (parent := self._uploader.parent) is not None:
                stager.stamps = {home_of(entry): entry.stamp for entry in parent.manifest.entries}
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
            self._set_capture_trouble(f"no checkpoint can be taken: {reason}")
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
        self._saved.note_stored(staged.tree)
        self._last_copies = staged.copies
        self._backlog += 1
        self._queue.put_nowait(staged)
        self._capture_trouble = ""
        # Report now, since the capture may have shown that the job started over.
        self._resources.report(urgent=False)
        return Taken()

    def _poll_and_take(self, capture: bool, even_if_same: bool) -> Staged | None:
        watch, stager = self._parts()
        obstacle = watch.poll()
        self.note_skipped(watch.tree)
        has_news = stager.has_news
        self._holds_lock = has_news and stager.is_locked()
        self._in_locked_save |= self._holds_lock
        if not (has_news or even_if_same):
            return None
        if obstacle or not capture:
            raise Deferred(obstacle or NOT_DUE)
        # What has changed may point to a save in a folder that no search has seen yet.
        if (
            self._saved.keeps_found_models
            and self._saved.search()
            and differences(watch.tree, watch.scan())
        ):
            raise Deferred("new model files keep appearing")
        self._resumption.observe(lambda: watch.tree)
        return stager.take()

    def note_skipped(self, tree: Tree) -> None:
        if tree.skipped:
            name = os.fsdecode(tree.skipped[0].removeprefix(OUTPUT + b"/"))
            self.skipped = f"{name!r} is a socket or FIFO, and is not kept"

    def _set_capture_trouble(self, trouble: str) -> None:
        if trouble != self._capture_trouble:
            self._capture_trouble = trouble
            self._resources.report(urgent=False)

    def _set_upload_trouble(self, trouble: str) -> None:
        if trouble != self._upload_trouble:
            self._upload_trouble = trouble
            self._resources.report(urgent=False)
