"""Jobs that die in mid-save, or keep odd files, still resume from one whole save."""

import signal

import pytest

from gpuq_sdk.contract.units import MIB
from tests.rig import until

START = """
import fcntl, io, os, pathlib, signal, sys, time, zipfile
flags = pathlib.Path(os.environ["FLAGS"])
files = [pathlib.Path("output", name) for name in ("model.pt", "optimizer.pt")]
def weights(step):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("step", str(step))
        archive.writestr("data", bytes(100_000))
    return data.getvalue()
def wait(name):
    while not (flags / f"flag-{name}").exists():
        time.sleep(0.02)
if os.environ["GPUQ_ATTEMPT"] != "1":
    print("resumed at", *(zipfile.ZipFile(file).read("step").decode() for file in files))
    sys.exit()
for file in files:
    file.write_bytes(weights(1))
"""
DEATHS = {
    "in a file": "files[1].write_bytes(weights(2)); files[0].write_bytes(weights(2)[:5000])",
    "before its first byte": "files[1].write_bytes(weights(2)); files[0].write_bytes(b'')",
    "between two files": "files[0].write_bytes(weights(2))",
}


def run(rig, source, **options):
    options = {"checkpoint_every": 3, "env": {"FLAGS": rig.folder}, **options}
    job = rig.py(source, **options)
    until(lambda: rig.job(job).checkpoint)
    return job


def interrupt(rig, job):
    worker = rig.job(job).worker
    rig.client.drain(worker, now=True)
    rig.client.undrain(worker)


def last_line(rig, job):
    assert rig.wait(job).state == "COMPLETED", rig.output(job)
    return rig.output(job).splitlines()[-1]


@pytest.mark.parametrize("where", DEATHS)
def test_a_writer_that_dies_while_its_wrapper_lives_on_leaves_no_resume_point(cluster, where):
    job = run(
        cluster, START + f"wait('go'); {DEATHS[where]}; time.sleep(4); sys.exit(1)", retries=1
    )
    cluster.flag("go").touch()
    assert last_line(cluster, job) == "resumed at 1 1"


@pytest.mark.parametrize(("written", "expected"), [(1, "1 1"), (2, "2 2")])
def test_a_handlers_save_counts_only_if_it_is_whole_whatever_the_exit_code(
    cluster, written, expected
):
    handler = f"lambda *_: ([f.write_bytes(weights(2)) for f in files[:{written}]], sys.exit(1))"
    job = run(cluster, START + f"signal.signal(signal.SIGTERM, {handler}); wait('never')")
    interrupt(cluster, job)
    assert last_line(cluster, job) == f"resumed at {expected}"


def test_a_job_that_is_killed_with_the_save_lock_held_leaves_no_resume_point(cluster):
    # Under a new name, so that only the lock tells that the save was not over. The child outlives
    # the job for a moment, in which the worker sees the lock free.
    death = """
import subprocess
subprocess.Popen(["sleep", "100"])
wait('go')
fcntl.flock(lock := open(os.environ["GPUQ_SAVE_LOCK"]), fcntl.LOCK_EX)
pathlib.Path("output/next.pt").write_bytes(weights(2))
time.sleep(3)
os.kill(os.getpid(), 9)
"""
    job = run(cluster, START + death)
    before = cluster.job(job).checkpoint
    cluster.flag("go").touch()
    assert cluster.wait(job).checkpoint == before


def test_a_checkpoint_that_attempts_keep_failing_on_gives_way_to_the_one_before(cluster):
    text = (
        "echo $GPUQ_ATTEMPT > output/config.yaml; "
        "if [ -e output/a.pt ]; then grep good output/a.pt; exit; fi; echo good > output/a.pt; "
        f"{cluster.gate()}; echo bad > output/a.pt; {cluster.gate('fail')}; exit 1"
    )
    job = cluster.sh(text, checkpoint_every=0.4, retries=3)
    until(lambda: (last := cluster.job(job).checkpoint) and last.bytes == len("1\ngood\n"))
    cluster.flag("go").touch()
    until(lambda: cluster.job(job).checkpoint.bytes == len("1\nbad\n"))
    cluster.flag("fail").touch()
    assert last_line(cluster, job) == "good"
    assert cluster.outcomes(job) == ["FAILED"] * 3 + ["COMPLETED"]
    assert "the next takes checkpoint" in cluster.job(job).notes[0]


def test_a_sparse_file_stays_sparse(cluster):
    text = (
        "if [ -e output/data.mdb ]; then stat -c '%s %b' output/data.mdb; exit; fi; "
        "echo key > output/data.mdb; truncate -s 400M output/data.mdb; sleep 100"
    )
    job = cluster.sh(text, checkpoint_every=1)
    until(lambda: cluster.job(job).checkpoint)
    interrupt(cluster, job)
    size, blocks = map(int, last_line(cluster, job).split())
    assert size == 400 * MIB and blocks * 512 < size / 10


def test_on_a_notice_the_newest_save_overtakes_an_older_upload(make_rig):
    size, rig = 12 * MIB, make_rig()
    rig.add_worker("w", link=(link := rig.link(rate=2 * MIB)))
    source = f"""
import os, signal, sys, time
save = lambda name: open("output/model.pt", "wb").write(name + os.urandom({size}))
signal.signal(signal.SIGTERM, lambda *_: (save(b"handler"), sys.exit()))
save(b"earlier")
time.sleep(100)
"""
    job = rig.py(source, checkpoint_every=1)
    until(lambda: link.sent > MIB)
    rig.signal("w", signal.SIGTERM)
    assert rig.exit_code("w") == 0
    assert (rig.fetch(job) / "model.pt").read_bytes().startswith(b"handler")
    assert len(rig.job(job).checkpoints) == 1 and link.sent < 1.8 * size
