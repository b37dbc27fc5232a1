"""Merges the flags of `up` into the remembered settings, and checks them before anything starts."""

import os
import random
import re
import shutil
import socket
import subprocess
from collections.abc import Callable, Container, Iterable, Set
from dataclasses import replace
from typing import Any

from gpuq_cli.local import parts, programs
from gpuq_cli.local.cluster import LOOPBACK, Cluster, Config
from gpuq_host import supervision
from gpuq_sdk.contract.limits import MIN_WORKER_TTL, VARIABLE_NAME, check_name
from gpuq_sdk.contract.sources import parse_hosts
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.join import default_node_name, split_address

_ONLY_WITH_STORE = ("store_public_url", "store_ca")
_KEYS = ("store_access_key", "store_secret_key", "store_session_token", "store_profile")
_ACCOUNT = (*_KEYS, "store_region")


def configure(
    cluster: Cluster, flags: dict[str, Any], note: Callable[[str], None], from_variables: Set[str]
) -> Config:
    """`from_variables` names the flags that were not typed, but read from the environment."""
    old = cluster.load()
    flags = _with_whole_keys(flags, from_variables, old or Config())
    port = flags.pop("port", None)
    config = replace(old or Config(node=default_node_name()), **flags)
    _check(config, old, flags)
    if config.python and not (found := shutil.which(os.path.expanduser(config.python))):
        raise InvalidArgumentError(f"--python {config.python} is not a program; give its path")
    if config.python and found:
        config = replace(config, python=os.path.abspath(found))
    _check_what_jobs_get(cluster, config)

    running = supervision.recorded(cluster.processes)
    config = _with_ports(config, old, port, set(running))
    gpus = [] if config.workers == 0 else _list_gpus()
    if gpus and config.workers is not None and config.workers > len(gpus):
        raise InvalidArgumentError(
            f"this machine has {len(gpus)} GPUs; give --workers {len(gpus)} or fewer"
        )
    return replace(
        config,
        gpus=gpus,
        etcd_program=programs.better_etcd(_program(config.etcd_program, "etcd", note)),
        minio_program="" if config.store else _program(config.minio_program, "minio", note),
        nginx_program="" if config.store else _program(config.nginx_program, "nginx", note),
    )


def _with_whole_keys(
    flags: dict[str, Any], from_variables: Set[str], old: Config
) -> dict[str, Any]:
    """Drops the store's keys that are not meant for this cluster, and never mixes old keys with new."""
    ignored: Set[str] = set()
    if not flags.get("store"):
        # A shell's AWS_* variables may be for anything, so they count only beside --store.
        ignored = from_variables & {*_ACCOUNT} if old.store else {*_ACCOUNT}
    elif old.store_access_key:
        ignored = from_variables & {"store_profile"}
    flags = {name: value for name, value in flags.items() if name not in ignored}
    if flags.get("store_access_key") or flags.get("store_profile"):
        flags = dict.fromkeys(_KEYS, "") | flags
    if flags.get("store_access_key", "") == os.environ.get("AWS_ACCESS_KEY_ID") != "":
        token = flags["store_session_token"] or os.environ.get("AWS_SESSION_TOKEN", "")
        flags["store_session_token"] = token
    return flags


def _program(remembered: str, name: str, note: Callable[[str], None]) -> str:
    # Prefer the program that wrote the data, since another release might not read it.
    return remembered if os.access(remembered, os.X_OK) else programs.find(name, note)


def _check(config: Config, old: Config | None, flags: dict[str, Any]) -> None:
    if config.advertise and split_address(config.advertise)[0] in ("0.0.0.0", "[::]"):
        raise InvalidArgumentError("--advertise takes the name or address that other machines dial")
    if config.worker_ttl < MIN_WORKER_TTL or config.upload_timeout < 1:
        raise InvalidArgumentError(
            f"--worker-ttl must be at least {MIN_WORKER_TTL}s, and --upload-timeout 1s"
        )
    check_name("prefix", config.prefix)
    parse_hosts(config.allow_host)
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", config.bucket):
        raise InvalidArgumentError(
            "a bucket's name has 3 to 63 lower-case letters, digits, . and -"
        )
    has_keys = config.store_access_key and config.store_secret_key
    if config.store and not (has_keys or config.store_profile):
        raise InvalidArgumentError(
            "--store needs keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        )
    if not config.store and (given := [name for name in _ONLY_WITH_STORE if flags.get(name)]):
        raise InvalidArgumentError(f"--{given[0].replace('_', '-')} needs --store URL")
    places = [(bool(each.store), each.bucket, each.prefix) for each in (config, old or config)]
    if places[0] != places[1]:
        raise StateError(
            "this cluster's jobs have their data in another store, bucket or prefix; for a new "
            "cluster beside it, set GPUQ_HOME to another folder"
        )


def _check_what_jobs_get(cluster: Cluster, config: Config) -> None:
    for folder in config.mount:
        if not os.path.isdir(folder) or os.pathsep in folder:
            raise InvalidArgumentError(
                f"--mount {folder} is no folder, or has a colon; give the folders again, or --mount ''"
            )
    for name in config.pass_env:
        is_set = name in os.environ or name in cluster.passed_variables()
        if not (is_set and VARIABLE_NAME.fullmatch(name)) or name.startswith("GPUQ_"):
            raise InvalidArgumentError(
                "--pass-env takes the name of a variable that is set here, and none of gpuq's own; "
                f"export {name.partition('=')[0][:40]} first"
            )


def _with_ports(config: Config, old: Config | None, port: int | None, running: set[str]) -> Config:
    def ours(part: str, number: int) -> bool:
        return (
            old is not None
            and not running.isdisjoint({"front", "store"} if part == "store" else {part})
            and number in (old.port, old.store_port, old.web_port)
        )

    taken = not all(map(is_free, (config.port, config.store_port, config.web_port)))
    if port == 0 and (old is None or (taken and not running)):
        port = free_ports(3)
    if port:
        config = replace(config, port=port, store_port=port + 1, web_port=port + 2)
    needed = [
        ("coordinator", "coordinator", config.port),
        ("web page", "coordinator", config.web_port),
    ]
    if not config.store:
        needed.append(("store", "store", config.store_port))
    for what, part, number in needed:
        if not (ours(part, number) or is_free(number, config.listen_host)):
            raise StateError(
                f"port {number}, for the {what}, is in use or not allowed; stop what uses it, or "
                "give `--port P` (0 picks free ones)"
            )
    chosen = {config.port, config.store_port, config.web_port}
    etcd_ports = (config.etcd_port, config.etcd_peer_port)
    if not ("etcd" in running or (config.etcd_port and _are_free(etcd_ports, chosen))):
        first = free_ports(2, chosen)
        config = replace(config, etcd_port=first, etcd_peer_port=first + 1)
    chosen |= {config.etcd_port, config.etcd_peer_port}
    usable = config.minio_port and ("store" in running or is_free(config.minio_port))
    if not config.store and (not usable or config.minio_port in chosen):
        config = replace(config, minio_port=free_ports(1, chosen))
    return config


def _are_free(ports: Iterable[int], chosen: Container[int]) -> bool:
    """A port that has been chosen for another server is not bound yet, and is taken all the same."""
    return all(port not in chosen and is_free(port) for port in ports)


def is_free(port: int, host: str = LOOPBACK) -> bool:
    with socket.socket(socket.AF_INET6 if host.startswith("[") else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host.strip("[]"), port))
        except OSError:
            return False
    return True


def free_ports(count: int, chosen: Container[int] = ()) -> int:
    """The first of some free ports in a row, below the range that outgoing connections draw from."""
    while True:
        first = random.randrange(20_000, 32_000)
        if _are_free(range(first, first + count), chosen):
            return first


def _list_gpus() -> list[int]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("GPUQ_")}
    done = subprocess.run([*parts.WORKER, "--list-gpus"], capture_output=True, text=True, env=env)
    if done.returncode:
        raise StateError(done.stderr.strip().splitlines()[-1].removeprefix("error: "))
    return [int(index) for index in done.stdout.split()]
