"""Nodes that accept no connection and cannot reach each other, in namespaces that the test makes."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from gpuq_host.supervision import Part
from tests.rig import until
from tests.rig.rig import BIN, contents

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
IP, SSHD = shutil.which("ip", path=PATH), shutil.which("sshd", path=PATH)
PUBLIC = "192.0.2.1"
JOB = "env | tee -a output/env; [ $GPUQ_RESUMED = 1 ] || sleep 600"

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not IP, reason="makes network namespaces")


class Network:
    """A public host, and machines behind it that may only dial some of its ports."""

    def __init__(self, home, stack):
        self._home, self._stack, self._count = home, stack, 0
        self._add("public")
        self.ip("public", f"address add {PUBLIC}/32 dev lo")

    def add_machine(self, name, ports):
        self._add(name)
        self._count += 1
        address = f"198.51.100.{self._count}"
        self.ip("public", f"link add to-{name} type veth peer name uplink netns {self._name(name)}")
        for command in (f"link set to-{name} up", f"route add {address} dev to-{name}"):
            self.ip("public", command)
        for command in (
            f"address add {address}/32 dev uplink",
            "link set uplink up",
            f"route add {PUBLIC} dev uplink",
            f"rule add priority 10 ipproto tcp dport {ports} lookup main",
            "rule add priority 11 ipproto tcp prohibit",
        ):
            self.ip(name, command)
        return address

    def ip(self, name, command):
        subprocess.run([IP, "-n", self._name(name), *command.split()], check=True)

    def on(self, name):
        return [IP, "netns", "exec", self._name(name)]

    def ctl(self, name, *arguments, **options):
        return self._home.ctl(
            *self.on(name)[1:], BIN / "gpuqctl", *arguments, program=IP, **options
        ).stdout

    def can_connect(self, name, address, port):
        source = f"import socket; socket.create_connection(('{address}', {port}), 1)"
        return not subprocess.run(
            [*self.on(name), sys.executable, "-c", source], capture_output=True
        ).returncode

    def _name(self, name):
        return f"gpuq-{self._home.mark}-{name}"

    def _add(self, name):
        subprocess.run([IP, "netns", "add", self._name(name)], check=True)
        self._stack.callback(subprocess.run, [IP, "netns", "delete", self._name(name)], check=True)
        self.ip(name, "link set lo up")


def open_reverse_tunnel(home, network):
    folder = home.folder
    for key in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    settings = [
        "GatewayPorts=yes",
        "StrictModes=no",
        "PidFile=none",
        f"AuthorizedKeysFile={folder}/user.pub",
        "UsePAM=yes",
    ]
    server = [
        SSHD,
        "-De",
        "-f",
        "/dev/null",
        "-h",
        f"{folder}/host",
        *(f"-o{each}" for each in settings),
    ]
    private_run = [
        "sh",
        "-c",
        'mount -t tmpfs none /run && mkdir -m 755 /run/sshd && exec "$@"',
        "sh",
    ]
    home.start(Part("sshd", [*network.on("public"), *private_run, *server]))
    until(lambda: network.can_connect("home", PUBLIC, 22))
    (folder / "known").write_text(f"{PUBLIC} {(folder / 'host.pub').read_text()}")
    client = [
        "ssh",
        "-N",
        "-F",
        "/dev/null",
        "-i",
        f"{folder}/user",
        f"-oUserKnownHostsFile={folder}/known",
    ]
    forwards = ["-R", "7440:localhost:7440", "-R", "7441:localhost:7441"]
    home.start(Part("ssh", [*network.on("home"), *client, *forwards, f"root@{PUBLIC}"]))


@pytest.mark.parametrize(
    "hub", ["public", "home"], ids=["on a public host", "at home, through ssh -R"]
)
def test_a_job_moves_between_two_nodes_behind_nat(home, hub):
    if hub == "home" and not SSHD:
        pytest.skip("needs sshd")
    with ExitStack() as stack:
        network = Network(home, stack)
        addresses = {node: network.add_machine(node, "7440-7441") for node in ("n1", "n2")}
        if hub == "home":
            network.add_machine("home", "22")
            open_reverse_tunnel(home, network)
        network.ctl(hub, "up", "--advertise", PUBLIC, "--worker-ttl", 5)
        join = network.ctl(
            hub, "token", "create", "--role", "worker", "--name", "rented", "-q"
        ).strip()

        def start_node(node):
            env = {"GPUQ_JOIN": join, "GPUQ_HOME": str(home.folder / node)}
            home.start(
                Part(
                    node,
                    [*network.on(node), str(BIN / "gpuq-worker"), "--cpu", "--node", node],
                    env,
                )
            )

        listener = "import socket, time; s = socket.create_server(('', 9000)); time.sleep(600)"
        home.start(Part("listener", [*network.on("n1"), sys.executable, "-c", listener]))
        until(lambda: network.can_connect("n1", "127.0.0.1", 9000))
        assert not any(
            network.can_connect(other, addresses["n1"], 9000) for other in ("public", "n2")
        )
        home.kill("listener")

        start_node("n1")
        network.ctl(hub, "submit", "--checkpoint-every", 1, "--", "bash", "-c", JOB)
        until(lambda: "checkpoint " in network.ctl(hub, "status", 1))
        start_node("n2")
        network.ip("n1", "link set uplink down")
        network.ctl(hub, "wait", 1, "--timeout", 60)
        network.ctl(hub, "fetch", 1, "-o", "out")
        seen = (home.folder / "out" / "env").read_bytes()
        assert (
            b"GPUQ_WORKER=n1-cpu" in seen
            and b"GPUQ_WORKER=n2-cpu" in seen
            and b"gpuq1_" not in seen
        )

        found = [
            seen,
            *(content for node in addresses for content in contents(home.folder / node).values()),
            *(home.log(node).encode() for node in addresses),
        ]
        for secret in (home.folder / "home/cluster/secrets").iterdir():
            assert not any(secret.read_bytes() in content for content in found), secret.name
        for name in home.children:
            home.kill(name)
