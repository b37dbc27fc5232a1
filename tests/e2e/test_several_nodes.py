"""One job on nodes that each have their own network namespace and their own folders."""

import json
import re
from contextlib import ExitStack

import pytest

from gpuq_host.supervision import Part
from tests.e2e.network import PUBLIC, Network, needs_namespaces
from tests.e2e.test_trainers import EXAMPLES
from tests.rig import until
from tests.rig.rig import BIN

pytestmark = needs_namespaces


class Lab(Network):
    def __init__(self, home, stack):
        super().__init__(home, stack)
        self.ctl("public", "up", "--advertise", PUBLIC, "--worker-ttl", 5, "--workers", 0)
        self._join = self.ctl("public", "token", "create", "--role", "worker", "--name", "n", "-q")

    def start(self, node):
        home = self._home
        env = {
            "GPUQ_JOIN": self._join.strip(),
            "GPUQ_HOME": str(home.folder / node),
            "OMP_NUM_THREADS": "1",
        }
        worker = [str(BIN / "gpuq-worker"), "--cpu", "--node", node, "--network", "lab"]
        home.start(Part(node, [*self.on(node), *worker, "--python", str(BIN / "python")], env))

    def job(self, number):
        return json.loads(self.ctl("public", "status", number, "--json"))[0]

    def stop(self):
        for node in self._home.children:
            self._home.kill(node)


def test_peers_that_cannot_reach_each_other_fail_with_both_addresses(home):
    with ExitStack() as stack:
        lab = Lab(home, stack)
        addresses = [lab.add_machine(node, "7440-7441") for node in ("n1", "n2")]
        stack.callback(lab.stop)
        lab.start("n1")
        lab.start("n2")
        lab.ctl("public", "submit", "--nodes", 2, "--wait", "--", "true", expect=1)
        job = lab.job(1)
        assert job["reason"] == "START_FAILED" and "cannot reach" in job["message"]
        assert all(address in job["message"] for address in addresses)


@pytest.mark.frameworks
def test_a_sharded_torchrun_job_loses_two_nodes_and_ends_with_the_same_weights(home):
    import torch

    with ExitStack() as stack:
        lab = Lab(home, stack)
        stack.callback(lab.stop)
        for node in ("n1", "n2", "n3", "n4"):
            lab.add_peer(node)
            lab.start(node)
        submit = [
            "submit",
            "--nodes",
            2,
            "--workdir",
            EXAMPLES / "trainers/sharded",
            "--save",
            "ckpt",
        ]
        submit += ["--checkpoint-every", 1, "--", "torchrun", "train.py"]
        lab.ctl("public", *submit, "--step-seconds", 0)
        lab.ctl("public", "wait", 1)
        lab.ctl("public", *submit)

        def has_saved(attempt):
            job = lab.job(2)
            assert not job["finished_at"], lab.ctl("public", "logs", 2)
            return job["checkpoint"] and job["checkpoint"]["attempt"] == attempt and job

        for attempt, rank in ((1, 0), (2, 1)):
            job = until(lambda n=attempt: has_saved(n), 200)
            node = job["attempts"][-1]["members"][rank]["worker"].removesuffix("-cpu")
            lab.ip(node, "link set uplink down")
            home.kill(node)
        lab.ctl("public", "wait", 2)

        attempts = lab.job(2)["attempts"]
        assert [(a["outcome"], a["first_rank"]) for a in attempts] == [
            ("LOST", 0),
            ("LOST", 1),
            ("COMPLETED", None),
        ]
        logs = (lab.ctl("public", "logs", 2, "--attempt", 3, "--rank", rank) for rank in (0, 1))
        (step,) = {re.search(r"starts after step (\d+)", log)[1] for log in logs}
        assert int(step) >= 60
        lab.ctl("public", "fetch", "1-2", "-o", "out")
        calm, disturbed = (torch.load(home.folder / f"out/{job}/ckpt/final.pt") for job in (1, 2))
        assert all(torch.equal(calm[name], disturbed[name]) for name in calm)
