"""The address at which the other nodes of a network reach this one."""

import socket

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
