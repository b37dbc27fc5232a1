"""What several nodes add to the time after a loss, and to a checkpoint."""

import os
import signal
import time

from benchmarks.bench import cluster, medians, show
from gpuq_sdk.contract.units import MIB
from tests.rig import Rig, until

ROUNDS = 5
TTL = 5
SHARD = 100 * MIB
RATE = 25e6


def after_a_loss(rig: Rig, nodes: int) -> float:
    """From the freeze of rank 0's node until every rank of the next attempt has started."""
    stamps = rig.flag(os.urandom(4).hex())
    stamps.touch()
    job = rig.sh(f"echo $EPOCHREALTIME >> {stamps}; sleep 600", nodes=nodes if nodes > 1 else None)
    until(lambda: len(stamps.read_text().split()) == nodes)
    # The wait for a silent worker counts from its last heartbeat, so each freeze follows one.
    lost = rig.job(job).worker
    heard = rig.worker(lost).heartbeat_at
    until(lambda: rig.worker(lost).heartbeat_at != heard)
    began = time.time()
    rig.signal_node(lost, signal.SIGSTOP)
    until(lambda: len(stamps.read_text().split()) == 2 * nodes)
    rig.signal_node(lost, signal.SIGCONT)
    end(rig, job)
    return max(map(float, stamps.read_text().split())) - began


def checkpoint(rig: Rig, nodes: int) -> float:
    """From the end of a save until its checkpoint is committed. Each node has a link of its own."""
    go, stamps = (rig.flag(os.urandom(4).hex()) for _ in range(2))
    script = f"""head -c {SHARD} /dev/urandom > shard; echo >> {stamps}
    until [ -e {go} ]; do sleep 0.01; done; mv shard output/$GPUQ_NODE_RANK.bin; sleep 600"""
    job = rig.sh(script, nodes=nodes if nodes > 1 else None, checkpoint_every=1, save=["output"])
    until(lambda: stamps.exists() and stamps.read_text().count("\n") == nodes)
    began = time.time()
    go.touch()
    stored = until(lambda: rig.job(job).checkpoint)
    assert stored.bytes == nodes * SHARD
    end(rig, job)
    return stored.created_at.timestamp() - began


def end(rig: Rig, job: int) -> None:
    rig.client.cancel(job)
    rig.wait(job)
    rig.client.remove(job)
    until(lambda: all(worker.state == "IDLE" for worker in rig.client.workers()))


def main() -> None:
    with cluster(worker_ttl=TTL) as rig:
        for name in "abc":
            rig.add_worker(name, "--network=lab", "--peer-address=127.0.0.1", link=rig.link(RATE))
        took = medians(ROUNDS, one=lambda: after_a_loss(rig, 1), two=lambda: after_a_loss(rig, 2))
        figures = f"two nodes {took['two']:.2f} s, one {took['one']:.2f} s"
        show("a loss to the next start, seconds more", figures, took["two"] - took["one"], most=3)
        took = medians(ROUNDS, one=lambda: checkpoint(rig, 1), two=lambda: checkpoint(rig, 2))
        figures = f"two nodes {took['two']:.2f} s, one {took['one']:.2f} s"
        show("a checkpoint of 100 MiB a node", figures, took["two"] / took["one"], most=1.3)


if __name__ == "__main__":
    main()
