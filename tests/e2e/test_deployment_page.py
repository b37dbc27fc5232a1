"""Runs the commands and units of the deployment page, with its three hosts on loopback addresses."""

import os
import re
import shlex
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from gpuq_host.supervision import Part
from tests.rig import until
from tests.rig.rig import BIN, Processes, free_port, gpuqctl

PAGE = (Path(__file__).parents[2] / "docs/how-to/deployment.md").read_text().replace("\\\n", "")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_deployment_page_gives_a_working_cluster(tmp_path, servers):
    port, store = free_port(), servers.config

    peer_port = free_port()

    def localise(text, host=0):
        text = (
            text.replace("%l", f"q{host}")
            .replace("0.0.0.0", f"127.0.0.{host}")
            .replace("DNS:", "IP:")
        )
        text = re.sub(r"q(\d)\.example\.org", r"127.0.0.\1", text)
        if "--etcd " in text:
            text = re.sub(r"(?<=--etcd )\S+", lambda m: re.sub(r"(?=,|$)", ":2379", m[0]), text)
        for old, new in {
            ":7440": f":{port}",
            ":2379": f":{port + 1}",
            ":2380": f":{peer_port}",
            "/etc/gpuq": str(tmp_path),
            "/var/lib/gpuq-etcd": f"{tmp_path}/etcd{host}",
            "/usr/bin/etcd": store.etcd_program,
            "/opt/gpuq/bin": str(BIN),
            "https://s3.example.org": f"https://127.0.0.1:{store.minio_port} --store-ca {servers.cluster.ca}",
        }.items():
            text = text.replace(old, new)
        return text

    for command in re.findall(r"^openssl .*", PAGE, re.M):
        subprocess.run(localise(command), shell=True, cwd=tmp_path, check=True, capture_output=True)
    keys = {"AWS_ACCESS_KEY_ID": "gpuq", "AWS_SECRET_ACCESS_KEY": servers.cluster.secret("store")}
    with closing(Processes(tmp_path)) as hosts:
        for host in (1, 2, 3):
            for unit in re.findall(r"^ExecStart=(.*)", PAGE, re.M):
                command = shlex.split(localise(unit, host))
                hosts.start(Part(f"{os.path.basename(command[0])}{host}", command, keys))

        def ctl(*arguments, **options):
            return gpuqctl(*arguments, env=hosts.env, cwd=tmp_path, **options).stdout

        addresses = ",".join(f"127.0.0.{host}:{port}" for host in (1, 2, 3))
        until(
            lambda: "leading" in "".join(hosts.log(f"gpuq-coordinator{host}") for host in (1, 2, 3))
        )
        ctl(
            "login",
            "--address",
            addresses,
            "--ca",
            "ca.crt",
            input=(tmp_path / "admin.token").read_text(),
        )
        join = ctl("token", "create", "--role", "worker", "--name", "nodes", "-q").strip()
        hosts.start(Part("worker", [str(BIN / "gpuq-worker"), "--cpu"], {"GPUQ_JOIN": join}))
        assert ctl("submit", "--follow", "--", "echo", "first") == "first\n"
        assert ctl("doctor").count("etcd at") == 3

        leader = next(
            host for host in (1, 2, 3) if "leading" in hosts.log(f"gpuq-coordinator{host}")
        )
        hosts.kill(f"gpuq-coordinator{leader}")
        hosts.kill(f"etcd{leader}")
        assert ctl("submit", "--follow", "--", "echo", "second") == "second\n"
