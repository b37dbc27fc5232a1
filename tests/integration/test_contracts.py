"""The cases of tests/contracts, on the real etcd, MinIO and keeper."""

import asyncio
import secrets
import subprocess
import sys
from contextlib import closing

import grpc
import pytest
from minio.credentials.providers import StaticProvider

from gpuq_coordinator.etcd.client import Etcd
from gpuq_coordinator.store.bucket import Store, StoreSettings
from gpuq_sdk.snapshot.http import Http
from tests.contracts import cases_of, etcd, keeper, store
from tests.rig import Servers
from tests.rig.releases import ROOT


@pytest.fixture(scope="module")
def own_servers(tmp_path_factory):
    """The cases compact etcd, and count on being its only writers."""
    with closing(Servers(tmp_path_factory.mktemp("servers"))) as servers:
        yield servers


@pytest.mark.parametrize("case", cases_of(etcd))
def test_etcd(own_servers, case):
    async def run():
        cluster = own_servers.cluster
        files = (file.read_bytes() for file in (cluster.ca, cluster.key, cluster.certificate))
        address = f"127.0.0.1:{own_servers.config.etcd_port}"
        client = Etcd([address], grpc.ssl_channel_credentials(*files))
        try:
            await getattr(etcd, case)(client, f"/{case}/".encode())
        finally:
            await client.close()

    asyncio.run(run())


@pytest.mark.parametrize("case", cases_of(store))
def test_the_store(servers, case):
    url = f"https://127.0.0.1:{servers.config.minio_port}"
    keys = StaticProvider("gpuq", servers.cluster.secret("store"))
    prefix, ca = secrets.token_hex(4), servers.cluster.ca
    real = Store(StoreSettings(url, "", "gpuq", prefix, "us-east-1", keys, ca))
    asyncio.run(real.prepare())
    with closing(Http()) as http:
        getattr(store, case)(real, http)


@pytest.mark.parametrize("case", cases_of(keeper))
def test_the_keeper(tmp_path, case):
    command = [sys.executable, "-m", keeper.__name__, case, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
