"""The coordinator's settings, once they have been read and checked."""

import base64
import hashlib
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import grpc

from gpuq_coordinator.etcd.sealing import Keyring
from gpuq_coordinator.rules.model.records import Settings
from gpuq_coordinator.store.bucket import StoreSettings
from gpuq_sdk.contract.limits import DEFAULT_PORT
from gpuq_sdk.errors import StateError
from gpuq_sdk.join import is_loopback, split_address
from gpuq_sdk.v1.fleet_pb2 import Join, Role
from gpuq_sdk.v1.fleet_service_pb2 import Installer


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
    etcd_copy_file: Path
    keyring: Keyring
    store: StoreSettings
    web: WebSettings | None
    tokens: list[ConfiguredToken]
    """The configured tokens. The admin's token comes first."""
    rules: Settings
    keep: float
    second_look: float
    rented_file: Path | None
    """It exists while machines are rented, so that `down` knows even if the coordinator is away."""

    def join(self, secret: str) -> Join:
        return Join(
            addresses=self.addresses, ca=self.ca, token=secret, server_name=self.server_name
        )

    def installer(self) -> Installer | None:
        """Where a bare machine gets gpuq. None without HTTP, or half way through a renewal."""
        if self.web is None:
            return None
        if not self.web.tls:
            return Installer(urls=[f"{self.web.url_beside(self.addresses[0])}/join"])
        # A proxy in front of the web page would show its own key, so nodes go past it.
        urls = [f"{replace(self.web, url='').url_beside(each)}/join" for each in self.addresses]
        try:
            return Installer(urls=urls, pin=_pin(self.certificate.read_bytes()))
        except (OSError, ValueError):
            return None

    def required_installer(self) -> Installer:
        if (installer := self.installer()) is None:
            raise StateError(
                "machines install gpuq from the coordinator's web port; start the coordinator "
                "without --web-listen off, and with a certificate that it can read"
            )
        return installer


@lru_cache(maxsize=1)
def _pin(certificate: bytes) -> str:
    """The hash of the certificate's key, which a renewal keeps, in the form that curl takes."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    key = x509.load_pem_x509_certificate(certificate).public_key()
    digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
    return f"sha256//{base64.b64encode(digest.digest()).decode()}"
