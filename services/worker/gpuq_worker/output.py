"""An attempt's output/: its checkpoints while the job runs, and its result at the end."""

import asyncio
import logging
import math
import os
import random
from collections.abc import Callable
from pathlib import Path

from gpuq_sdk.errors import FencedError, GpuqError, StateError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.snapshot.tree import Tree
from gpuq_sdk.snapshot.writer import Stored
from gpuq_sdk.units import format_duration
from gpuq_sdk.v1.snapshot_service_pb2 import Scope
from gpuq_worker.capture import kinds
from gpuq_worker.capture.kinds import Kind
from gpuq_worker.capture.resume import ended_between_saves
from gpuq_worker.capture.staging import Deferred, Staged, Stager
from gpuq_worker.capture.watch import MIN_POLL_SECONDS, Watch, differences, quiet_period
from gpuq_worker.capture.writers import Writers
from gpuq_worker.keeper.run import Exit, now
from gpuq_worker.site import Site
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

# Long enough for a job whose writer has crashed to show it.
CRASH_SECONDS = 0.05
FAILURE_PAUSE = 2.0


class Output:
    def __init__(self, site: Site, scope: Scope, remote: Remote, work: Path, every: float) -> None:
        self._site, self._scope, self._remote, self._every = site, scope, remote, every
        self._folder = work.parent
        # Through a descriptor, since the keeper moves the folder, and another attempt may then
        # take the place where it was.
        self._work = os.open(work, os.O_RDONLY | os.O_DIRECTORY)
        self._root = b"/proc/self/fd/%d/output" % self._work
        self._parent: Stored | None = None
        self._start = Tree()
        self._capture: tuple[Watch, Stager] | None = None
        self._queue: asyncio.Queue[Staged | None] = asyncio.Queue()
        self._backlog = 0
        self._turn = asyncio.Lock()
        self.trouble = self.skipped = ""

    def close(self) -> None:
        os.close(self._work)

    def start_from(self, restored: Stored) -> None:
        """Notes the restored files as they lie here, so that unchanged ones are never read again."""
        self._start = trees.scan(self._root)
        for entry in restored.manifest.entries:
            entry.stamp = self._start.nodes[entry.path].stamp
        if restored.snapshot.attempt and not restored.snapshot.damaged:
            self._parent = restored

    async def take_checkpoints(self, on_taken: Callable[[], None]) -> None:
        """Runs until it is cancelled."""
        due_at, waiting_since, pause = 0.0, math.inf, CRASH_SECONDS
        while self._every:
            # With jitter, or the polls could fall in step with the job's saves.
            await asyncio.sleep(pause * random.uniform(0.7, 1.3))
            began = now()
            due = began >= due_at and not self._backlog
            obstacle = await self._look(capture=due)
            watch, _ = self._parts()
            pause = watch.poll_seconds if obstacle else max(watch.poll_seconds, self._every / 200)
            pause = min(pause, max(watch.poll_seconds, 1))
            if obstacle is None:
                due_at, waiting_since = began + self._every, math.inf
                on_taken()
            elif due:
                waiting_since = min(waiting_since, began) if obstacle else math.inf
            if began - waiting_since > max(2 * self._every, 5):
                waited = format_duration((began - waiting_since) // 5 * 5)
                self._complain(f"no checkpoint could be taken for {waited}: {obstacle}")
            elif waiting_since == math.inf and self.trouble.startswith("no checkpoint"):
                self._complain("")

    async def settle(self, grace: float) -> None:
        """Before an interruption: lets a save in progress finish, and captures it."""
        began = now()
        while self._every and await self._look(capture=True):
            watch, _ = self._parts()
            patience = grace if watch.being_written() else 3 * quiet_period(self._every)
            if now() - began > min(grace, patience):
                return
            # Time is short, so even a large folder is scanned with hardly a break.
            await asyncio.sleep(MIN_POLL_SECONDS)

    async def upload_checkpoints(self) -> None:
        """Runs until end_checkpoints(), and then until those already taken are stored."""
        while (staged := await self._queue.get()) is not None:
            try:
                await blocking(self._store_checkpoint, staged)
                self._complain("")
            except FencedError:
                raise
            except (GpuqError, OSError) as error:
                self._complain(f"the last checkpoint could not be stored: {error}")
                self._parts()[1].forget()
            self._backlog -= 1

    def end_checkpoints(self) -> None:
        self._queue.put_nowait(None)

    def is_empty(self) -> bool:
        try:
            return not os.listdir(self._root)
        except (FileNotFoundError, NotADirectoryError):
            return True

    async def is_resumable(self, exit: Exit) -> bool:
        if exit.status == 0 and not exit.asked:
            return True
        async with self._turn:  # A cancelled poll may still be in its thread.
            watch, stager = self._parts()
            return await blocking(ended_between_saves, watch, stager.saved, exit, self._every)

    def store_result(self, resumable: bool) -> None:
        """With the job gone nothing changes any more, so the files are read where they lie."""
        tree = trees.scan(self._root)
        self._note_skipped(tree)
        if not tree.nodes:
            return
        upload = self._remote.upload(self._scope, self._parent)
        with upload.writer() as writer:
            trees.write(self._root, tree, writer)
            stored = writer.finish()
        nodes = self._saved.nodes | tree.nodes
        news = {kinds.by_name(path, nodes[path]) for path in differences(self._saved, tree)}
        logs_only = upload.has_parent and news <= {Kind.LOG}
        upload.commit(stored.snapshot, result=True, checkpoint=resumable, logs_only=logs_only)

    @property
    def _saved(self) -> Tree:
        return self._capture[1].saved if self._capture else self._start

    def _parts(self) -> tuple[Watch, Stager]:
        """Made on first use, which a short job never pays for."""
        if self._capture is None:
            writers = Writers(self._folder, lambda: self._site.keeper.pid)
            watch = Watch(self._root, quiet_period(self._every), writers, self._start)
            room = self._site.cache.make_room
            stager = Stager(watch, writers, self._folder, self._folder / "save.lock", room)
            if self._parent is not None:
                stager.stamps = {entry.path: entry.stamp for entry in self._parent.manifest.entries}
            self._capture = watch, stager
        return self._capture

    async def _look(self, capture: bool) -> str | None:
        """Polls. None: a checkpoint was taken. Else what was in the way, or "" if nothing is new."""
        async with self._turn:
            try:
                staged = await blocking(self._poll_and_take, capture)
            except Deferred as obstacle:
                return str(obstacle)
            except (OSError, GpuqError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                self._complain(f"no checkpoint can be taken: {reason}")
                await asyncio.sleep(FAILURE_PAUSE)
                return str(reason)
            if staged is None:
                return ""
            await asyncio.sleep(CRASH_SECONDS)
            if not await self._site.keeper.is_intact():
                await blocking(remove_tree, staged.folder)
                return "a process of the job is ending"
            self._parts()[1].accept(staged)
            self._backlog += 1
            self._queue.put_nowait(staged)
            return None

    def _poll_and_take(self, capture: bool) -> Staged | None:
        watch, stager = self._parts()
        obstacle = watch.poll()
        self._note_skipped(watch.tree)
        if not stager.has_news:
            return None
        if obstacle or not capture:
            raise Deferred(obstacle or "none is due")
        return stager.take()

    def _store_checkpoint(self, staged: Staged) -> None:
        try:
            upload = self._remote.upload(self._scope, self._parent)
            if staged.logs_only and not upload.has_parent:
                raise StateError("the checkpoint before this one cannot be built upon")
            with upload.writer() as writer:
                staged.write(writer)
                stored = writer.finish()
            upload.commit(stored.snapshot, checkpoint=True, logs_only=staged.logs_only)
            self._parent = stored
        finally:
            remove_tree(staged.folder)

    def _note_skipped(self, tree: Tree) -> None:
        if tree.skipped:
            self.skipped = f"{os.fsdecode(tree.skipped[0])!r} is a socket or FIFO, and is not kept"

    def _complain(self, trouble: str) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self._site.on_change(False)
