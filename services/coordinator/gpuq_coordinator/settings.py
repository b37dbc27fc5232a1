"""The coordinator's settings, once they have been read and checked."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc

from gpuq_coordinator.rules.state import Settings
from gpuq_coordinator.storage.store import StoreSettings
from gpuq_sdk.v1.fleet_pb2 import Role


class ConfiguredToken(NamedTuple):
    name: str
    role: Role.ValueType
    secret: str


@dataclass(frozen=True)
class Config:
    listen: str
    addresses: list[str]
    """For join strings: this coordinator's own address, then the others'."""
    server_name: str
    ca: bytes
    """In DER."""
    certificate: Path
    credentials: grpc.ServerCredentials
    etcd: list[str]
    etcd_credentials: grpc.ChannelCredentials | None
    etcd_quota: int
    store: StoreSettings
    tokens: list[ConfiguredToken]
    rules: Settings
    keep: float
