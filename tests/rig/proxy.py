"""An HTTP proxy on loopback, which is the only way to some addresses."""

from base64 import b64encode
from contextlib import suppress

from tests.rig.link import Link
from tests.rig.rig import free_port


class Proxy(Link):
    def __init__(self):
        super().__init__()
        self._ports = {}
        self.url = f"http://ann:p%40ss@{self.to(None)}"

    def hide(self, port):
        """An address for this port that only the proxy can reach."""
        # 0.0.0.0 is this machine, but is no loopback name, for which no proxy is ever asked.
        address = f"0.0.0.0:{free_port()}"
        self._ports[address] = port
        return address

    def _join(self, near, _):
        with near, suppress(OSError):
            request = b""
            while not request.endswith(b"\r\n\r\n") and (byte := near.recv(1)):
                request += byte
            address = request.decode().split()[1] if request.startswith(b"CONNECT") else ""
            if address in self._ports and b64encode(b"ann:p@ss") in request:
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                super()._join(near, self._ports[address])
            else:
                near.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
