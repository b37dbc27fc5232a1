"""The embedded cluster's folder, and the settings that it remembers."""

import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from glob import glob
from pathlib import Path

from gpuq_sdk.contract.limits import DEFAULT_PORT, PROVIDER_PATH, is_provider_variable
from gpuq_sdk.errors import StateError
from gpuq_sdk.files import write_private
from gpuq_sdk.join import is_loopback, split_address

FORMAT = 1
LOOPBACK = "127.0.0.1"
SERVER_NAME = "coordinator.gpuq.internal"
"""A name that the certificate always has, so that a tunnel or a new host name breaks nothing."""


@dataclass(frozen=True)
class Config:
    """The embedded cluster's settings, as config.json stores them."""

    port: int = DEFAULT_PORT
    store_port: int = DEFAULT_PORT + 1
    web_port: int = DEFAULT_PORT + 2
    minio_port: int = 0
    """On loopback. Everyone but the coordinator reaches MinIO through the front, at `store_port`."""
    etcd_port: int = 0
    etcd_peer_port: int = 0
    advertise: str = ""
    node: str = ""
    workers: int | None = None
    """The number that --workers gave, or None for the default."""
    gpus: list[int] = field(default_factory=list)
    python: str = ""
    trust_users: bool = False
    ignore_occupied: bool = False
    pass_env: list[str] = field(default_factory=list)
    mount: list[str] = field(default_factory=list)
    etcd_program: str = ""
    minio_program: str = ""
    nginx_program: str = ""
    store: str = ""
    """Empty for the embedded MinIO."""
    store_public_url: str = ""
    store_ca: str = ""
    store_region: str = ""
    store_access_key: str = ""
    store_secret_key: str = ""
    store_session_token: str = ""
    store_profile: str = ""
    bucket: str = "gpuq"
    prefix: str = "gpuq"
    worker_ttl: float = 15
    upload_timeout: float = 600
    keep: float = 0
    allow_host: str = ""

    @property
    def host(self) -> str:
        return split_address(self.advertise)[0] if self.advertise else LOOPBACK

    @property
    def listen_host(self) -> str:
        if self.host != "[::1]" and is_loopback(self.host):
            return LOOPBACK
        return "[::]" if self.host.startswith("[") else "0.0.0.0"

    @property
    def public_address(self) -> str:
        return f"{self.host}:{self._forwarded_port or self.port}"

    @property
    def public_store(self) -> str:
        forwarded = self._forwarded_port not in (None, self.port) and self._forwarded_port
        return f"https://{self.host}:{forwarded + 1 if forwarded else self.store_port}"

    @property
    def worker_count(self) -> int:
        default = len(self.gpus) or (0 if self.advertise else 2)
        return default if self.workers is None else self.workers

    @property
    def _forwarded_port(self) -> int | None:
        return split_address(self.advertise)[1] if self.advertise else None


class Cluster:
    """The places of the embedded cluster's files."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.config_file = root / "config.json"
        self.tls = root / "tls"
        self.processes = root / "processes"
        self.logs = root / "logs"
        self.supervisor_record = root / "supervisor"
        self.status_file = root / "status.json"
        self.stopped = root / "stopped"
        self.node = root / "node"
        self.rented = root / "rented"
        """The coordinator keeps this file for as long as a pool has machines."""
        self.tunnels = root / "tunnels"
        self.tunnel_processes = root / "tunnel-processes"
        # MinIO looks for these two names.
        self.certificate = self.tls / "public.crt"
        self.key = self.tls / "private.key"
        self.ca = self.tls / "ca.crt"
        self.ca_key = self.tls / "ca.key"

    def load(self) -> Config | None:
        try:
            stored = json.loads(self.config_file.read_text())
            if (found := stored.pop("format")) != FORMAT:
                raise StateError(
                    f"{self.root} has format {found}, and this release reads format {FORMAT}; "
                    "upgrade gpuqctl"
                )
            return Config(**stored)
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise StateError(
                f"{self.config_file} is damaged; delete it, and give `gpuqctl up` its flags again"
            ) from None

    def save(self, config: Config) -> None:
        write_private(self.config_file, json.dumps({"format": FORMAT, **asdict(config)}, indent=2))

    def secret_file(self, name: str) -> Path:
        """Returns the file that holds this secret, and creates it on first use."""
        file = self.root / "secrets" / name
        if not file.exists():
            write_private(file, secrets.token_hex(24) + "\n")
        return file

    def secret(self, name: str) -> str:
        return self.secret_file(name).read_text().strip()

    def provider_variables(self) -> dict[str, str]:
        file = self.root / "secrets" / "providers"
        return dict(json.loads(file.read_text())) if file.exists() else {}

    def remember_provider_variables(self, env: Mapping[str, str]) -> None:
        """Keeps the providers' keys and programs, since a later `up` may come from a shell without."""
        given = {name: value for name, value in env.items() if is_provider_variable(name)}
        folders = os.get_exec_path(env)
        if any(glob("gpuq-provider-*", root_dir=folder) for folder in folders):
            given[PROVIDER_PATH] = os.pathsep.join(map(os.path.abspath, folders))
        if given:
            kept = {
                name: value for name, value in (self.provider_variables() | given).items() if value
            }
            write_private(self.root / "secrets" / "providers", json.dumps(kept, sort_keys=True))

    def passed_variables(self) -> dict[str, str]:
        file = self.root / "secrets" / "passed"
        return dict(json.loads(file.read_text())) if file.exists() else {}

    def remember_passed_variables(self, names: list[str], env: Mapping[str, str]) -> None:
        """Keeps the values for --pass-env, since a later `up` may come from a shell without."""
        known = self.passed_variables()
        if (values := {name: env.get(name, known.get(name, "")) for name in names}) != known:
            write_private(self.root / "secrets" / "passed", json.dumps(values))

    def log(self, part: str) -> Path:
        return self.logs / f"{part}.log"
