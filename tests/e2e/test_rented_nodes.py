"""Nodes that accept no connection and cannot reach each other, in namespaces that the test makes."""

import sys
from contextlib import ExitStack

import pytest

from gpuq_host.supervision import Part
from tests.e2e.network import PUBLIC, SSHD, Network, needs_namespaces, start_sshd
from tests.rig import until
from tests.rig.rig import BIN, contents

JOB = "env | tee -a output/env; [ $GPUQ_RESUMED = 1 ] || sleep 600"

pytestmark = needs_namespaces


def open_reverse_tunnel(home, network):
    ssh = start_sshd(home, network, "GatewayPorts=yes")
    until(lambda: network.can_connect("home", PUBLIC, 22))
    forwards = ["-R", "7440:localhost:7440", "-R", "7441:localhost:7441"]
    home.start(Part("ssh", [*network.on("home"), *ssh, "-N", *forwards, PUBLIC]))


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
