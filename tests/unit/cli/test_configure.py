"""How `up` merges its flags into the settings that it remembers."""

import sys

import pytest

from gpuq_cli.local import programs
from gpuq_cli.local.cluster import Cluster, Config
from gpuq_cli.local.configure import configure
from tests.rig.projects import make_files

STORE = "https://store.example"


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    keys = {"store_access_key": "key", "store_secret_key": "secret", "store_session_token": "old"}
    cluster.save(Config(store=STORE, workers=0, etcd_program=sys.executable, **keys))
    return cluster


@pytest.mark.parametrize(
    ("typed", "variables", "expected"),
    [
        ({"store": STORE}, {"store_profile": "other"}, ("key", "old", "")),
        ({"store": STORE, "store_profile": "lab"}, {}, ("", "", "lab")),
        ({"store_session_token": "new"}, {}, ("key", "new", "")),
        ({}, {"store_access_key": "other", "store_secret_key": "other"}, ("key", "old", "")),
        ({"store": STORE}, {"store_access_key": "new", "store_secret_key": "s"}, ("new", "", "")),
    ],
)
def test_the_stores_keys_change_only_when_the_user_means_it(cluster, typed, variables, expected):
    config = configure(cluster, {"port": 0} | typed | variables, print, set(variables))
    assert (config.store_access_key, config.store_session_token, config.store_profile) == expected


@pytest.mark.parametrize(
    ("present", "on_path", "moves"),
    [
        ("3.4.16", "3.4.23", True),
        ("3.4.16", "3.5.16", True),
        ("3.4.16", "3.6.1", False),
        ("3.4.23", "3.5.16", False),
        ("3.4.16", "3.5.2", False),
    ],
)
def test_up_moves_to_an_etcd_without_known_faults_that_can_read_the_data(
    tmp_path, monkeypatch, present, on_path, moves
):
    files = {"old/etcd": present, "new/etcd": on_path}
    make_files(tmp_path, {n: f"#!/bin/sh\necho etcd Version: {v}" for n, v in files.items()})
    for name in files:
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "new"))
    chosen = programs.better_etcd(str(tmp_path / "old/etcd"))
    assert chosen == str(tmp_path / ("new" if moves else "old") / "etcd")
