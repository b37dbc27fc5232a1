"""Joins a socket to a gRPC stream, so that SSH can run over the stream. Both ends of a tunnel use it."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from gpuq_sdk.contract.units import KIB
from gpuq_sdk.errors import GpuqError, UnavailableError
from gpuq_sdk.transport.connection import Connection, Stubs

BLOCK = 256 * KIB
FINISH_SECONDS = 10


class _Socket(socket.socket):
    """One end of a socket pair. asyncssh needs its peer to have a host and a port."""

    def getpeername(self) -> tuple[str, int]:
        return "127.0.0.1", 0


class Tunnel:
    """One call whose messages have a field `data`. The caller reads and writes `socket`.

    Nothing is queued: while one side does not read, the other side's writes wait.
    """

    def __init__(self, connection: Connection, method: Callable[[Stubs], Any], first: Any) -> None:
        """`first` is the first request, which says what the tunnel is for."""
        theirs, self._ours = socket.socketpair()
        self.socket = _Socket(fileno=theirs.detach())
        self.error: GpuqError | None = None
        """Why the call has failed. It is set before `socket` reaches its end."""
        self._responses = connection.once(method, self._requests(first))
        self._receiver = threading.Thread(target=self._receive, daemon=True)

    def wait_for_answer(self) -> None:
        """Returns once the other end has sent something, and raises if the call is refused."""
        try:
            if (first := next(self._responses, None)) is None:
                raise UnavailableError("the job's worker has closed the connection; try again")
            self._ours.sendall(first.data)
        except BaseException:
            self.socket.close()
            self._close()
            raise

    def start(self) -> None:
        self._receiver.start()

    def finish(self) -> None:
        """Closes `socket`, and waits until the other end has had all that was written to it."""
        self.socket.close()
        self._receiver.join(FINISH_SECONDS)

    def _requests(self, first: Any) -> Iterator[Any]:
        yield first
        with suppress(OSError):
            while data := self._ours.recv(BLOCK):
                yield type(first)(data=data)

    def _receive(self) -> None:
        try:
            for response in self._responses:
                self._ours.sendall(response.data)
        except GpuqError as error:
            self.error = error
        except OSError:
            pass  # The caller has closed its socket, which also ends the requests.
        finally:
            self._close()

    def _close(self) -> None:
        with suppress(OSError):
            self._ours.shutdown(socket.SHUT_RDWR)
        self._ours.close()
