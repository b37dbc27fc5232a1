"""How `up` merges its flags into the settings that it remembers."""

import json
import sys

import pytest

from gpuq_cli.local.cluster import Cluster, Config
from gpuq_cli.local.configure import configure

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


def test_settings_that_the_first_release_lacks_are_stored_only_when_set(cluster):
    stored = json.loads(cluster.config_file.read_text())
    assert "store_session_token" in stored and "store_profile" not in stored
