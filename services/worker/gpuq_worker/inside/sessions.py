"""Runs one SSH session's shell or command through the keeper, on a terminal or on pipes."""

import asyncio
import os
import secrets
import signal
import termios
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import asyncssh

from gpuq_sdk.contract.units import KIB
from gpuq_worker.keeper.visits import Visit
from gpuq_worker.prepare.launch import BASH_OR_SH
from gpuq_worker.runtime.place import Place
from gpuq_worker.runtime.process import Command

BLOCK = 64 * KIB
TERMINAL_DRAIN_SECONDS = 2
END_SECONDS = 1
# The node's own ~/.bashrc often puts conda or pyenv first on PATH, where the job's Python belongs.
_START_UP = "job_path=$PATH; [ -r ~/.bashrc ] && . ~/.bashrc; PATH=$job_path:$PATH; unset job_path"
_SHELL = """command -v bash > /dev/null || exec sh
exec bash -c 'exec bash --rcfile <(echo "$0")' "$1"
"""
T = TypeVar("T")
Session = asyncssh.SSHServerProcess[bytes]


@dataclass(frozen=True)
class Host:
    """The way from a tunnel's thread to the job, which belongs to the agent's event loop."""

    loop: asyncio.AbstractEventLoop
    place: Place
    root: str

    async def run(self, command: Command, streams: list[str]) -> int:
        """Returns the command's exit status. If this is cancelled, the command gets SIGHUP."""
        inodes = [os.stat(path).st_ino for path in streams]
        keeper, base = self.place.keeper, Visit(secrets.token_hex(8), [], {}, streams, inodes)
        visit = self.place.runtime.make_visit(command, base)

        async def wait() -> int:
            if self.place.ended.done():  # The keeper may have another job by now.
                return -signal.SIGKILL
            try:
                return await keeper.start_visit(visit)
            finally:
                keeper.hang_up(visit.id)

        return await self._in_agent(wait())

    async def wait_for_end(self) -> None:
        await self._in_agent(asyncio.wait([self.place.ended]))

    def _in_agent(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))


async def run_session(host: Host, session: Session) -> None:
    work = asyncio.create_task(_run(host, session))
    try:
        closed = asyncio.ensure_future(session.channel.wait_closed())
        await asyncio.wait([work, closed], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
    with suppress(OSError, asyncssh.Error, asyncio.CancelledError):
        status = await work
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            with suppress(TimeoutError):
                async with asyncio.timeout(END_SECONDS):
                    await host.wait_for_end()
                session.stderr.write(b"gpuq: the job's command has ended, and yours with it\r\n")
        # OpenSSH would exit with 255 for a signal, which hides the cause.
        session.exit(128 - status if status < 0 else status)
    session.close()


async def _run(host: Host, session: Session) -> int:
    arguments = ["/bin/sh", "-c", _SHELL, "sh", _START_UP]
    if session.command is not None:
        arguments = ["/bin/sh", "-c", BASH_OR_SH, "sh", "-c", session.command]
    variables = dict(host.place.variables)
    with ExitStack() as ours, ExitStack() as theirs:
        if session.term_type is None:
            (stdin, writer), (reader, stdout), (errors, stderr) = (os.pipe() for _ in range(3))
            near, far = [writer, reader, errors], [stdin, stdout, stderr]
            streams = [f"/proc/{os.getpid()}/fd/{each}" for each in far]
        else:
            terminal, its_other_side = os.openpty()
            near, far = [os.dup(terminal), terminal], [its_other_side]
            streams, variables["TERM"] = [os.ttyname(its_other_side)], session.term_type
            _resize(terminal, *session.term_size[:2])
        for descriptor in far:
            theirs.callback(os.close, descriptor)
        files = [ours.enter_context(open(each, "wb", buffering=0)) for each in near]
        for descriptor in near:
            os.set_blocking(descriptor, False)

        outputs = zip(near[1:], (session.stdout, session.stderr), strict=False)
        tasks = [asyncio.create_task(_feed(session, near[0], files[0].close))]
        tasks += (asyncio.create_task(_forward(*each)) for each in outputs)
        try:
            status = await host.run(Command(arguments, variables), streams)
            theirs.close()
            # As with sshd, a process in the background keeps a session on pipes open, but no terminal.
            limit = None if session.term_type is None else TERMINAL_DRAIN_SECONDS
            await asyncio.wait(tasks[1:], timeout=limit)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    return status


async def _feed(session: Session, descriptor: int, close: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    while True:
        try:
            data = await session.stdin.read(BLOCK)
        except asyncssh.TerminalSizeChanged as size:
            _resize(descriptor, size.width, size.height)
            continue
        except (asyncssh.BreakReceived, asyncssh.SignalReceived):
            continue
        if not data:
            close()
            return
        while data:
            await _ready(descriptor, loop.add_writer, loop.remove_writer)
            with suppress(BlockingIOError):
                data = data[os.write(descriptor, data) :]


async def _forward(descriptor: int, to: asyncssh.SSHWriter[bytes]) -> None:
    loop = asyncio.get_running_loop()
    while True:
        await _ready(descriptor, loop.add_reader, loop.remove_reader)
        try:
            data = os.read(descriptor, BLOCK)
        except BlockingIOError:
            continue
        except OSError:  # This is how a terminal says that its last process has closed it.
            return
        if not data:
            return
        to.write(data)
        await to.drain()


async def _ready(
    descriptor: int, watch: Callable[..., None], unwatch: Callable[[int], object]
) -> None:
    watch(descriptor, (ready := asyncio.Event()).set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)


def _resize(terminal: int, columns: int, rows: int) -> None:
    with suppress(termios.error, OverflowError):
        termios.tcsetwinsize(terminal, (rows, columns))
