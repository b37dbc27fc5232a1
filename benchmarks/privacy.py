"""What privacy costs: the front's share of a fast link, and confinement's part of a job's start."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from minio import Minio

from benchmarks.bench import cluster, medians, show, timed
from gpuq_sdk import Client
from gpuq_sdk.snapshot.http import CONNECTIONS, Http
from gpuq_sdk.snapshot.manifest import MAX_CHUNK
from tests.rig import Rig

RATE, CHUNKS = 1e9 / 8, 128


def transfer(rig: Rig, port: int, method: str) -> Callable[[], float]:
    """Moves chunks as a worker does, over a link that ends at this port."""
    servers, data = rig.servers, os.urandom(MAX_CHUNK)
    keys = {"access_key": "gpuq", "secret_key": servers.cluster.secret("store")}
    signer, ca = (
        Minio(f"127.0.0.1:{port}", **keys, region="us-east-1"),
        servers.cluster.ca.read_text(),
    )
    address = rig.link(RATE).to(port)

    def measure() -> float:
        def move(number: int) -> None:
            url = signer.get_presigned_url(method, "gpuq", f"bench/v1/{number}")
            if method == "PUT":
                http.put(url, ca, data, lambda: None)
            else:
                assert len(http.get(url, ca, MAX_CHUNK) or b"") == MAX_CHUNK

        with closing(Http(address)) as http, ThreadPoolExecutor(CONNECTIONS) as threads:
            return timed(lambda: list(threads.map(move, range(CHUNKS))))

    return measure


def front() -> None:
    with cluster() as rig:
        for way, method in (("up", "PUT"), ("down", "GET")):
            found = medians(
                3,
                front=transfer(rig, rig.config.store_port, method),
                bare=transfer(rig, rig.config.minio_port, method),
            )
            share = {name: CHUNKS * MAX_CHUNK / RATE / seconds for name, seconds in found.items()}
            figures = f"{share['front']:.0%}, and {share['bare']:.0%} without the front"
            show(f"share of 1 Gbit/s, {way}", figures, share["front"], least=0.9)


def submit_to_start(rig: Rig, client: Client) -> float:
    """The job prints the time, since a confined one can write to no file of the benchmark's."""
    began = time.time()
    job = rig.wait(client.submit(["bash", "-c", "echo $EPOCHREALTIME"]).id)
    return float(rig.output(job.id).replace(",", ".")) - began


def confinement() -> None:
    with cluster() as rig:
        rig.add_worker("w")
        ann = rig.client_for(rig.client.create_token("ann", "user"))
        found = medians(
            101,
            user=lambda: submit_to_start(rig, ann),
            admin=lambda: submit_to_start(rig, rig.client),
        )
        user, admin = 1000 * found["user"], 1000 * found["admin"]
        figures = (
            f"{user:.1f} ms with {', '.join(rig.worker('w').confines)}; an admin's {admin:.1f} ms"
        )
        show("milliseconds that confinement adds to a start", figures, user - admin, most=5)


if __name__ == "__main__":
    front()
    confinement()
