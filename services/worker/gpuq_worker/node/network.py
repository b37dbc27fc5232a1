"""This node's address and interfaces."""

import socket
from contextlib import suppress
from pathlib import Path

import psutil

from gpuq_sdk.errors import StateError


def own_address(towards: str) -> str:
    """The address from which this node would dial HOST:PORT. Nothing is sent."""
    host, _, port = towards.rpartition(":")
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise StateError(
            f"cannot tell this node's address ({error}); give --peer-address"
        ) from None


def interface_with(address: str) -> str:
    """Returns "" for a host name, or for an address that is not this node's own."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(e.address == address for e in own)), "")


def default_interface() -> str:
    """The interface of IPv4's default route, or "" if there is none."""
    with suppress(OSError):
        rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        defaults = [(int(row[6]), row[0]) for row in rows if not int(row[1] + row[7], 16)]
        return min(defaults, default=(0, ""))[1]
    return ""
