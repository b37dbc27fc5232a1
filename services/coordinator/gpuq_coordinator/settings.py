"""The coordinator's settings, once they have been read and checked."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc

from gpuq_coordinator.rules.model.records import Settings
from gpuq_coordinator.store.bucket import StoreSettings
from gpuq_sdk.contract import DEFAULT_PORT
from gpuq_sdk.join import is_loopback, split_address
from gpuq_sdk.v1.fleet_pb2 import Role


class ConfiguredToken(NamedTuple):
    """A token whose secret comes from a file, and not from `gpuqctl token create`."""

    name: str
    role: Role.ValueType
    secret: str


@dataclass(frozen=True)
class WebSettings:
    """Where HTTP is served."""

    host: str
    port: int
    distance: int
    """The HTTP port minus the gRPC port. A tunnel is assumed to keep this difference."""
    url: str
    """The web page's URL, if browsers do not find the page beside the gRPC port."""

    @property
    def tls(self) -> bool:
        return not is_loopback(self.host)

    def url_beside(self, address: str) -> str:
        host, port = split_address(address)
        if not (self.tls or is_loopback(host)):
            host = self.host
        beside = (
            f"{'https' if self.tls else 'http'}://{host}:{(port or DEFAULT_PORT) + self.distance}"
        )
        return self.url or beside


@dataclass(frozen=True)
class Config:
    """All settings of one coordinator."""

    listen: str
    addresses: list[str]
    """The addresses that go into join strings: this coordinator's own, and then the others'."""
    server_name: str
    ca: bytes
    """The CA's certificate, in DER."""
    certificate: Path
    key: Path
    credentials: grpc.ServerCredentials
    etcd: list[str]
    etcd_credentials: grpc.ChannelCredentials | None
    etcd_quota: int
    store: StoreSettings
    web: WebSettings | None
    tokens: list[ConfiguredToken]
    """The configured tokens. The admin's token comes first."""
    rules: Settings
    keep: float
    second_look: float
