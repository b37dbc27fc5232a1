"""An idle worker prepares a job that is about to lose its node, and preparation runs side by side."""

import os
import signal
from contextlib import closing

import pytest

from tests.rig import is_alive, until
from tests.rig.projects import BACKEND, Index, src_project, wheel

SIZE = 40_000_000


@pytest.fixture
def index(tmp_path):
    with closing(Index(tmp_path / "index")) as made:
        made.publish("kit")
        yield made


def start_training(rig, index=None, **options):
    """A job on `old` with a large file that stays, and a small one that it saves when it is stopped."""
    rig.add_worker("old", env=index and index.env)
    digest = rig.flag("digest")
    job = rig.sh(
        f"""[ $GPUQ_RESUMED = 1 ] && exec sha1sum -c {digest}
        head -c {SIZE} /dev/urandom > base; sha1sum base | sed s,base,output/base.pt, > {digest}
        mv base output/base.pt
        trap 'date > output/head.pt; sha1sum output/head.pt >> {digest}; exit 143' TERM
        sleep 600 & wait""",
        checkpoint_every=0.5,
        **options,
    )
    until(lambda: rig.job(job).checkpoint)
    return job


def is_warm(rig, job):
    return f"prepared job {job} ahead" in rig.log("new")


def test_a_silent_nodes_job_is_prepared_during_the_wait(rig, index):
    (listing := rig.folder / "requirements.txt").write_text("kit")
    (data := rig.folder / "data").write_bytes(os.urandom(SIZE // 4))
    job = start_training(rig, index, requirements=listing, inputs={"data": data})
    rig.add_worker("new", link=(link := rig.link()), env=index.env)
    rig.freeze("old")
    until(lambda: is_warm(rig, job))
    index.away = True
    assert rig.wait(job).state == "COMPLETED" and rig.outcomes(job) == ["LOST", "COMPLETED"]
    assert "and 0 B was downloaded" in rig.log("new") and link.received < 1.3 * SIZE
    assert "kit" not in rig.output(job, attempt=2)


def test_after_a_drain_only_the_last_save_is_left_to_download(rig):
    job = start_training(rig)
    rig.add_worker("new", link=(link := rig.link()))
    rig.client.drain("old")
    until(lambda: rig.worker("new").message == f"has the files of job {job}")
    assert rig.job(job).attempt == 1 and rig.worker("new").state == "IDLE"
    before = link.received
    rig.signal("old", signal.SIGTERM)
    assert rig.wait(job).state == "COMPLETED" and "head.pt: OK" in rig.output(job)
    assert link.received - before < SIZE / 20


@pytest.mark.parametrize("killed", [False, True], ids=["handed over", "killed"])
def test_the_attempt_goes_on_from_where_the_warming_was(rig, killed):
    job = start_training(rig)
    rig.add_worker("new", link=(link := rig.link(rate=SIZE / 8)))
    rig.client.drain("old")
    until(lambda: link.received > 0.9 * SIZE)
    if killed:
        rig.kill("new")
        rig.start("new")
    rig.client.drain("old", now=True)
    assert rig.wait(job).state == "COMPLETED"
    assert link.received < (1.6 if killed else 1.05) * SIZE


def test_warming_gives_way_to_another_job_even_in_the_middle_of_an_install(rig, index):
    project = src_project(rig.folder / "project")
    hang = f"""
import os, time
if os.environ["GPUQ_WORKER"] == "new":
    print(os.getpid(), file=open({str(rig.flag("building"))!r}, "w"), flush=True)
    time.sleep(600)
"""
    (project / "backend.py").write_text(hang + BACKEND)
    job = start_training(rig, index, workdir=project, requirements=project / "pyproject.toml")
    rig.add_worker("new", link=(link := rig.link(rate=SIZE / 100)), env=index.env)
    rig.client.drain("old")
    builder = int(rig.read_flag("building"))
    assert rig.wait(rig.sh("true")).state == "COMPLETED"
    assert not is_alive(builder) and link.received < SIZE / 2
    assert rig.outcomes(job) == [None] and rig.job(job).state == "RUNNING"


def test_a_neighbour_builds_the_environment_without_disturbing_the_running_job(rig, index):
    (listing := rig.folder / "requirements.txt").write_text("kit")
    job = start_training(rig, index, requirements=listing)
    rig.add_worker("new", node="old-node", env=index.env)
    for seal in rig.state_dir("old-node").glob("cache/env-*/seal"):
        seal.unlink()
    rig.client.drain("old")
    until(lambda: is_warm(rig, job))
    assert list(rig.state_dir("old-node").glob("cache/env-*/seal"))
    assert rig.job(job).attempt == 1 and (rig.state_dir("old-node") / f"jobs/{job}/output").exists()


def test_an_environment_that_needs_a_secret_is_left_to_the_attempt(rig, index):
    (listing := rig.folder / "requirements.txt").write_text("kit")
    job = start_training(rig, index, requirements=listing, secrets={"PIP_PASSWORD": "hunter22"})
    rig.add_worker("new", env=index.env)
    rig.client.drain("old")
    until(lambda: is_warm(rig, job))
    assert not list(rig.state_dir("new-node").glob("cache/env-*"))


def test_the_environment_is_built_while_the_inputs_arrive(rig, index):
    (listing := rig.folder / "requirements.txt").write_text("kit")
    (data := rig.folder / "data").write_bytes(os.urandom(SIZE))
    rig.add_worker("w", link=(link := rig.link(rate=SIZE / 200)), env=index.env)
    job = rig.py("import kit; open('input/data')", requirements=listing, inputs={"data": data})
    until(lambda: list(rig.state_dir("w-node").glob("cache/env-*/seal")))
    assert link.received < SIZE
    link.rate = None
    assert rig.wait(job).state == "COMPLETED"


def test_a_failed_install_ends_the_downloads_beside_it(rig, index):
    (listing := rig.folder / "requirements.txt").write_text("no-such-package")
    (data := rig.folder / "data").write_bytes(os.urandom(SIZE))
    rig.add_worker("w", link=(link := rig.link(rate=SIZE / 100)), env=index.env)
    ended = rig.wait(rig.sh("true", requirements=listing, inputs={"data": data}))
    assert "could not be installed" in ended.message and link.received < SIZE


def test_an_installer_can_still_read_the_jobs_inputs(rig, index):
    wheel(wheels := rig.folder / "wheels", "private")
    (listing := rig.folder / "requirements.txt").write_text("private")
    rig.add_worker("w", env=index.env)
    variables = {"PIP_FIND_LINKS": f"{rig.state_dir('w-node')}/jobs/1/input/wheels"}
    job = rig.py("import private", requirements=listing, inputs={"wheels": wheels}, env=variables)
    assert rig.wait(job).state == "COMPLETED", rig.output(job)
