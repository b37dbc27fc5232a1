"""The one line of sh that installs gpuq on a bare Linux machine and starts its workers."""

import shlex
from collections.abc import Sequence

from gpuq_sdk.v1.fleet_service_pb2 import Installer

CONNECT_SECONDS = 15


def curl(pin: str) -> list[str]:
    # With -k, curl skips the public CAs but still insists on the pinned key.
    trust = ["-k", "--pinnedpubkey", pin] if pin else []
    return ["curl", "-sSg", "--connect-timeout", str(CONNECT_SECONDS), *trust]


def line(installer: Installer, join: str, flags: Sequence[str] = ()) -> str:
    """More of the worker's flags can be added at the end of the line.

    The token travels in a variable, which `ps` does not show. `curl | sh` would exit with 0 when curl
    fails, so the line has sh run `exit 1` in that case.
    """
    tries = [shlex.join([*curl(installer.pin), "-f", url]) for url in installer.urls]
    fetch = " || ".join([*tries, "echo exit 1"])
    return f'GPUQ_JOIN={shlex.quote(join)} sh -c "$({fetch})" {shlex.join(["gpuq", *flags])}'
