"""The SSH server at the worker's end of one tunnel.

It asks for no credentials and its key is thrown away, because the coordinator has already checked the
user's token, and TLS protects both halves of the tunnel.
"""

import asyncio
import logging
import os
import resource
import socket
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import asyncssh

from gpuq_worker.inside.sessions import Host, Session, run_session
from gpuq_worker.keeper.visits import CANNOT_RUN

# After the job's end, sessions have this long to tell their users how their commands ended.
FAREWELL_SECONDS = 0.2
MAX_DESCRIPTORS = 1024
logging.getLogger("asyncssh").setLevel(logging.ERROR)


class _Server(asyncssh.SSHServer):
    """Lets everyone in, and connects to any address for -L and -D. It listens nowhere, so -R is refused."""

    def begin_auth(self, username: str) -> bool:
        return False

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> bool:
        if not _has_descriptors_to_spare():
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_RESOURCE_SHORTAGE, "too many connections")
        return True


class _Files(asyncssh.SFTPServer):
    """Serves scp and sftp with the files as the job sees them. Relative paths start in its folder."""

    def __init__(self, host: Host, channel: asyncssh.SSHServerChannel[bytes]) -> None:
        super().__init__(channel)
        self._root, self._folder = os.fsencode(host.root), os.fsencode(host.place.folder)
        self._limits = host.place.limits

    def map_path(self, path: bytes) -> bytes:
        mapped = self._root + self._limits.on_node(self.realpath(path))
        if not self._limits.holds(mapped, to_read=True):
            raise asyncssh.SFTPPermissionDenied("that is not among the job's own files")
        return mapped

    def realpath(self, path: bytes) -> bytes:
        return os.path.normpath(os.path.join(self._folder, path))

    def open(self, path: bytes, pflags: int, attrs: asyncssh.SFTPAttrs) -> object:
        if not _has_descriptors_to_spare():
            raise asyncssh.SFTPFailure("too many files are open")
        return super().open(path, pflags, attrs)

    def setstat(self, path: bytes, attrs: asyncssh.SFTPAttrs) -> None:
        if not self._limits.user:
            super().setstat(path, attrs)
            return
        descriptor = os.open(self.map_path(path), os.O_RDONLY | os.O_NONBLOCK)
        try:
            self.fsetstat(SimpleNamespace(fileno=lambda: descriptor, flush=lambda: None), attrs)
        finally:
            os.close(descriptor)

    def lsetstat(self, path: bytes, attrs: asyncssh.SFTPAttrs) -> None:
        if not self._limits.user:
            super().lsetstat(path, attrs)
        elif not os.path.islink(self.map_path(path)):
            self.setstat(path, attrs)

    def fsetstat(self, file_obj: Any, attrs: asyncssh.SFTPAttrs) -> None:
        """Landlock does not stop a change of a file's mode or times, so the open file is checked."""
        if not self._limits.holds(b"/proc/self/fd/%d" % file_obj.fileno()):
            raise asyncssh.SFTPPermissionDenied("the job may only read that")
        super().fsetstat(file_obj, attrs)

    def symlink(self, oldpath: bytes, newpath: bytes) -> None:
        os.symlink(oldpath, self.map_path(newpath))

    def exit(self) -> None:
        # Without an exit status, OpenSSH's scp exits with 1 after a good copy.
        self.channel.exit(0)


def _has_descriptors_to_spare() -> bool:
    """The descriptors are the worker's own, and it would die with its job if they ran out."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return len(os.listdir("/proc/self/fd")) < min(limit, MAX_DESCRIPTORS) // 2


async def _start_session(host: Host, session: Session) -> None:
    if _has_descriptors_to_spare():
        await run_session(host, session)
    else:
        session.stderr.write(b"gpuq: too many connections are open on this worker; close some\n")
        session.exit(CANNOT_RUN)


async def serve(tunnel: socket.socket, host: Host) -> None:
    """Returns when the user has left, or the job has ended."""
    with suppress(asyncssh.Error, OSError):
        connection = await asyncssh.run_server(
            tunnel,
            server_factory=_Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            process_factory=partial(_start_session, host),
            sftp_factory=partial(_Files, host),
            allow_scp=True,
            encoding=None,
            line_editor=False,
            agent_forwarding=False,
            gss_host=None,
            config=None,
            # The other ciphers take several times the CPU time in asyncssh.
            encryption_algs=["aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr"],
            compression_algs=["none"],
        )
        async with connection:
            ends = (connection.wait_closed(), host.wait_for_end())
            closed, _ = tasks = [asyncio.ensure_future(each) for each in ends]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([closed], timeout=FAREWELL_SECONDS)
