"""The keeper with its processes. A case kills orphans as a worker does, so it needs a process of its own."""

import asyncio
import errno
import os
import signal
import sys
from pathlib import Path

from gpuq_worker.keeper import tree
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Order
from gpuq_worker.runtime.keeper_client import KeeperClient

REAL_PROGRAMS = {
    "writes and fails": "open('file', 'w').write('text'); print('ready'); exit(3)",
    "waits": "import time; print('ready'); time.sleep(60)",
    "exits on SIGTERM": "import signal, time; signal.signal(15, lambda *_: exit(0)); "
    "print('ready'); time.sleep(60)",
    "ignores SIGTERM": "import signal, time; signal.signal(15, lambda *_: 0); "
    "print('ready'); time.sleep(60)",
}


class Machine:
    def __init__(self, folder, command_of):
        self._folder, self._command_of, self._tasks = folder, command_of, []
        for name in ("locks", "trash"):
            (folder / name).mkdir(parents=True)

    async def start(self, program, revision=1, **fields):
        """Has a new keeper run the program. Returns once that has said that it is ready, or has ended."""
        keeper = KeeperClient(self._folder, self._folder)
        self._tasks.append(asyncio.create_task(keeper.keep_alive()))
        await keeper.ready.wait()
        self.work = self._folder / f"work{len(self._tasks)}"
        self.work.mkdir()
        self.log = self.work.with_suffix(".log")
        self.log.touch()
        places = str(self.log), str(self.work), str(self._folder / "running")
        order = Order([], *places, ["gpu"], revision, 1, self._command_of(program), **fields)
        ended = keeper.run(order, lambda: None)
        while not (ended.done() or self.log.read_text()):
            await asyncio.sleep(0.01)
        return keeper, ended


async def case_a_program_runs_in_its_folder_and_leaves_its_log_and_status(machine):
    keeper, ended = await machine.start("writes and fails")
    exit = await ended
    assert (exit.started, exit.status, exit.asked, exit.killed) == (True, 3, False, False)
    assert (machine.log.read_text(), (machine.work / "file").read_text()) == ("ready\n", "text")
    assert not await keeper.is_intact()


async def case_a_missing_program_does_not_start(machine):
    exit = await (await machine.start("absent"))[1]
    assert (exit.started, exit.errno) == (False, errno.ENOENT)


async def case_the_stop_signal_kills_or_is_handled_or_is_followed_by_sigkill(machine):
    for program, grace, expected in (
        ("waits", 30, (-signal.SIGTERM, False, False)),
        ("exits on SIGTERM", 30, (0, True, False)),
        ("ignores SIGTERM", 1, (-signal.SIGKILL, True, True)),
    ):
        keeper, ended = await machine.start(program)
        assert await keeper.is_intact()
        keeper.stop(grace)
        exit = await ended
        assert exit.asked and (exit.status, exit.handled, exit.killed) == expected


async def case_a_deadline_kills(machine):
    keeper, ended = await machine.start("waits")
    keeper.set_deadline(now())
    assert "--no-overlap" in (await ended).cause


async def case_a_later_order_takes_the_lock_and_an_earlier_one_does_not(machine):
    _, first = await machine.start("waits", revision=5)
    _, earlier = await machine.start("waits", revision=4)
    assert not (await earlier).started and not first.done()
    keeper, _ = await machine.start("waits", revision=6)
    assert "took its place" in (await first).cause and await keeper.is_intact()


async def case_a_job_ends_with_its_keeper(machine):
    keeper, ended = await machine.start("waits")
    (job,) = tree.descendants(keeper.pid)
    os.kill(keeper.pid, signal.SIGKILL)
    assert (await ended).cause == "its keeper died" and tree.look_up(job.pid) is None


def _real_command(program):
    return (
        [sys.executable, "-uc", REAL_PROGRAMS[program]] if program in REAL_PROGRAMS else [program]
    )


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](Machine(Path(sys.argv[2]), _real_command)))
