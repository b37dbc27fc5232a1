"""Stores' URLs, etcd's versions and failing disks, as their own documents describe them."""

import errno
import os
from types import SimpleNamespace

import pytest
from minio.credentials.providers import StaticProvider

from gpuq_cli.local import programs
from gpuq_coordinator.store.bucket import Store, StoreSettings
from gpuq_sdk.contract.machines.regions import region_in
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.v1.job_pb2 import OUTCOME_LOST
from gpuq_worker.attempt import endings
from gpuq_worker.checkpoint.capture import writers


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ("s3.dualstack.us-gov-east-1.amazonaws.com", "us-gov-east-1"),
        ("s3.us-west-004.backblazeb2.com", "us-west-004"),
        ("fsn1.your-objectstorage.com", "fsn1"),
        ("s3.amazonaws.com", ""),
        ("s3.example.org:9000", ""),
    ],
)
def test_a_stores_region_is_read_from_its_url(host, region):
    assert region_in(f"https://{host}") == region


def test_a_buckets_own_url_is_refused_with_the_remedy():
    url, keys = "https://runs.s3.eu-west-1.amazonaws.com", StaticProvider("a", "b")
    with pytest.raises(InvalidArgumentError, match="give the bucket with --bucket"):
        Store(StoreSettings(url, "", "gpuq", "gpuq", "eu-west-1", keys, None))


@pytest.mark.parametrize(
    ("version", "is_taken"), [("3.3.25", False), ("3.4.0", True), ("3.10.1", True)]
)
def test_an_etcd_on_the_path_is_taken_only_if_it_is_new_enough(
    tmp_path, monkeypatch, version, is_taken
):
    (etcd := tmp_path / "etcd").write_text(f"#!/bin/sh\necho etcd Version: {version}\n")
    etcd.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(programs, "_install", lambda *arguments: None)
    assert (programs.find("etcd", print) == str(etcd)) == is_taken


@pytest.mark.parametrize("number", [errno.EIO, errno.EROFS])
def test_a_failing_disk_is_the_nodes_fault_and_not_the_jobs(number):
    ending = endings.of_preparation(OSError(number, "failed"), "w")
    assert (ending.outcome, ending.node_fault) == (OUTCOME_LOST, True)


def test_on_nfs_a_refused_lease_is_not_taken_for_a_writer(tmp_path, monkeypatch):
    """There a lease is granted only while the server has delegated the file to this client."""
    (file := tmp_path / "model.pt").touch()
    mount = SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4")
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [mount])
    grants = iter([True])
    monkeypatch.setattr(writers, "_lease", lambda descriptor: next(grants, False))
    assert not writers.Writers(tmp_path, os.getpid).is_open(bytes(file))
