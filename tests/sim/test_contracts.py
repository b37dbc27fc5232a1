"""The cases of tests/contracts, on the fakes."""

import signal
from pathlib import Path

import pytest

from gpuq_coordinator.etcd.client import Etcd
from gpuq_coordinator.store.bucket import Store, StoreSettings
from gpuq_sdk.snapshot.http import Http
from tests.contracts import cases_of, etcd, keeper, store
from tests.sim.fakes import etcd as fake_etcd
from tests.sim.fakes import programs, threads
from tests.sim.fakes import store as fake_store
from tests.sim.launch import ROOT, simulated


@pytest.mark.parametrize("case", cases_of(etcd))
@simulated
def test_etcd(case):
    server = fake_etcd.Etcd(["etcd"])
    server.start("etcd")
    threads.run(getattr(etcd, case)(Etcd(server.addresses, None), b"/prefix/"))


@pytest.mark.parametrize("case", cases_of(store))
@simulated
def test_the_store(case):
    fake_store.bucket.start()
    settings = StoreSettings(fake_store.URL, "", "gpuq", "prefix", "us-east-1", None, None)
    getattr(store, case)(Store(settings), Http())


@pytest.mark.parametrize("case", cases_of(keeper))
@simulated
def test_the_keeper(case):
    def run(job, program):
        if program == "writes and fails":
            job.write("file", "text")
            job.print("ready")
            return 3
        if program != "waits":
            job.catch(signal.SIGTERM, lambda: program == "exits on SIGTERM" and job.exit(0))
        job.print("ready")
        return job.sleep(60)

    programs.registry["run"] = run
    machine = keeper.Machine(Path(ROOT), lambda p: ["run", p] if p in keeper.REAL_PROGRAMS else [p])
    threads.run(getattr(keeper, case)(machine))
