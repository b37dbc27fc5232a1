"""Machines in network namespaces that a test makes, and an sshd among them."""

import os
import shutil
import subprocess
import sys

import pytest

from gpuq_host.supervision import Part
from tests.rig.rig import BIN

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
IP, SSHD = shutil.which("ip", path=PATH), shutil.which("sshd", path=PATH)
PUBLIC = "192.0.2.1"

needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 or not IP, reason="makes network namespaces"
)


class Network:
    """A public host, and machines behind it that may only dial some of its ports."""

    def __init__(self, home, stack):
        self._home, self._stack, self._count, self._peers = home, stack, 0, 0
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

    def add_peer(self, name):
        """A machine that reaches the public host, and all other machines that were added this way."""
        if not self._peers:
            for command in (
                "link add lan type bridge",
                "address add 203.0.113.254/24 dev lan",
                "link set lan up",
            ):
                self.ip("public", command)
        self._add(name)
        self._peers += 1
        address = f"203.0.113.{self._peers}"
        self.ip("public", f"link add to-{name} type veth peer name uplink netns {self._name(name)}")
        self.ip("public", f"link set to-{name} master lan up")
        for command in (
            f"address add {address}/24 dev uplink",
            "link set uplink up",
            f"route add {PUBLIC} via 203.0.113.254",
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


def start_sshd(home, network, *settings):
    """Starts it on the public host. Returns the ssh command that can log in there as root."""
    folder = home.folder
    for key in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    usual = [
        "StrictModes=no",
        "PidFile=none",
        f"AuthorizedKeysFile={folder}/user.pub",
        "UsePAM=yes",
    ]
    server = [SSHD, "-De", "-f", "/dev/null", "-h", f"{folder}/host"]
    server += (f"-o{each}" for each in (*usual, *settings))
    private_run = [
        "sh",
        "-c",
        'mount -t tmpfs none /run && mkdir -m 755 /run/sshd && exec "$@"',
        "sh",
    ]
    home.start(Part("sshd", [*network.on("public"), *private_run, *server]))
    (folder / "known").write_text(f"{PUBLIC} {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"Host gpubox\n  HostName {PUBLIC}\n"
        f"Host *\n  User root\n  IdentityFile {folder}/user\n  UserKnownHostsFile {folder}/known\n"
    )
    return ["ssh", "-F", f"{folder}/ssh_config"]
