"""Encodes, decodes and saves join strings, and parses HOST:PORT addresses.

A join string is one word that holds the coordinators' addresses, the cluster's CA and a token.
"""

import base64
import binascii
import os
import re
import socket
from pathlib import Path

from google.protobuf.message import DecodeError

from gpuq_sdk.errors import InvalidArgumentError, UnavailableError
from gpuq_sdk.files import write_private
from gpuq_sdk.v1.fleet_pb2 import Join

PREFIX = "gpuq1_"
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(?::([0-9]{1,5}))?")


def home() -> Path:
    """The folder of the saved login and of the embedded cluster."""
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.environ.get("GPUQ_HOME") or f"{data}/gpuq").expanduser().absolute()


def cache_folder() -> Path:
    """The folder of what gpuq has downloaded or built, and can get again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gpuq"


def encode(join: Join) -> str:
    return PREFIX + base64.urlsafe_b64encode(join.SerializeToString()).decode().rstrip("=")


def decode(text: str) -> Join:
    # Remove the line breaks that terminals and mail add, and any GPUQ_JOIN= or quotes pasted with it.
    word = "".join(text.lstrip("\ufeff").split()).removeprefix("GPUQ_JOIN=").strip("'\"")
    try:
        join = Join.FromString(base64.urlsafe_b64decode(word.removeprefix(PREFIX) + "=="))
    except (binascii.Error, DecodeError, ValueError):
        join = Join()
    if not (
        word.startswith(PREFIX)
        and join.addresses
        and join.ca
        and re.fullmatch(r"[!-~]+", join.token)  # Printable ASCII, without spaces.
    ):
        raise InvalidArgumentError(
            f"that is not a whole join string; copy all of the word that starts with {PREFIX} "
            "from `gpuqctl token create`"
        )
    return join


def find(given: str | None = None) -> Join:
    """The given join string, else GPUQ_JOIN, else the saved login."""
    if text := given or os.environ.get("GPUQ_JOIN"):
        return decode(text)
    try:
        return decode((home() / "login").read_text())
    except FileNotFoundError:
        raise UnavailableError(
            "no cluster is running or known; start one with `gpuqctl up`, or join one with "
            "`gpuqctl login JOIN`"
        ) from None


def save(join: Join) -> None:
    write_private(home() / "login", encode(join) + "\n")


def read_ca(file: Path) -> bytes:
    """Reads a PEM certificate, and returns it in DER, which is the form in a join string."""
    import ssl

    try:
        return ssl.PEM_cert_to_DER_cert(file.read_text().strip())
    except ValueError:
        raise InvalidArgumentError(f"{file} must hold one certificate in PEM") from None


def ca_pem(join: Join) -> str:
    text = base64.b64encode(join.ca).decode()
    lines = [text[start : start + 64] for start in range(0, len(text), 64)]
    return "\n".join(["-----BEGIN CERTIFICATE-----", *lines, "-----END CERTIFICATE-----", ""])


def split_address(address: str) -> tuple[str, int | None]:
    match = _ADDRESS.fullmatch(address.strip())
    if match is None or int(match[2] or 0) > 65535:
        raise InvalidArgumentError(
            f"{address!r} is not an address; write it like gpuq.example.org:7440, with no scheme"
        )
    return match[1], int(match[2]) if match[2] else None


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"localhost|\[::1\]|127(\.[0-9]+){3}", host))


def with_port(address: str, default: int) -> str:
    host, port = split_address(address)
    return f"{host}:{port or default}"


def default_node_name(host: str = "") -> str:
    """The host name up to its first dot, with unusual characters replaced by dashes."""
    short = (host or socket.gethostname()).partition(".")[0]
    return re.sub(r"[^A-Za-z0-9_-]", "-", short).strip("-") or "node"
