"""A network link on loopback that can be slowed, delayed or cut."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress


class Link:
    """Forwards ports. All its connections share one `rate`, in bytes a second, each way.

    Bytes arrive half of `round_trip` after they were sent. The link loses nothing, and TCP's windows
    do not see its delay.
    """

    def __init__(self, rate=None, round_trip=0):
        self.rate, self._round_trip = rate, round_trip
        self.detours = {}
        """New connections to these ports go to others instead."""
        self.sent = 0
        self.received = 0
        self._up, self._down = threading.Event(), threading.Event()
        self._free_at = {self._up: 0.0, self._down: 0.0}
        self._lock = threading.Lock()
        self._listeners, self._connections = [], []
        self.mend()

    def to(self, port, host="127.0.0.1"):
        """An address that leads to this port."""
        listener = socket.socket()
        # Small buffers, or a slow link would swallow megabytes at full speed.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        listener.bind((host, 0))
        listener.listen(64)
        self._listeners.append(listener)
        threading.Thread(target=self._accept, args=(listener, port), daemon=True).start()
        return f"{host}:{listener.getsockname()[1]}"

    def cut(self):
        """Nothing passes, and nobody is told."""
        self._up.clear()
        self._down.clear()

    def hold_replies(self):
        self._down.clear()

    def mend(self):
        self._up.set()
        self._down.set()

    def reset(self):
        """Breaks the open connections, with whatever they still carry."""
        with self._lock:
            doomed, self._connections = self._connections, []
        for each in doomed:
            _shut(each)

    def close(self):
        for listener in self._listeners:
            _shut(listener)
        self.reset()
        self.mend()

    def _accept(self, listener, port):
        with listener, suppress(OSError):
            while True:
                near, _ = listener.accept()
                threading.Thread(target=self._join, args=(near, port), daemon=True).start()

    def _join(self, near, port):
        with near, socket.socket() as far, suppress(OSError):
            time.sleep(self._round_trip)  # TCP's handshake.
            far.connect(("127.0.0.1", self.detours.get(port, port)))
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._connections += [near, far]
            back = threading.Thread(target=self._pump, args=(far, near, self._down), daemon=True)
            back.start()
            self._pump(near, far, self._up)
            back.join()

    def _pump(self, source, target, gate):
        with suppress(OSError), self._sender(target) as send:
            while data := source.recv(1 << 17 if self._round_trip else 1 << 15):
                gate.wait()
                with self._lock:
                    self.sent += len(data) * (gate is self._up)
                    self.received += len(data) * (gate is self._down)
                    due = max(self._free_at[gate], time.monotonic() - 0.01)
                    self._free_at[gate] = due = due + (len(data) / self.rate if self.rate else 0)
                if (pause := due - time.monotonic()) > 0:
                    time.sleep(pause)
                send(data)
        gate.wait()
        _shut(source)
        _shut(target)

    @contextmanager
    def _sender(self, target):
        def send_at(due, data):
            time.sleep(max(due - time.monotonic(), 0))
            target.sendall(data)

        if not self._round_trip:
            yield target.sendall
            return
        with ThreadPoolExecutor(1) as line:
            yield lambda data: line.submit(send_at, time.monotonic() + self._round_trip / 2, data)


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
