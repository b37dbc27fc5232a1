"""Decides when a job's files are captured: between two saves, and together with its other nodes."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.tree import FileStat, Tree
from gpuq_worker.checkpoint import kinds
from gpuq_worker.checkpoint.bulk_sender import BulkSender
from gpuq_worker.checkpoint.capture.resume import ended_between_saves
from gpuq_worker.checkpoint.capture.staging import Copy, Deferred, Staged, Stager
from gpuq_worker.checkpoint.capture.watch import MIN_POLL_SECONDS, Watch, quiet_period
from gpuq_worker.checkpoint.capture.writers import Writers
from gpuq_worker.checkpoint.resumption import Resumption
from gpuq_worker.checkpoint.rounds import Rounds
from gpuq_worker.checkpoint.uploader import Uploader
from gpuq_worker.checkpoint.written import Written
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Exit
from gpuq_worker.resources import Resources
from gpuq_worker.resuming.evidence import Evidence
from gpuq_worker.threads import blocking

T = TypeVar("T")
# A capture is accepted only after this wait, in which a crash of the job's writer would show.
CRASH_SECONDS = 0.05
FAILURE_PAUSE = 2.0
MAX_HURRIED = 3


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


@dataclass(frozen=True)
class Waiting(Blocked):
    """A whole copy could be had, but no round is open for it."""

    reason: str = "the job's other nodes have not finished a save at the same time"


class Capturer:
    """Puts captures in `queue`. A periodic one waits until the last one has been uploaded."""

    def __init__(
        self,
        resources: Resources,
        uploader: Uploader,
        written: Written,
        resumption: Resumption,
        evidence: Evidence,
        rounds: Rounds,
        captured: Tree,
        every: float,
    ) -> None:
        """`captured` are the files that need no capture. `every` is 0 if none is to be periodic."""
        self._resources = resources
        self._uploader = uploader
        self._written = written
        self._resumption = resumption
        self._evidence = evidence
        self._rounds = rounds
        self._captured = captured
        self._every = every
        self._parts: tuple[Watch, Stager] | None = None
        self.queue: asyncio.Queue[Staged | None] = asyncio.Queue()
        self.backlog = 0
        """How many captures have not been uploaded yet."""
        self.due_at = 0.0
        self.paid_interval = 0.0
        """Where traffic costs money, the longer interval that the coordinator has worked out."""
        self.is_paused = False
        """No periodic capture begins, since the worker is about to be upgraded."""
        self.is_staging = False
        self.bulk_sender = BulkSender(uploader, lambda: self.is_staging or self.backlog > 0)
        self.last_copies: dict[bytes, Copy] = {}
        self.in_locked_save = False
        """The job has held GPUQ_SAVE_LOCK, and has not been seen alive since that became free."""
        self.trouble = ""
        self._holds_lock = False
        """At the last look, the job held the lock and had begun to save."""
        self._held: Staged | None = None
        """What has been staged for a round that is not decided yet."""
        self._taken_count = 0
        self._turn = asyncio.Lock()
        """Held for each scan of the job's folder, since scans run in threads and must not overlap."""

    @property
    def has_watched(self) -> bool:
        return self._parts is not None

    @property
    def watch(self) -> Watch:
        return self._made_parts()[0]

    @property
    def stager(self) -> Stager:
        return self._made_parts()[1]

    @property
    def is_at_rest(self) -> bool:
        """No capture or upload is under way, and the job is not in a save that it has locked."""
        is_sending = self.backlog or self.bulk_sender.is_busy
        return not (is_sending or self._turn.locked() or self.in_locked_save)

    def kind(self, path: bytes, node: FileStat) -> kinds.FileKind:
        return self.watch.kind(path, node) if self.has_watched else kinds.by_name(path, node)

    async def in_turn(self, look: Callable[[], T]) -> T:
        """Runs a function that looks at the folder. A cancelled poll may still be in its thread."""
        async with self._turn:
            return await blocking(look)

    async def run(self, on_taken: Callable[[], None]) -> None:
        """Takes the periodic checkpoints, until it is cancelled."""
        waiting_since, pause = math.inf, CRASH_SECONDS
        taken_at, hurried = 0.0, 0
        last_began = now()
        patience = max(2 * self._every, 5)
        while self._every:
            # The jitter keeps the polls from falling in step with the job's saves.
            await self._rounds.rest(pause * random.uniform(0.7, 1.3))
            began = now()
            # A checkpoint of settings and logs must not hold up that of the job's first save.
            is_first_save = hurried < MAX_HURRIED and self._evidence.has_first_save_since(taken_at)
            due_at = max(self.due_at, last_began + self.paid_interval) if taken_at else self.due_at
            is_due = (began >= due_at or is_first_save) and not (self.backlog or self.is_paused)
            found = await self._look(is_due=is_due)
            pause = self.watch.poll_seconds
            if not isinstance(found, Blocked):  # A job with a long interval is scanned less often.
                pause = max(pause, min(self._every / 200, 1))
            if isinstance(found, Taken):
                hurried += began < due_at
                last_began = began
                taken_at = time.time()
                self.due_at = began + self._every
                waiting_since = math.inf
                on_taken()
            elif is_due:
                waiting_since = (
                    min(waiting_since, began) if isinstance(found, Blocked) else math.inf
                )
            if waiting_since == math.inf:
                self._set_trouble("")
            elif is_due and isinstance(found, Blocked) and began - waiting_since > patience:
                # In steps of five seconds, so that the text does not change with every scan.
                waited = format_duration((began - waiting_since) // 5 * 5)
                self._set_trouble(f"no checkpoint could be taken for {waited}: {found.reason}")

    async def settle(self, grace: float, may_wait: Callable[[float], bool]) -> None:
        """Before an interruption: lets a save in progress finish, and captures it.

        With peers it waits for one more round, so all nodes also send their stop signals together.
        `may_wait` says whether the stop signal can still be put off, after so many quiet periods.
        """
        began = now()
        quiet = quiet_period(self._every)
        rounds = self._rounds
        taken_before = self._taken_count
        give_up_at = began + 3 * quiet
        self.stager.is_urgent = True
        while self._every and not rounds.group.is_ending and may_wait((now() - began) / quiet):
            rounds.ask()
            is_blocked = isinstance(await self._look(is_due=True), Blocked)
            is_done = self._taken_count > taken_before if rounds.has_peers else not is_blocked
            if rounds.has_peers or self._seconds_since_write() < 3 * quiet:
                # Once the save is closed, it still has to stay unchanged for a quiet period.
                give_up_at = max(give_up_at, now() + 2 * quiet)
            if is_done or now() > min(began + grace, give_up_at):
                return
            # Time is short, so even a large folder is scanned with hardly a break.
            await rounds.rest(MIN_POLL_SECONDS)

    async def is_resumable(self, exit: Exit) -> bool:
        """Whether the files that the job has ended with belong to one save."""
        if exit.status == 0 and not exit.asked:
            return True
        async with self._turn:
            if self.in_locked_save and exit.status != 0 and not exit.handled:
                return False
            watch = self.watch
            watch.save_ended_at = self._evidence.save_ended_at
            return await blocking(ended_between_saves, watch, watch.last.tree, exit, self._every)

    def _seconds_since_write(self) -> float:
        nodes = self.watch.tree.nodes
        changed_ns = max((nodes[path].ctime_ns for path in self.watch.being_written()), default=0)
        return time.time() - changed_ns / 1e9

    def _made_parts(self) -> tuple[Watch, Stager]:
        """They are made on first use, to spare short jobs."""
        if self._parts is None:
            uploader, rounds = self._uploader, self._rounds
            folder = uploader.folder.home.parent
            writers = Writers(folder, lambda: self._resources.keeper.pid)
            watch = Watch(
                uploader.folder.root,
                quiet_period(self._every),
                writers,
                self._captured,
                scan=self._written.scan,
                rank=rounds.rank if rounds.has_peers else None,
            )
            watch.last.stamps = uploader.stored_stamps()
            room = self._resources.cache.make_room
            stager = Stager(watch, writers, folder, folder / "save.lock", room, uploader.is_own)
            self._parts = watch, stager
        return self._parts

    async def _look(self, *, is_due: bool) -> Taken | NothingNew | Blocked:
        """Scans the saved files, and takes the next step towards a checkpoint."""
        async with self._turn:
            rounds = self._rounds
            rounds.begin_look()
            self._evidence.read()
            if taken := await self._follow_round():
                return taken
            number = rounds.group.round
            is_open = rounds.is_open(is_due=is_due, is_uploading=self.backlog > 0)
            found = await self._stage(is_open=is_open and self._held is None)
            if isinstance(found, Staged):
                self._held = found
                found.round = number
                rounds.note_staged(number)
                return await self._follow_round() or Waiting()
            if isinstance(found, Waiting) and is_due:
                rounds.ask()
            return found

    async def _follow_round(self) -> Taken | None:
        """Accepts, confirms or discards what has been staged, as its round demands."""
        held, rounds = self._held, self._rounds
        if held is None:
            return None
        if rounds.is_confirmed(held.round):
            return self._accept(held)
        if held.round == rounds.group.round:
            if not rounds.group.is_confirming or rounds.said.confirmed == held.round:
                return None
            with suppress(OSError, GpuqError):
                if await blocking(self._is_unchanged, held) and await self._is_intact():
                    rounds.say(confirmed=held.round)
                    return None
            rounds.say(refused=held.round)
        self._held = None
        await blocking(remove_tree, held.folder)
        return None

    def _is_unchanged(self, held: Staged) -> bool:
        self._written.sweep()
        return not (self.watch.has_saved_since(held.tree) or self.stager.is_locked())

    def _accept(self, staged: Staged) -> Taken:
        self._held = None
        self.stager.accept(staged)
        self.watch.bulk.has_just_joined = False
        self.last_copies = staged.copies
        self._taken_count += 1
        self.backlog += 1
        self.queue.put_nowait(staged)
        self.trouble = ""
        # Report now, since the capture may have shown that the job started over.
        self._resources.report(urgent=False)
        return Taken()

    async def _stage(self, *, is_open: bool) -> Staged | NothingNew | Blocked:
        # A crash frees the save lock too, so a free lock ends a save only if the job is still alive.
        if self.in_locked_save and not self._holds_lock:
            self.in_locked_save = not await self._is_intact()
        try:
            found = await blocking(lambda: self._poll_and_take(is_open=is_open))
        except Deferred as obstacle:
            return Blocked(str(obstacle))
        except (OSError, GpuqError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            self._set_trouble(f"no checkpoint can be taken: {reason}")
            await asyncio.sleep(FAILURE_PAUSE)
            return Blocked(str(reason))
        if isinstance(found, Staged):
            if not await self._is_intact():
                await blocking(remove_tree, found.folder)
                return Blocked("a process of the job is ending")
            self.in_locked_save = False
        return found

    async def _is_intact(self) -> bool:
        await asyncio.sleep(CRASH_SECONDS)
        return await self._resources.keeper.is_intact()

    def _poll_and_take(self, *, is_open: bool) -> Staged | NothingNew | Blocked:
        watch, stager = self._made_parts()
        if self.bulk_sender.advance(watch):
            self.due_at = 0
        watch.save_ended_at = self._evidence.save_ended_at
        obstacle = watch.poll(lambda: self.in_locked_save or stager.is_locked())
        has_news = stager.has_news
        self._holds_lock = has_news and stager.is_locked()
        self.in_locked_save |= self._holds_lock
        # A round needs every member's part, even that of one which has saved nothing.
        if self._evidence.is_on_trial or not (has_news or (is_open and self._rounds.has_peers)):
            return NothingNew()
        if obstacle:
            return Blocked(obstacle)
        if not is_open:
            return Waiting()
        # The save may go on in files that only a sweep looks at.
        if self._written.sweep():
            return Blocked("its saved files keep changing")
        if not self.in_locked_save and watch.set_aside_burst(watch.last.tree):
            return Blocked("its large files are being stored first")
        self._resumption.observe(lambda: watch.tree)
        self.is_staging = True
        try:
            return stager.take()
        finally:
            self.is_staging = False

    def _set_trouble(self, trouble: str) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self._resources.report(urgent=False)
