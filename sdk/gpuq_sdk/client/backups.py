"""Writes and reads backup files: a gzip stream of BackupPart messages, each after its length."""

import gzip
import io
import zlib
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError

from gpuq_sdk.errors import AlreadyExistsError, InvalidArgumentError
from gpuq_sdk.files import write_private
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1 import fleet_service_pb2 as api


def save(connection: Connection, file: Path, force: bool) -> None:
    if file.exists() and not force:
        raise AlreadyExistsError(
            f"{file} exists; add --force to overwrite it, or choose another name"
        )
    if not file.parent.is_dir():
        raise InvalidArgumentError(f"there is no folder {file.parent}; make it first")
    _find_leader(connection)
    content = io.BytesIO()
    with gzip.GzipFile("", "wb", 1, content) as stream:
        for response in connection.once(lambda to: to.fleet.Backup, api.BackupRequest()):
            part = response.part.SerializeToString()
            stream.write(len(part).to_bytes(4, "big") + part)
    write_private(file, content.getvalue())


def load(connection: Connection, file: Path, note: Callable[[str], None]) -> int:
    requests = []
    try:
        with gzip.open(file) as stream:
            while length := stream.read(4):
                part = api.BackupPart.FromString(stream.read(int.from_bytes(length, "big")))
                requests.append(api.RestoreRequest(part=part))
    except (gzip.BadGzipFile, EOFError, zlib.error, DecodeError):
        raise InvalidArgumentError(f"{file} is not a whole file from `gpuqctl backup`") from None
    _find_leader(connection)
    (response,) = connection.once(lambda to: to.fleet.Restore, iter(requests))
    _find_leader(connection)
    if response.warning:
        note(response.warning)
    return int(response.jobs)


def _find_leader(connection: Connection) -> None:
    connection.call(lambda to: to.fleet.GetCluster, api.GetClusterRequest())
