"""The command line of each process in the embedded cluster."""

import hashlib
import os
import sys
from pathlib import Path

from gpuq_cli.local import front as nginx
from gpuq_cli.local import programs
from gpuq_cli.local.cluster import LOOPBACK, SERVER_NAME, Cluster, Config
from gpuq_host.supervision import Part
from gpuq_sdk import join as joins
from gpuq_sdk.contract.limits import version
from gpuq_sdk.files import write_private
from gpuq_sdk.v1.fleet_pb2 import Join

SERVERS = ("coordinator", "front", "store", "etcd")
"""The parts that are not workers, in the order in which they are stopped."""
WORKER = [sys.executable, "-P", "-m", "gpuq_worker"]


def local_join(cluster: Cluster, config: Config, token: str) -> Join:
    """A join string for this machine, which may not be able to reach its own advertised name."""
    return Join(
        addresses=[f"{LOOPBACK}:{config.port}"],
        ca=joins.read_ca(cluster.ca),
        token=cluster.secret(token),
        server_name=SERVER_NAME,
        store_address="" if config.store else f"{LOOPBACK}:{config.store_port}",
    )


def servers(cluster: Cluster, config: Config) -> list[Part]:
    minio = [] if config.store else [store(cluster, config), front(cluster, config)]
    return [etcd(cluster, config), *minio, coordinator(cluster, config)]


def etcd(cluster: Cluster, config: Config) -> Part:
    client, peer = (f"https://{LOOPBACK}:{p}" for p in (config.etcd_port, config.etcd_peer_port))
    flags = {
        "name": "gpuq",
        "data-dir": cluster.root / "etcd",
        "listen-client-urls": client,
        "advertise-client-urls": client,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"gpuq={peer}",
        "logger": "zap",
        "log-level": "warn",
        # The gateway would dial etcd with the server's certificate, and so admit requests in its
        # name.
        "enable-grpc-gateway": "false",
        # etcd keeps this many entries in memory; its default of 100,000 can take gigabytes.
        "snapshot-count": 5000,
    }
    for side in ("", "peer-"):
        flags[f"{side}cert-file"], flags[f"{side}key-file"] = cluster.certificate, cluster.key
        flags[f"{side}trusted-ca-file"], flags[f"{side}client-cert-auth"] = cluster.ca, "true"
    command = [config.etcd_program, *(f"--{name}={value}" for name, value in flags.items())]
    return Part("etcd", command, programs.ETCD_VARIABLES, cluster.log("etcd"))


def store(cluster: Cluster, config: Config) -> Part:
    address = f"{LOOPBACK}:{config.minio_port}"
    flags = ["--address", address, "--certs-dir", str(cluster.tls), "--quiet"]
    env = {
        "MINIO_ROOT_USER": "gpuq",
        "MINIO_ROOT_PASSWORD": cluster.secret("store"),
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        **_restart_on_renewal(cluster),
    }
    command = [config.minio_program, "server", *flags, str(cluster.root / "store")]
    return Part("store", command, env, cluster.log("store"))


def front(cluster: Cluster, config: Config) -> Part:
    file, text = cluster.root / "front" / "nginx.conf", nginx.settings(config)
    if not (file.exists() and file.read_text() == text):
        write_private(file, text)
    command = [config.nginx_program, "-e", "stderr", "-p", str(file.parent), "-c", str(file)]
    env = {"GPUQ_SETTINGS": _digest(file), **_restart_on_renewal(cluster)}
    return Part("front", command, env, cluster.log("front"))


def coordinator(cluster: Cluster, config: Config) -> Part:
    external = bool(config.store)
    settings = {
        "etcd": f"{LOOPBACK}:{config.etcd_port}",
        "etcd_ca": cluster.ca,
        "etcd_cert": cluster.certificate,
        "etcd_key": cluster.key,
        "store": config.store or f"https://{LOOPBACK}:{config.minio_port}",
        "store_public_url": config.store_public_url if external else config.public_store,
        "store_ca": config.store_ca if external else cluster.ca,
        "store_region": config.store_region if external else "us-east-1",
        "store_access_key": config.store_access_key if external else "gpuq",
        "store_secret_key": config.store_secret_key if external else cluster.secret("store"),
        "store_session_token": config.store_session_token if external else "",
        "store_profile": config.store_profile if external else "",
        "bucket": config.bucket,
        "prefix": config.prefix,
        "listen": f"{config.listen_host}:{config.port}",
        "advertise": config.public_address,
        "tls_cert": cluster.certificate,
        "tls_key": cluster.key,
        "tls_ca": cluster.ca,
        "tls_server_name": SERVER_NAME,
        "admin_token_file": cluster.secret_file("admin"),
        "local_token_file": cluster.secret_file("local"),
        "secret_key_file": cluster.secret_file("key"),
        "secret_keys": _digest(cluster.secret_file("key")),  # A change restarts it.
        "etcd_copy_file": cluster.root / "etcd-copy.db",
        "worker_ttl": f"{config.worker_ttl:f}",
        "upload_timeout": f"{config.upload_timeout:f}",
        "keep": f"{config.keep:f}",
        "allow_host": config.allow_host,
        "rented_file": cluster.rented,
        "release": version(),
    }
    env = {f"GPUQ_{name.upper()}": str(value) for name, value in settings.items()}
    env |= cluster.provider_variables()
    command = [sys.executable, "-P", "-m", "gpuq_coordinator"]
    return Part(
        "coordinator", command, env | _restart_on_renewal(cluster), cluster.log("coordinator")
    )


def workers(cluster: Cluster, config: Config) -> list[Part]:
    env = {
        "GPUQ_JOIN": joins.encode(local_join(cluster, config, "local")),
        "GPUQ_NODE": config.node,
        "GPUQ_STATE_DIR": str(cluster.node),
        "GPUQ_PYTHON": config.python,
    }
    later = {
        "GPUQ_TRUST_USERS": "1" if config.trust_users else "",
        "GPUQ_IGNORE_OCCUPIED": "1" if config.ignore_occupied else "",
        "GPUQ_PASS_ENV": " ".join(config.pass_env),
        "GPUQ_MOUNT": os.pathsep.join(config.mount),
    }
    # A variable that an earlier release did not set would restart a worker that runs a job.
    env |= {name: value for name, value in later.items() if value}
    env |= {
        name: value for name, value in cluster.passed_variables().items() if name in config.pass_env
    }
    if config.gpus:
        kinds = {f"gpu{i}": ["--gpu", str(i)] for i in config.gpus[: config.worker_count]}
    else:
        kinds = {f"cpu{i}": ["--cpu"] for i in range(config.worker_count)}
    named = {f"{config.node}-{suffix}": flags for suffix, flags in kinds.items()}
    return [
        Part(
            name, [*WORKER, *flags, "--name", name], env, cluster.log(name), upgrades_in_place=True
        )
        for name, flags in named.items()
    ]


def _restart_on_renewal(cluster: Cluster) -> dict[str, str]:
    return {"GPUQ_CERTIFICATE": _digest(cluster.certificate)}


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
