"""How soon a job runs on a cold node: its environment, its checkpoint, and its input from a bucket.

Name some of `starts`, `torch`, `resume` and `bucket` to run only those. The wheels are downloaded once,
into build/wheels, and served on loopback to gpuq and to plain uv alike.
"""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks.bench import Stamps, cluster, show, timed
from benchmarks.links import RATE, ROUND_TRIP, SIZE
from gpuq_host.supervision import Part
from tests.rig import Rig, until
from tests.rig.rig import free_port
from tests.rig.sources import Buckets

STACK = ["numpy", "scipy", "pandas", "scikit-learn", "transformers", "matplotlib", "datasets"]
IMPORTS = "numpy, scipy, pandas, sklearn, transformers, matplotlib, datasets"
ONE_MORE = "humanize"
WHEELS = Path("build/wheels").absolute()
CHECKPOINT = 300 * 10**6
_nodes = count()


def serve_wheels(rig: Rig, packages: list[str]) -> str:
    """Returns the options with which a requirements list finds them."""
    download = ["pip", "download", "--quiet", "-c", "constraints.txt", "-d", WHEELS, *packages]
    subprocess.run([sys.executable, "-m", *download], check=True)
    port = str(free_port())
    server = ["http.server", "--bind", "127.0.0.1", "--directory", str(WHEELS), port]
    rig.start(Part("wheels", [sys.executable, "-m", *server], {}))
    return f"--no-index\n--find-links http://127.0.0.1:{port}/\n"


def with_uv(folder: Path, lists: list[Path], program: str) -> list[float]:
    """A new environment for each list, with one cache that begins empty."""
    uv = [Path(sys.executable).with_name("uv"), "--quiet", "--cache-dir", folder / "cache"]

    def start(requirements: Path) -> None:
        python = folder / requirements.stem / "bin/python"
        subprocess.run([*uv, "venv", "--python", sys.executable, python.parents[1]], check=True)
        subprocess.run([*uv, "pip", "install", "--python", python, "-r", requirements], check=True)
        subprocess.run([python, "-c", program], check=True, capture_output=True)

    seconds = [timed(lambda each=each: start(each)) for each in lists]
    shutil.rmtree(folder)
    return seconds


def with_gpuq(rig: Rig, lists: list[Path], program: str) -> list[float]:
    rig.add_worker(name := f"cold{next(_nodes)}")
    seconds = []
    for each in lists:
        began = time.time()
        job = rig.client.submit(["python", "-c", program], requirements=each, worker=name)
        assert rig.client.wait(job, timeout=1800).state == "COMPLETED", rig.output(job.id)
        seconds.append(float(rig.output(job.id).split()[-1]) - began)
    rig.kill(name)
    shutil.rmtree(rig.state_dir(f"{name}-node"), ignore_errors=True)
    return seconds


def starts(*more: str, rounds: int = 3) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    packages = [*STACK, *more]
    program = f"import time, {', '.join([IMPORTS, *more])}; print(time.time())"
    with cluster() as rig:
        options = serve_wheels(rig, [*packages, ONE_MORE])
        lists = [rig.folder / "first.txt", rig.folder / "second.txt"]
        for file, names in zip(lists, (packages, [*packages, ONE_MORE]), strict=True):
            file.write_text(options + "\n".join(names))
        plain, queued = [], []
        for _ in range(rounds):
            os.sync()
            plain.append(with_uv(rig.folder / "plain", lists, program))
            os.sync()
            queued.append(with_gpuq(rig, lists, program))
    for index, (what, most) in enumerate((("a cold start", 1.25), ("one more package", 2))):
        ours, theirs = (median(each[index] for each in times) for times in (queued, plain))
        title = f"{what}, with {len(packages)} packages up to {packages[-1]}"
        show(title, f"{ours:.1f} s, and {theirs:.1f} s with uv", ours / theirs, most=most)


def resume() -> None:
    with cluster() as rig:
        rig.add_worker("maker")
        stamps = Stamps(rig.folder)
        maker = rig.wait(rig.sh(f"head -c {CHECKPOINT} /dev/urandom > last.pt")).id
        seconds = []
        for _ in range(3):
            rig.add_worker(name := f"cold{next(_nodes)}", link=rig.link(RATE, ROUND_TRIP))
            began = stamps.reset()
            flags = ("--resume-from", maker, "--worker", name)
            rig.ctl("submit", *flags, "--", "bash", "-c", f"test -s last.pt && {stamps.line}")
            seconds.append(stamps.wait(1)[0] - began)
    took, least = median(seconds), CHECKPOINT / RATE
    show(
        "a resume of 300 MB", f"{took:.1f} s; the link needs {least:.1f} s", took / least, most=1.2
    )


def bucket() -> None:
    """The coordinator lists the bucket over the same link, so the time runs from the assignment."""
    with cluster() as rig, closing(Buckets(rig.folder / "buckets")) as buckets:
        buckets.give_keys(rig.client, rig.link(RATE, ROUND_TRIP).to(buckets.port))
        rig.add_worker("w")
        stamps = Stamps(rig.folder)
        for files in (1, SIZE // 100_000):
            data = os.urandom(SIZE // files)
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(buckets.put, [{f"of{files}/{n}": data} for n in range(files)]))
            os.sync()
            began = stamps.reset()
            job = rig.sh(stamps.line, dataset=f"s3://lab/of{files}")
            assigned_at = until(lambda job=job: rig.job(job).attempts)[0].started_at.timestamp()
            seconds = stamps.wait(1)[0] - assigned_at
            figures = f"{seconds:.1f} s, after {assigned_at - began:.1f} s for the listing"
            show(
                f"{SIZE / 1e9:g} GB in {files:,} objects", figures, SIZE / RATE / seconds, least=0.9
            )


PARTS = {
    "starts": starts,
    "torch": lambda: starts("torch", rounds=1),
    "resume": resume,
    "bucket": bucket,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
