"""What gpuq has acknowledged is on etcd's disk, with every release of etcd that it accepts."""

import asyncio
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

from gpuq_coordinator.etcd.client import Etcd
from gpuq_coordinator.etcd.quota import Quota
from gpuq_sdk.contract.machines import etcd_releases
from gpuq_sdk.contract.units import GIB
from tests.rig import background, until


@contextmanager
def delayed_log_writes(servers):
    """On leaving it, etcd is killed before the writes that are still held back."""
    pid, log = servers.pid("etcd"), max((servers.folder / "etcd").rglob("*.wal"))
    flags = ["-P", log, "-e", "trace=write", "-e", "inject=write:delay_enter=1500000"]
    with subprocess.Popen(["strace", "-fqq", "-o", os.devnull, "-p", str(pid), *flags]) as tracer:
        try:
            threads = Path(f"/proc/{pid}/task")
            until(
                lambda: all("TracerPid:\t0" not in f.read_text() for f in threads.glob("*/status"))
            )
            yield
            servers.kill("etcd")
        finally:
            tracer.kill()
    servers.start("etcd")


needs_strace = pytest.mark.skipif(os.geteuid() or not shutil.which("strace"), reason="traces etcd")


@needs_strace
def test_a_job_that_was_acknowledged_outlasts_a_kill_of_etcd_with_a_slow_disk(make_rig):
    rig = make_rig(own_servers=True)
    with delayed_log_writes(rig.servers):
        first = rig.sh("true", name="acknowledged")
    rig.kill("coordinator")
    rig.start("coordinator")
    assert rig.job(first).name == "acknowledged" and rig.sh("true") == first + 1


@needs_strace
def test_a_commit_that_etcd_loses_before_it_is_confirmed_is_sent_again(make_rig):
    rig = make_rig(own_servers=True)
    with background() as threads:
        with delayed_log_writes(rig.servers):
            submit = threads.submit(rig.sh, "true", name="slow")
            with pytest.raises(TimeoutError):
                submit.result(0.7)
        job = submit.result(60)
    rig.kill("coordinator")
    rig.start("coordinator")
    assert [(each.id, each.name) for each in rig.client.jobs()] == [(job, "slow")]


def test_doctor_names_an_etcd_with_known_faults(cluster):
    (found,) = (each for each in cluster.client.diagnose() if each.subject.startswith("etcd at"))
    has_faults = etcd_releases.has_unsafe_defragmentation(etcd_releases.parse(found.detail))
    assert ("apt install etcd-server" in found.detail) == has_faults and not found.remedy


@pytest.mark.parametrize(
    ("version", "writes_late", "is_unsafe"),
    [
        *[("3.4.16", True, True), ("3.4.21", False, True), ("3.4.23", False, False)],
        *[
            ("3.5.4", True, True),
            ("3.5.6", False, False),
            ("3.6.0", False, False),
            ("", True, True),
        ],
    ],
)
def test_the_faults_of_each_release(version, writes_late, is_unsafe):
    release = etcd_releases.parse(f"etcd Version: {version}")
    assert etcd_releases.answers_before_writing(release) == writes_late
    assert etcd_releases.has_unsafe_defragmentation(release) == is_unsafe


@pytest.mark.parametrize("can_copy", [True, False])
def test_an_old_etcd_is_defragmented_only_while_there_is_a_copy(make_rig, tmp_path, can_copy):
    servers, copy = make_rig(own_servers=True).servers, tmp_path / "copies" / "etcd.db"
    database = servers.folder / "etcd/member/snap/db"
    copies, before = [], database.stat().st_ino
    if not can_copy:
        copy.parent.touch()

    class OldEtcd(Etcd):
        async def call(self, service, method, *arguments, **options):
            if method == "Defragment":
                copies.append(copy.read_bytes())
            answer = await super().call(service, method, *arguments, **options)
            if method == "Status":
                answer.version = "3.4.16"
            return answer

    async def purge():
        files = (servers.cluster.ca, servers.cluster.key, servers.cluster.certificate)
        credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
        etcd = OldEtcd([f"127.0.0.1:{servers.config.etcd_port}"], credentials)
        try:
            return await Quota(etcd, GIB, copy).purge()
        finally:
            await etcd.close()

    assert asyncio.run(purge()) == can_copy == (database.stat().st_ino != before)
    assert [b"/v1/tokens/admin" in each for each in copies] == [True] * can_copy
    assert not copy.exists()
