"""Runs a shell or a command inside a job, with this process's terminal or pipes."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import asyncssh

from gpuq_cli.inside.connecting import start_ssh, why_closed
from gpuq_sdk.transport.tunnels import BLOCK, Tunnel

Process = asyncssh.SSHClientProcess[bytes]


async def run(tunnel: Tunnel, command: str | None) -> int:
    """Returns the command's exit code."""
    # Windows has no termios. Its users get a terminal from ssh, through `gpuqctl ssh-config`.
    has_terminal = os.name == "posix" and sys.stdin.isatty() and sys.stdout.isatty()
    async with await start_ssh(tunnel) as connection:
        try:
            process: Process = await connection.create_process(
                command,
                term_type=os.environ.get("TERM", "xterm") if has_terminal else None,
                term_size=tuple(os.get_terminal_size()) if has_terminal else (),
                encoding=None,
            )
            with _raw_terminal(process) if has_terminal else nullcontext():
                loop = asyncio.get_running_loop()
                # A thread reads stdin, since an event loop cannot wait for a file or a Windows console.
                threading.Thread(target=_send_input, args=(process, loop), daemon=True).start()
                await asyncio.gather(_copy(process.stdout, 1), _copy(process.stderr, 2))
                await process.wait_closed()
        except asyncssh.Error:
            raise why_closed(tunnel) from None
    if process.exit_status is None:
        raise why_closed(tunnel)
    return process.exit_status


@contextmanager
def _raw_terminal(process: Process) -> Iterator[None]:
    """Passes every key on, Ctrl-C included, and every change of the window's size."""
    import termios
    import tty

    def resize() -> None:
        with suppress(OSError):
            process.change_terminal_size(*os.get_terminal_size())

    before = termios.tcgetattr(0)
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resize)
    # Exiting by an exception puts the terminal back as it was.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sys.exit, 128 + signal.SIGTERM)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _send_input(process: Process, loop: asyncio.AbstractEventLoop) -> None:
    sent = threading.Event()

    async def send(data: bytes) -> None:
        with suppress(OSError, asyncssh.Error):
            if not data:
                process.stdin.write_eof()
                return
            process.stdin.write(data)
            await process.stdin.drain()
            sent.set()

    with suppress(RuntimeError):  # The command has ended, and the loop with it.
        while True:
            try:
                data = os.read(0, BLOCK)
            except OSError:
                data = b""
            sent.clear()
            loop.call_soon_threadsafe(lambda data=data: loop.create_task(send(data)))  # type: ignore[misc]
            sent.wait()


async def _copy(source: asyncssh.SSHReader[bytes], descriptor: int) -> None:
    while data := await source.read(BLOCK):
        while data:
            data = data[os.write(descriptor, data) :]
