"""Checkpoints beside bare PUTs, tar with gzip, mc mirror and restic, all against one MinIO."""

import itertools
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import urllib3

from benchmarks.bench import cluster, medians, show, timed
from gpuq_sdk import join as joins
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1.snapshot_service_pb2 import Scope
from gpuq_worker.checkpoint.capture import formats
from gpuq_worker.checkpoint.capture.staging import Stager
from gpuq_worker.checkpoint.capture.watch import Watch
from gpuq_worker.checkpoint.capture.writers import Writers
from tests.rig import Rig, until
from tests.unit.sdk.snapshot.snapshots import safetensors, torch_zip

ROUNDS = 5
WIDTH, LAYERS = 768, 12
SHAPES = [
    3 * WIDTH * WIDTH,
    3 * WIDTH,
    WIDTH * WIDTH,
    WIDTH,
    4 * WIDTH * WIDTH,
    4 * WIDTH,
    4 * WIDTH * WIDTH,
    WIDTH,
]
random = np.random.default_rng(0)
names = itertools.count()


def tensors(scale: float, square: bool = False) -> dict[str, bytes]:
    """The 85 million fp32 values of GPT-2 small's blocks."""
    drawn = (
        random.standard_normal(size, np.float32) * np.float32(scale) for size in SHAPES * LAYERS
    )
    return {f"h.{i}": (values**2 if square else values).tobytes() for i, values in enumerate(drawn)}


class Job:
    """The worker's capture and upload code, on an attempt that a real worker holds open."""

    def __init__(self, rig: Rig, output: Path, join: str = "") -> None:
        self._rig, self._output = rig, os.fsencode(output)
        self.id = rig.sh("sleep 3600", checkpoint_every="off")
        until(lambda: rig.job(self.id).state == "RUNNING")
        self._connection = Connection(joins.decode(join or rig.worker_join))
        self._remote, self._parent = Remote(self._connection, 60), None
        writers = Writers(rig.folder, lambda: 0)
        self._watch = Watch(self._output, 0.05, writers, trees.Tree())
        self._stager = Stager(
            self._watch, writers, rig.folder, rig.folder / "lock", lambda size: None
        )
        self.sent = 0

    def checkpoint(self) -> float:
        until(lambda: not self._watch.poll())
        return timed(self._take_and_store)

    def _take_and_store(self) -> None:
        self._watch.poll()
        staged = self._stager.take()
        self._stager.accept(staged)
        upload = self._remote.upload(
            Scope(fence={"job_id": self.id, "generation": 1}), self._parent
        )
        with upload.writer() as writer:
            staged.write(writer)
            stored = writer.finish()
        upload.commit(stored.snapshot, checkpoint=True)
        self.sent = stored.snapshot.uploaded_bytes * (stored.snapshot.id == upload._begun.upload_id)
        self._parent = stored

    def restore(self) -> float:
        return fresh_folder(self._rig, lambda folder: self._rig.client.fetch(self.id, folder))

    def end(self) -> None:
        self._rig.client.cancel(self.id)
        self._connection.close()
        for folder in self._rig.folder.glob("staging-*"):
            remove_tree(folder)


def fresh_folder(rig: Rig, fill) -> float:
    seconds = timed(lambda: fill(rig.folder / "restored"))
    remove_tree(rig.folder / "restored")
    return seconds


class Peers:
    def __init__(self, rig: Rig) -> None:
        self._rig, servers = rig, rig.servers
        secret, self._address = (
            servers.cluster.secret("store"),
            f"127.0.0.1:{servers.config.minio_port}",
        )
        self._env = rig.env | {
            "SSL_CERT_FILE": str(servers.cluster.ca),
            "MC_HOST_store": f"https://gpuq:{secret}@{self._address}",
            "MC_CONFIG_DIR": str(rig.folder / "mc"),
            "MC_UPDATE": "off",
            "AWS_ACCESS_KEY_ID": "gpuq",
            "AWS_SECRET_ACCESS_KEY": secret,
            "RESTIC_PASSWORD": "benchmark",
            "RESTIC_CACHE_DIR": str(rig.folder / "restic"),
        }

    def run(self, *command: object) -> None:
        subprocess.run(
            [str(each) for each in command], env=self._env, check=True, capture_output=True
        )

    def bare_puts(self, folder: Path) -> float:
        """8 MiB at a time on four threads, as gpuq sends, with nothing else."""
        http, prefix = (
            urllib3.PoolManager(maxsize=4, ca_certs=self._env["SSL_CERT_FILE"]),
            next(names),
        )

        def put(part: tuple[Path, int]) -> None:
            url = self._rig.servers.minio.presigned_put_object(
                "gpuq", f"bare{prefix}/{part[0].name}{part[1]}"
            )
            with part[0].open("rb") as file:
                assert (
                    http.request("PUT", url, body=os.pread(file.fileno(), 8 * MIB, part[1])).status
                    == 200
                )

        parts = [
            (f, start) for f in folder.iterdir() for start in range(0, f.stat().st_size, 8 * MIB)
        ]
        with http, ThreadPoolExecutor(4) as pool:
            return timed(lambda: list(pool.map(put, parts)))

    def mirror_up(self, folder: Path) -> float:
        self._mirror = f"store/gpuq/mirror{next(names)}"
        return timed(lambda: self.run("mc", "mirror", folder, self._mirror))

    def mirror_down(self) -> float:
        return fresh_folder(
            self._rig, lambda folder: self.run("mc", "mirror", self._mirror, folder)
        )

    def restic_up(self, folder: Path) -> float:
        self._env["RESTIC_REPOSITORY"] = f"s3:https://{self._address}/gpuq/restic{next(names)}"
        self.run("restic", "init")
        return timed(lambda: self.run("restic", "backup", folder))

    def restic_down(self) -> float:
        return fresh_folder(
            self._rig, lambda to: self.run("restic", "restore", "latest", "--target", to)
        )


def first_checkpoints(rig: Rig, output: Path, jobs: list[Job]):
    def first() -> float:
        if jobs:
            jobs.pop().end()
        jobs.append(Job(rig, output))
        return jobs[0].checkpoint()

    return first


def large_files(rig: Rig, peers: Peers, output: Path) -> None:
    weights, jobs = tensors(0.02), []
    (output / "model.safetensors").write_bytes(safetensors(weights))
    moments = {f"v{name}": data for name, data in tensors(1e-3, square=True).items()}
    (output / "optimizer.pt").write_bytes(torch_zip(tensors(1e-3) | moments))
    size = sum(file.stat().st_size for file in output.iterdir())

    up = medians(
        ROUNDS, bare=lambda: peers.bare_puts(output), gpuq=first_checkpoints(rig, output, jobs)
    )
    (job,) = jobs
    show(
        f"first checkpoint of {size / 1e9:.2f} GB",
        f"{up['gpuq']:.2f} s, bare PUTs {up['bare']:.2f} s",
        up["gpuq"] / up["bare"],
        1.3,
    )
    files = [os.fsencode(file) for file in output.iterdir()]
    checks = timed(lambda: [formats.is_cut_short(file) for file in files])
    show("the checks of its formats", f"{1000 * checks:.1f} ms", checks / up["gpuq"], 0.02)
    tar = timed(lambda: peers.run("tar", "czf", rig.folder / "output.tar.gz", "-C", output, "."))
    show("tar with gzip, without its upload", f"{tar:.1f} s", tar / up["gpuq"], least=10)
    if shutil.which("mc"):
        show("mc mirror, up", f"{peers.mirror_up(output):.2f} s")
        down = medians(ROUNDS, mc=peers.mirror_down, gpuq=job.restore)
        show(
            "restore, verified",
            f"{down['gpuq']:.2f} s, mc mirror {down['mc']:.2f} s",
            down["gpuq"] / down["mc"],
            1.2,
        )
    else:
        show("restore, verified", f"{job.restore():.2f} s; mc is not installed")
    if shutil.which("restic"):
        show("restic", f"up {peers.restic_up(output):.1f} s, down {peers.restic_down():.1f} s")

    seconds = job.checkpoint()
    show(
        "nothing changed",
        f"{job.sent} bytes of chunks, in {seconds:.3f} s",
        seconds + job.sent,
        0.3,
    )
    changed = {name: random.bytes(len(weights[name])) for name in ("h.10", "h.61")}
    (output / "model.safetensors").write_bytes(
        safetensors(weights | changed, note="a longer header")
    )
    seconds, changed_size = job.checkpoint(), sum(map(len, changed.values()))
    figures = (
        f"{changed_size / 1e6:.2f} MB changed, {job.sent / 1e6:.2f} MB sent, in {seconds:.2f} s"
    )
    show(
        f"2 of {len(weights)} tensors and the header change", figures, job.sent / changed_size, 1.5
    )
    job.end()


def small_files(rig: Rig, peers: Peers, output: Path) -> None:
    for index in range(10_000):
        (output / str(index // 500)).mkdir(exist_ok=True)
        np.savetxt(output / str(index // 500) / f"{index}.txt", random.standard_normal((1, 150)))
    jobs: list[Job] = []
    contenders = {
        "gpuq up": first_checkpoints(rig, output, jobs),
        "gpuq down": lambda: jobs[0].restore(),
    }
    if shutil.which("restic"):
        contenders |= {
            "restic up": lambda: peers.restic_up(output),
            "restic down": peers.restic_down,
        }
    seconds = medians(ROUNDS, **contenders)
    for way in ("up", "down"):
        ours, theirs = seconds[f"gpuq {way}"], seconds.get(f"restic {way}")
        against = f"restic {theirs:.2f} s" if theirs else "restic is not installed"
        show(f"10,000 small files, {way}", f"{ours:.2f} s, {against}", theirs and ours / theirs, 1)
    jobs[0].end()


def slow_link(rig: Rig, peers: Peers, output: Path) -> None:
    halves = {
        n: np.frombuffer(data, np.uint16)[1::2].tobytes() for n, data in tensors(0.02).items()
    }
    size = (output / "model.safetensors").write_bytes(safetensors(halves))
    link = rig.link(rate=100e6 / 8)
    job = Job(rig, output, rig.through(link, rig.worker_join))
    seconds = job.checkpoint()
    figures = f"{size / 1e6:.0f} MB as {link.sent / 1e6:.0f} MB on the wire, in {seconds:.1f} s"
    show("bf16 weights at 100 Mbit/s", figures, link.sent / size, 0.72)
    job.end()


def memory(rig: Rig, gigabytes: int) -> None:
    """The peak of a real worker that checkpoints this much, dies, and restores it."""
    save = "numpy.random.default_rng(i).standard_normal(1 << 26, 'f').tofile(f'output/{i}.pt')"
    write = f"import numpy; [{save} for i in range({4 * gigabytes})]"
    name = rig.add_worker(f"memory{gigabytes}")
    script = (
        f'[ $GPUQ_RESUMED = 1 ] || {{ flock $GPUQ_SAVE_LOCK python -c "{write}"; sleep 3600; }}'
    )
    job = rig.sh(script, worker=name, checkpoint_every=2)
    until(lambda: time.sleep(0.5) or rig.job(job).checkpoint, 900)
    rig.keeper(name).kill()
    assert rig.client.wait(job, timeout=900).state == "COMPLETED"
    status = Path(f"/proc/{rig.pid(name)}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    show(
        f"a worker's peak memory, saving and restoring {gigabytes} GiB", f"{peak:.0f} MB", peak, 200
    )
    rig.client.remove(job)
    rig.terminate(name)


if __name__ == "__main__":
    with cluster() as rig:
        rig.add_worker("holder")
        for part in (large_files, small_files, slow_link):
            (folder := rig.folder / "output").mkdir()
            part(rig, Peers(rig), folder)
            remove_tree(folder)
        for size in map(int, os.environ.get("GIGABYTES", "1 10").split()):
            memory(rig, size)
