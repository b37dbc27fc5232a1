"""Decides when a framework is to save for gpuq: now and then, and before the job is stopped."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from gpuq_hook import channel, names, program
from gpuq_hook.calls import Call

# After a save, the next is not due for this many times as long as it took.
REST = 50
# The first comes early, so that status soon says how the job will resume.
FIRST_SAVE_SECONDS = 10
LOOK_SECONDS = 0.25
MAX_STRIDE = 1000
OVERDUE_SECONDS = 1800
MAX_PAUSE_SECONDS = 3600


class Wish(IntEnum):
    """How much gpuq wants a save."""

    NONE = 0
    DUE = 1
    OVERDUE = 2
    BEFORE_STOP = 3


class Asker:
    """All ranks must call its methods at the same steps, since they agree through a collective call."""

    def __init__(self, call: Call, ranks: int, size: int) -> None:
        """`size` is about how many bytes a save takes."""
        self._call = call
        self._has_peers = ranks > 1
        self._size = size
        self._is_on = bool(channel.orders()["save_every"]) and ranks in (1, program.place()[1])
        self._saved_at = self._looked_at = time.monotonic()
        self._rest: float = min(channel.orders()["save_every"], FIRST_SAVE_SECONDS)
        self._stride = self._countdown = 1
        self._saved_step = call.step
        call.can_be_asked = self._is_on

    def listen(self, is_on: bool) -> None:
        """Tells the worker whether to wait for a save before it stops the job."""
        channel.tell("listening", is_on=is_on and self._is_on)
        if is_on and self._is_on and not program.is_declined(self._call.key):
            channel.tell("plan", text=self._call.plan)

    def note_save(self, step: int) -> None:
        """The job has saved by itself."""
        self._saved_at = time.monotonic()
        self._saved_step = step
        self._rest = max(self._rest, channel.orders()["save_every"])

    def after_step(self) -> Wish:
        """Looks only every so many steps, so that a quick step pays next to nothing."""
        self._countdown -= 1
        return self.look() if self._countdown <= 0 else Wish.NONE

    def look(self) -> Wish:
        if not self._is_on:
            return Wish.NONE
        now = time.monotonic()
        late = now - self._saved_at - self._rest
        wish = Wish.OVERDUE if late > OVERDUE_SECONDS else Wish.DUE if late > 0 else Wish.NONE
        if os.path.exists(channel.path_of(names.SAVE_REQUEST)):
            wish = Wish.BEFORE_STOP
        steps = max(self._stride - self._countdown, 1)
        fitting = int(LOOK_SECONDS * steps / max(now - self._looked_at, 1e-6))
        agreed, self._stride = self._highest(wish, max(1, min(fitting, 2 * steps, MAX_STRIDE)))
        self._countdown = self._stride
        self._looked_at = now
        return Wish(agreed)

    def save(self, wish: Wish, step: int, write: Callable[[str], str], marker: str = "") -> None:
        """`write` saves into the folder that it is given, and returns the path to resume from."""
        if wish is Wish.BEFORE_STOP:
            channel.carefully(channel.tell, "answering")
        if step != self._saved_step:
            self._write(step, write, marker)
        if wish is Wish.BEFORE_STOP:
            self._is_on = False
            channel.tell("answered")
            _wait_for_the_stop()

    def _write(self, step: int, write: Callable[[str], str], marker: str) -> None:
        began = time.monotonic()
        # The worker copies the save once more, and the job needs room for its own.
        (lacks_room,) = self._highest(shutil.disk_usage(program.job_folder()).free < 4 * self._size)
        if lacks_room:
            channel.tell(
                "warning", text="the node's disk has no room for the saves that gpuq asks for"
            )
            self._saved_at = time.monotonic()
            return
        folder = os.path.join(self._call.own_folder, f"step-{step}")

        def attempt() -> str:
            os.makedirs(folder, exist_ok=True)
            path = write(folder)
            if not program.place()[0]:
                os.stat(path)  # A framework that writes in the background has not saved yet.
            return path

        path = channel.carefully(attempt)
        (has_failed,) = self._highest(path is None)
        if has_failed:
            self._is_on = False
            shutil.rmtree(folder, ignore_errors=True)
            self.listen(False)
            channel.tell("warning", text=f"{self._call.framework} could not save when gpuq asked")
            return
        self.note_save(step)
        self._rest = max(channel.orders()["save_every"], REST * (self._saved_at - began))
        self._call.note_save(path, step, marker)
        if not int(os.environ.get("LOCAL_RANK") or 0):
            channel.carefully(self._call.delete_own_saves_but, folder)
        channel.tell("saved")

    def _highest(self, *values: int) -> list[int]:
        if not self._has_peers:
            return list(values)
        torch: Any = sys.modules["torch"]
        device = "cpu" if "gloo" in str(torch.distributed.get_backend()) else "cuda"
        shared = torch.tensor([int(value) for value in values], device=device)
        torch.distributed.all_reduce(shared, op=torch.distributed.ReduceOp.MAX)
        return list(shared.tolist())


def _wait_for_the_stop() -> None:
    """A step that is taken now would only be done again."""
    give_up_at = time.monotonic() + MAX_PAUSE_SECONDS
    while os.path.exists(channel.path_of(names.SAVE_REQUEST)) and time.monotonic() < give_up_at:
        time.sleep(0.05)
    # The worker removes the request just before it sends the stop signal.
    time.sleep(0.5)
