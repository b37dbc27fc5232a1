"""Stock OpenSSH, scp, sftp and rsync, into a job on a node that accepts no connection."""

import os
import shutil
import subprocess
from contextlib import ExitStack, closing

import pytest

from gpuq_host.supervision import Part
from tests.e2e.network import PUBLIC, Network, needs_namespaces
from tests.rig import until
from tests.rig.projects import make_files
from tests.rig.rig import BIN
from tests.rig.terminal import Terminal

pytestmark = [
    needs_namespaces,
    pytest.mark.skipif(not all(map(shutil.which, ["ssh", "rsync"])), reason="needs ssh and rsync"),
]


def test_ssh_and_its_tools_reach_a_job_behind_nat(home):
    folder = home.folder
    with ExitStack() as stack:
        network = Network(home, stack)
        address = network.add_machine("node", "7440-7441")
        network.ctl("public", "up", "--advertise", PUBLIC, "--workers", 0)
        join = network.ctl("public", "token", "create", "--role", "worker", "--name", "n", "-q")
        env = {"GPUQ_JOIN": join.strip(), "GPUQ_HOME": str(folder / "node")}
        home.start(Part("node", [*network.on("node"), str(BIN / "gpuq-worker"), "--cpu"], env))
        serve = "echo served > index.html; exec python -m http.server 6006"
        network.ctl("public", "submit", "--", "sh", "-c", serve)
        until(lambda: network.can_connect("node", "127.0.0.1", 6006))
        assert not network.can_connect("public", address, 6006)

        (folder / "config").write_text(network.ctl("public", "ssh-config"))
        ssh, scp, sftp = ([name, "-F", f"{folder}/config"] for name in ("ssh", "scp", "sftp"))

        def run(*command, expect=0, typed=""):
            command = [*network.on("public"), *command]
            done = subprocess.run(
                command,
                env=home.env,
                cwd=folder,
                input=typed,
                capture_output=True,
                text=True,
                timeout=60,
            )
            assert (done.returncode, done.stderr) == (expect, "")
            return done.stdout

        assert run(*ssh, "gpuq-1", "cat index.html - ; exit 4", typed="x", expect=4) == "served\nx"
        with closing(Terminal([*network.on("public"), *ssh, "gpuq-1"], home.env)) as terminal:
            terminal.check_shell()

        data = os.urandom(3_000_000)
        make_files(folder, {"tree/a b": data, "tree/deep/c": "c"})
        for number, copy in enumerate((scp, [*scp, "-O"], ["rsync", "-e", " ".join(ssh)])):
            source = "tree/" if number == 2 else "tree"
            run(*copy, "-r", source, f"gpuq-1:up{number}")
            run(*copy, "-r", f"gpuq-1:up{number}{source[4:]}", f"back{number}")
            assert (folder / f"back{number}/a b").read_bytes() == data
        assert "up0/deep/c" in run(*sftp, "-b", "-", "gpuq-1", typed="ls up0/deep")

        forwards = ["-N", "-L", "7000:localhost:6006", "-D", "7001"]
        home.start(Part("ssh", [*network.on("public"), *ssh, *forwards, "gpuq-1"]))
        until(lambda: network.can_connect("public", "127.0.0.1", 7001))
        assert run("curl", "-s", "--noproxy", "*", "http://127.0.0.1:7000") == "served\n"
        socks = ["--noproxy", "", "--socks5-hostname", "127.0.0.1:7001"]
        assert run("curl", "-s", *socks, "http://localhost:6006") == "served\n"

        network.ctl("public", "cancel", 1)
        assert home.exit_code("ssh") == 255
        home.terminate("node")
