"""The ports on which the nodes of one job greet each other."""

from types import SimpleNamespace

from tests.sim.fakes import network
from tests.sim.fakes.kernel import current, serials

_listening = {}


def listen(job_id):
    port = 1024 + next(serials) % 60_000
    _listening[port] = current()
    return SimpleNamespace(getsockname=lambda: ("", port))


async def start_server(greet, sock):
    return SimpleNamespace(close=lambda: _listening.pop(sock.getsockname()[1], None))


async def reach(address, port, expected):
    peer = _listening.get(port)
    if peer is None or peer.status is not None:
        return "Connection refused"
    return "no answer" if peer.is_stopped or network.is_cut(current().name, peer.name) else ""
