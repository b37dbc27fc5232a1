"""gpuq-coordinator: its flags, and their checks."""

import asyncio
import configparser
import gc
import os
import re
from pathlib import Path
from typing import Any

import click
import grpc
from minio.credentials.providers import AWSConfigProvider, Provider, StaticProvider

from gpuq_coordinator.etcd.sealing import Keyring
from gpuq_coordinator.rules.model.records import Settings
from gpuq_coordinator.server import Server
from gpuq_coordinator.settings import Config, ConfiguredToken, WebSettings
from gpuq_coordinator.store.bucket import StoreSettings
from gpuq_host import program
from gpuq_host.logs import start_logging
from gpuq_host.program import DURATION, SIZE, setting
from gpuq_sdk.contract.limits import (
    DEFAULT_PORT,
    DISTRIBUTION,
    MIN_WORKER_TTL,
    URL_SECONDS,
    check_name,
    version,
)
from gpuq_sdk.contract.machines.regions import region_in
from gpuq_sdk.contract.sources import parse_hosts
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.join import home, read_ca, split_address, with_port
from gpuq_sdk.v1.fleet_pb2 import ROLE_ADMIN, ROLE_WORKER

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
MIN_TOKEN = 24


@click.command("gpuq-coordinator", context_settings={"show_default": True})
@click.version_option(package_name=DISTRIBUTION)
@setting("--etcd", required=True, help="etcd's members, as HOST:PORT,HOST:PORT.")
@setting("--etcd-ca", type=FILE, help="etcd's CA certificate. Without it, etcd is plain text.")
@setting("--etcd-cert", type=FILE, help="A client certificate for etcd.")
@setting("--etcd-key", type=FILE, help="Its key.")
@setting("--etcd-quota", type=SIZE, default="2G", help="etcd's quota; submits stop at 80% of it.")
@setting(
    "--etcd-copy-file",
    type=Path,
    help="Holds an old etcd's data while it is defragmented. Default: GPUQ_HOME/etcd-copy.db.",
)
@setting("--store", required=True, help="The S3 store's URL.")
@setting("--store-public-url", default="", help="Its URL for workers and clients, if different.")
@setting("--store-ca", type=FILE, help="Its CA certificate, if the system does not trust it.")
@setting("--store-region", default="", help="Its region. Default: the URL's, or AWS_REGION.")
@setting("--store-access-key", also="AWS_ACCESS_KEY_ID", default="", help="Its access key.")
@setting("--store-secret-key", also="AWS_SECRET_ACCESS_KEY", default="", help="Its secret key.")
@setting("--store-session-token", default="", help="With temporary keys, their session token.")
@setting(
    "--store-profile", also="AWS_PROFILE", default="", help="Or a profile in ~/.aws/credentials."
)
@setting("--bucket", default="gpuq", help="The bucket; made if it does not exist.")
@setting("--prefix", default="gpuq", help="The start of every key, in etcd and in the bucket.")
@setting("--listen", default=f"127.0.0.1:{DEFAULT_PORT}", help="The address to serve gRPC on.")
@setting("--advertise", default="", help="This coordinator's address, then the others', by commas.")
@setting("--web-listen", default="", help="The address for HTTP, or off. Default: two ports above.")
@setting("--web-url", default="", help="The web page's URL, if it is behind a proxy.")
@setting("--tls-cert", type=FILE, required=True, help="The certificate; reread when it changes.")
@setting("--tls-key", type=FILE, required=True, help="Its key.")
@setting("--tls-ca", type=FILE, required=True, help="The CA that signed it, for join strings.")
@setting("--tls-server-name", default="", help="The name in it for clients to expect.")
@setting(
    "--admin-token-file", type=FILE, required=True, help="Holds the secret of the token admin."
)
@setting("--local-token-file", type=FILE, help="Holds the secret for this machine's own workers.")
@setting(
    "--secret-key-file",
    type=FILE,
    help="Holds the key that encrypts secrets and variables, and any earlier keys on further lines.",
)
@setting("--worker-ttl", type=DURATION, default="15s", help="How long a worker may be silent.")
@setting("--upload-timeout", type=DURATION, default="10m", help="How long an upload may stall.")
@setting(
    "--keep", type=DURATION, default="0", help="Remove jobs this long after they end; 0: never."
)
@setting(
    "--second-look",
    type=DURATION,
    default=f"{URL_SECONDS + 60}s",
    help="When to look again for abandoned uploads.",
)
@setting(
    "--allow-host",
    default="",
    help="Private hosts that every user's URLs may name, as HOST or HOST:PORT, by commas.",
)
@setting("--rented-file", type=Path, hidden=True)
@setting("--log-json", is_flag=True, help="Log as JSON lines.")
@setting("--log-debug", is_flag=True, help="Log each retry and wait too.")
def command(log_json: bool, log_debug: bool, **flags: Any) -> None:
    """Runs a gpuq coordinator. Run several on one etcd for fail-over."""
    start_logging(log_json, log_debug)
    config = _configure(flags)

    # Collect garbage rarely: a full collection walks every job, and heartbeats wait meanwhile.
    gc.set_threshold(20_000, 50, 100)

    async def serve() -> None:
        await Server(config).run()
        # Exit at once, since all state is in etcd. A normal exit would log every call that has
        # outlived gRPC's stop(), and would wait for threads that are blocked on the store.
        os._exit(0)

    asyncio.run(serve())


def main() -> None:
    program.run(command)


def _configure(flags: dict[str, Any]) -> Config:
    if flags["worker_ttl"] < MIN_WORKER_TTL:
        raise InvalidArgumentError(f"--worker-ttl must be at least {MIN_WORKER_TTL}s, etcd's least")
    if flags["upload_timeout"] < 1:
        raise InvalidArgumentError("--upload-timeout must be at least 1s")
    listen = with_port(flags["listen"], DEFAULT_PORT)
    port = int(listen.rpartition(":")[2])
    if not flags["advertise"] and listen.startswith(("0.0.0.0:", "[::]:")):
        raise InvalidArgumentError(f"give --advertise HOST:{port}, the address that workers dial")
    files = (("admin", ROLE_ADMIN, "admin_token_file"), ("local", ROLE_WORKER, "local_token_file"))
    members = [each.strip().rpartition("://")[2] for each in flags["etcd"].split(",")]
    keys = _secrets(flags["secret_key_file"]) if flags["secret_key_file"] else []
    return Config(
        listen=listen,
        addresses=[*{with_port(a, port): None for a in (flags["advertise"] or listen).split(",")}],
        server_name=flags["tls_server_name"],
        ca=read_ca(flags["tls_ca"]),
        certificate=flags["tls_cert"],
        key=flags["tls_key"],
        credentials=_server_credentials(flags["tls_cert"], flags["tls_key"]),
        etcd=[with_port(each, 2379) for each in members],
        etcd_credentials=_etcd_credentials(flags),
        etcd_quota=flags["etcd_quota"],
        etcd_copy_file=flags["etcd_copy_file"] or home() / "etcd-copy.db",
        keyring=Keyring(keys),
        store=StoreSettings(
            url=flags["store"],
            public_url=flags["store_public_url"],
            bucket=flags["bucket"],
            prefix=check_name("prefix", flags["prefix"]),
            region=_store_region(flags),
            keys=_store_keys(flags),
            ca=flags["store_ca"],
        ),
        web=_web(flags, listen),
        tokens=[ConfiguredToken(n, role, _secret(flags[f])) for n, role, f in files if flags[f]],
        rules=Settings(
            flags["worker_ttl"],
            flags["upload_timeout"],
            version(),
            bool(keys),
            parse_hosts(flags["allow_host"]),
        ),
        keep=flags["keep"],
        second_look=flags["second_look"],
        rented_file=flags["rented_file"],
    )


def _store_region(flags: dict[str, Any]) -> str:
    of_shell = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return str(flags["store_region"] or region_in(flags["store"]) or of_shell or "us-east-1")


def _store_keys(flags: dict[str, Any]) -> Provider:
    access, secret, token = (
        flags[f"store_{n}"] for n in ("access_key", "secret_key", "session_token")
    )
    if access and secret:
        # The shell's session token goes only with the shell's own key.
        if access == os.environ.get("AWS_ACCESS_KEY_ID"):
            token = token or os.environ.get("AWS_SESSION_TOKEN")
        return StaticProvider(access, secret, token or None)
    if access or secret or not flags["store_profile"]:
        raise InvalidArgumentError(
            "give --store-access-key and --store-secret-key, or else --store-profile"
        )
    profile = AWSConfigProvider(profile=flags["store_profile"])
    try:
        profile.retrieve()
    except (ValueError, configparser.Error):
        raise InvalidArgumentError(
            f"the AWS credentials file has no keys for the profile {flags['store_profile']}; "
            "add them, or give --store-access-key and --store-secret-key"
        ) from None
    return profile


def _web(flags: dict[str, Any], listen: str) -> WebSettings | None:
    if flags["web_listen"] == "off":
        return None
    if flags["web_url"] and not re.fullmatch(r"https?://[\w.:\[\]-]+/?", flags["web_url"]):
        raise InvalidArgumentError("write --web-url like https://gpuq.example.org, with no path")
    own_host, _, own_port = listen.rpartition(":")
    host, port = split_address(flags["web_listen"] or own_host)
    port = port or int(own_port) + 2
    return WebSettings(host, port, port - int(own_port), flags["web_url"].rstrip("/"))


def _secret(file: Path) -> str:
    return _checked(file.read_text(errors="replace").strip(), file)


def _secrets(file: Path) -> list[str]:
    words = file.read_text("utf-8-sig", errors="replace").split()
    return [_checked(word, file) for word in words or [""]]


def _checked(secret: str, file: Path) -> str:
    if len(secret) < MIN_TOKEN or not (secret.isascii() and secret.isprintable()):
        raise InvalidArgumentError(
            f"{file} must hold a secret of at least {MIN_TOKEN} characters; "
            "restore your copy of it, or make one with `openssl rand -hex 24`"
        )
    return secret


def _server_credentials(certificate: Path, key: Path) -> grpc.ServerCredentials:
    """Each new connection checks whether the certificate has been renewed."""
    loaded_at = 0

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        nonlocal loaded_at
        changed_at = max(os.stat(file).st_mtime_ns for file in (certificate, key))
        if changed_at == loaded_at:
            return None
        loaded_at = changed_at
        return grpc.ssl_server_certificate_configuration(
            [(key.read_bytes(), certificate.read_bytes())]
        )

    first = fetch()
    assert first is not None
    return grpc.dynamic_ssl_server_credentials(first, fetch)  # type: ignore[arg-type]


def _etcd_credentials(flags: dict[str, Any]) -> grpc.ChannelCredentials | None:
    ca, key, cert = (flags[name] for name in ("etcd_ca", "etcd_key", "etcd_cert"))
    if bool(key) != bool(cert):
        raise InvalidArgumentError("give both --etcd-cert and --etcd-key, or neither")
    if not (ca or cert or "https://" in flags["etcd"]):
        return None
    return grpc.ssl_channel_credentials(*(file and file.read_bytes() for file in (ca, key, cert)))
