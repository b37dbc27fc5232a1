"""The install line, and `node add`, on machines that have no gpuq."""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from gpuq_coordinator.releases.archives import Archives
from tests.e2e.network import PATH, PUBLIC, SSHD, Network, needs_namespaces, start_sshd
from tests.rig import until
from tests.rig.rig import command_of, free_port

TOOLS = "sh curl tar gzip uname getconf mkdir mktemp rm mv ln sed sync dirname readlink"
PYTHON_JOB = "import ssl, sys; print(sys.prefix, len(ssl.create_default_context().get_ca_certs()))"


@pytest.fixture
def rig(make_rig):
    """Its web port is open to others, and so has TLS."""
    return make_rig(coordinators={"coordinator": {"GPUQ_WEB_LISTEN": "0.0.0.0"}})


@pytest.fixture
def line(rig, archive):
    return rig.json("token", "create", "--role", "worker", "--name", "bare")["install"]


def paste(rig, line, tools=TOOLS, **replaced):
    """Runs a line on a machine that has only these tools."""
    shutil.rmtree(folder := rig.folder / "tools", ignore_errors=True)
    folder.mkdir()
    for tool in set(tools.split()) - replaced.keys():
        (folder / tool).symlink_to(shutil.which(tool))
    for tool, script in replaced.items():
        (folder / tool).write_text(f"#!/bin/sh\n{script}\n")
        (folder / tool).chmod(0o755)
    env = {"PATH": str(folder), "HOME": str(rig.folder / "bare home"), "RIG_MARK": rig.mark}
    return subprocess.run(["/bin/sh", "-c", line], env=env, capture_output=True, text=True)


def test_the_line_joins_a_machine_without_python_and_is_safe_to_run_twice(rig, line):
    first, second = (paste(rig, f"{line} --cpu --node bare --class 'a,b'") for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr
    assert "bare-cpu joined" in first.stdout and "already runs" in second.stdout
    assert "downloading" in first.stderr and "downloading" not in second.stderr
    (worker,) = rig.json("workers")
    assert {"a", "b"} < {*worker["classes"]} and worker["version"] in rig.ctl("--version").stdout
    assert not any("gpuq1_" in word for each in rig.marked() for word in command_of(each))

    # The job gets a Python that knows the public CAs, and sees none of gpuq's packages.
    printed = rig.ctl("submit", "--follow", "--", "python", "-c", PYTHON_JOB).stdout
    assert int(printed.split()[-1]) > 100
    rig.ctl("submit", "--wait", "--", "python", "-c", "import grpc", expect=1)
    rig.ctl("node", "rm", "bare")
    assert [node["name"] for node in rig.json("node", "list", "--departed")] == ["bare"]
    assert (
        not rig.json("workers") and rig.json("status", 1)[0]["attempts"][0]["worker"] == "bare-cpu"
    )


def test_the_line_says_what_failed_and_leaves_nothing_half_installed(rig, line):
    def complaint(changed=line, **machine):
        done = paste(rig, f"{changed} --cpu", **machine)
        assert done.returncode == 1 and not rig.json("workers")
        return done.stderr.splitlines()[-1]

    other_key = re.sub(r"sha256//\S+", "sha256//" + "A" * 43 + "=", line)
    assert "pinned public key" in complaint(other_key)
    assert "onnect" in complaint(re.sub(r":\d+/join", f":{free_port()}/join", line))
    assert "not a whole join string" in complaint(re.sub(r"(gpuq1_.{20})\S+", r"\1", line))
    assert "curl" in complaint(tools=TOOLS.replace("curl", ""))
    assert "tar is missing" in complaint(tools=TOOLS.replace("tar", ""))
    assert "this machine is riscv64" in complaint(uname="[ $1 = -s ] && echo Linux || echo riscv64")
    assert "needs glibc 2.28" in complaint(getconf="echo glibc 2.17")
    assert "could not be unpacked" in complaint(tar="exit 2")
    rig.ctl("token", "revoke", "bare")
    assert "401" in complaint()
    assert not os.listdir(rig.folder / "bare home/.local/share/gpuq/releases")


@pytest.mark.slow
def test_the_arm_archive_holds_only_arm_programs(tmp_path):

    subprocess.run(
        ["tar", "-xzf", asyncio.run(Archives().prepare("aarch64")), "-C", tmp_path], check=True
    )
    heads = [file.read_bytes()[:20] for file in tmp_path.rglob("*") if file.is_file()]
    machines = [head[18] for head in heads if head.startswith(b"\x7fELF")]
    assert len(machines) > 50 and set(machines) == {183}


@pytest.mark.slow
@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("debootstrap", path=PATH), reason="debootstrap"
)
def test_the_line_joins_a_minimal_debian_as_an_ordinary_user(rig, line):
    root, env = rig.folder / "debian", {"PATH": PATH, "HOME": "/tmp", "RIG_MARK": rig.mark}
    subprocess.run(
        ["debootstrap", "--variant=minbase", "--include=curl", "bookworm", root],
        env=os.environ | {"PATH": PATH},
        check=True,
        capture_output=True,
    )
    assert not list(root.glob("usr/bin/python*"))
    enter = (
        f'mount -t proc proc {root}/proc && exec chroot --userspec=65534:65534 {root} sh -c "$0"'
    )
    subprocess.run(
        ["unshare", "-m", "sh", "-c", enter, f"{line} --cpu --node deb"], env=env, check=True
    )
    printed = rig.ctl("submit", "--follow", "--", "python", "-c", PYTHON_JOB).stdout
    assert printed.startswith("/tmp/") and int(printed.split()[-1]) > 100
    rig.ctl("node", "rm", "deb")


@needs_namespaces
@pytest.mark.skipif(not SSHD, reason="needs sshd")
@pytest.mark.slow
def test_a_tunnel_carries_a_node_with_no_route_back_and_returns_by_itself(home, archive):
    with ExitStack() as stack:
        network = Network(home, stack)
        laptop = network.add_machine("laptop", "22")
        ssh = start_sshd(home, network, f"SetEnv=GPUQ_HOME={home.folder}/box RIG_MARK={home.mark}")
        until(lambda: network.can_connect("laptop", PUBLIC, 22))

        def ctl(*arguments, **options):
            return network.ctl("laptop", *arguments, **options)

        def tokens():
            return set(ctl("token", "list", "-q").split()) - {"admin", "local"}

        ctl("up", "--workers", 0)
        stack.callback(ctl, "down")
        assert not network.can_connect("public", laptop, 7440)
        add = ["node", "add", "--ssh", shlex.join(ssh), "gpubox"]
        ctl(*add, "--", "--cpu", expect=1)
        ctl(*add, "--tunnel", "--", "--no-such-flag", expect=1)
        assert not tokens() and not list(home.folder.glob("home/cluster/tunnels/*"))
        for _ in range(2):
            assert ctl(*add, "--tunnel", "-q", "--", "--cpu") == "gpubox-cpu\n"

        ctl("node", "add", "--ssh", "false", "gpubox", "--tunnel", "--", "--cpu", expect=1)

        def runs_a_job():
            job = ctl("submit", "--", "sh", "-c", "echo $GPUQ_WORKER > output/where").strip()
            ctl("wait", job, "--timeout", 60)
            ctl("fetch", job, "-o", job)
            return (home.folder / job / "where").read_text() == "gpubox-cpu\n"

        assert runs_a_job()
        # The link dies in silence, so sshd keeps the old session and its ports.
        network.ip("laptop", "link set uplink down")
        until(lambda: "the tunnel to gpubox" in ctl("doctor", "-q", expect=None))
        network.ip("laptop", "link set uplink up")
        network.ip("laptop", f"route add {PUBLIC} dev uplink")
        assert runs_a_job()
        ctl("down")
        ctl("up")
        assert runs_a_job()

        ctl("node", "rm", "gpubox")
        assert not tokens() and not json.loads(ctl("workers", "--json"))
        until(
            lambda: not any("gpuq_cli.local.tunnel" in command_of(each) for each in home.marked())
        )
        home.kill("sshd")
