import io
import os
import subprocess
import tarfile

import pytest

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import AlreadyExistsError, NotFoundError, StateError
from tests.rig import until

THREE_FILES = """
import os, pathlib, sys, time
files = [pathlib.Path("output", name) for name in ("model.pt", "optimizer.pt", "state.json")]
if os.environ["GPUQ_ATTEMPT"] != "1":
    sys.exit(print(*({file.read_text()[-1] for file in files})))
for step in "12":
    for file in files:
        file.write_text(os.urandom(3_000_000 * (file.suffix == ".pt")).hex() + step)
        if step == "2" and sys.argv[2] == "save":
            print(os.getpid(), file=open(sys.argv[1] + "-saving", "w"), flush=True)
            time.sleep(600)
    while not os.path.exists(sys.argv[1] + step):
        time.sleep(0.05)
"""


def stepper(rig, steps, **options):
    """A job that saves a new large file each time the test lets it, and lists output/ if resumed."""
    save = f"echo $i > output/step.pt; head -c 2M /dev/urandom > output/w.pt; {rig.gate('step$i')}"
    script = f"[ $GPUQ_RESUMED = 0 ] || exec cat output/step.pt; for i in $(seq {steps}); do {save}; done"
    job, seen = rig.sh(script, checkpoint_every=0.4, **options), []
    for step in range(1, steps + 1):
        until(lambda: (newest := rig.job(job).checkpoint) and newest not in seen)
        seen.append(rig.job(job).checkpoint)
        if step < steps:
            rig.flag(f"step{step}").touch()
    return job


def snapshot_ids(rig, job):
    return [checkpoint.id for checkpoint in rig.client._get(job).checkpoints]


def chunks_of(rig, snapshot_id):
    return [
        key for key in rig.objects() if f"/{snapshot_id}/" in key and not key.endswith("manifest")
    ]


@pytest.mark.parametrize("victim", ["job", "worker"])
def test_a_kill_in_the_middle_of_a_three_file_save_resumes_from_one_step(rig, victim):
    rig.add_worker("w")
    command = ["python", "-c", THREE_FILES, str(rig.flag("step")), "save"]
    job = rig.client.submit(command, checkpoint_every=6, retries=1).id
    until(lambda: rig.job(job).checkpoint)
    rig.flag("step1").touch()
    pid = int(rig.read_flag("step-saving"))
    if victim == "job":
        os.kill(pid, 9)
    else:
        rig.kill("w")
        rig.start("w")
    assert rig.wait(job).state == "COMPLETED"
    assert rig.output(job, attempt=2) == "1\n"


def test_a_kill_in_the_middle_of_an_upload_resumes_from_the_checkpoint_before(rig):
    link = rig.link()
    rig.add_worker("w", "--store-address", link.to(rig.config.store_port))
    job = rig.client.submit(
        ["python", "-c", THREE_FILES, str(rig.flag("step")), ""], checkpoint_every=2
    ).id
    until(lambda: rig.job(job).checkpoint)
    link.rate, before = 500_000, link.sent
    rig.flag("step1").touch()
    until(lambda: link.sent > before + 500_000)
    rig.kill("w")
    link.rate = None
    rig.start("w")
    assert rig.wait(job).state == "COMPLETED"
    assert rig.output(job, attempt=2) == "1\n"
    until(
        lambda: (
            {k.split("/")[-2] for k in rig.objects() if "snapshots" in k}
            == {*snapshot_ids(rig, job)}
        )
    )


def move_to_a_cold_node(rig):
    """The old node would take the pieces from its cache, and never meet the damage."""
    rig.add_worker("new")
    rig.client.drain("old")
    rig.keeper("old").kill()


@pytest.mark.parametrize("harm", ["altered", "missing", "no manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(rig, harm):
    rig.add_worker("old")
    job = stepper(rig, 2)
    key = chunks_of(rig, snapshot_ids(rig, job)[0])[0]
    if harm != "altered":
        name = "manifest" if harm == "no manifest" else key.rpartition("/")[2]
        rig.servers.minio.remove_object("gpuq", f"{key.rpartition('/')[0]}/{name}")
    else:
        size = rig.objects()[key]
        rig.servers.minio.put_object("gpuq", key, io.BytesIO(bytes(size)), size)
    assert (rig.fetch(job) / "step.pt").read_text() == "1\n"
    move_to_a_cold_node(rig)
    assert rig.wait(job).state == "COMPLETED"
    assert rig.output(job, attempt=2) == "1\n"
    assert "is damaged in the store" in rig.ctl("status", job).stdout


def test_a_job_with_no_whole_checkpoint_fails_instead_of_starting_over(rig):
    rig.add_worker("old")
    job = stepper(rig, 1, retries=3)
    rig.servers.minio.remove_object("gpuq", chunks_of(rig, snapshot_ids(rig, job)[0])[0])
    move_to_a_cold_node(rig)
    failed = rig.wait(job)
    assert (failed.reason, failed.attempt) == ("RESTORE_FAILED", 2)
    rig.flag("step1").touch()
    rig.ctl("retry", "--fresh", job)
    assert rig.wait(job).state == "COMPLETED"


def test_a_store_that_is_away_never_means_starting_from_nothing(rig):
    link = rig.link()
    rig.add_worker("w", "--store-address", link.to(rig.config.store_port))
    job = stepper(rig, 1)
    link.cut()
    rig.keeper("w").kill()
    until(lambda: rig.job(job).reason == "PREPARING")
    link.reset()
    link.mend()
    rig.wait(job)
    assert rig.output(job, attempt=2) == "1\n"


def test_three_checkpoints_are_kept_and_one_of_logs_alone_replaces_the_newest(cluster):
    job = stepper(cluster, 5)
    kept = snapshot_ids(cluster, job)
    area = chunks_of(cluster, kept[0])[0].rsplit("/", 2)[0]
    until(
        lambda: {key.split("/")[-2] for key in cluster.objects() if key.startswith(area)} == {*kept}
    )
    assert len(kept) == 3
    (cluster.node_dir / "jobs" / str(job) / "output" / "train.log").write_text("a line\n")
    until(lambda: snapshot_ids(cluster, job) != kept)
    assert snapshot_ids(cluster, job)[1:] == kept[1:]
    assert cluster.job(job).checkpoint.uploaded_bytes == len("a line\n")


def test_an_open_database_and_a_progress_file_do_not_stop_checkpoints(cluster):
    source = """
import itertools, pathlib, sqlite3, time
database = sqlite3.connect("output/runs.db", isolation_level=None)
database.execute("create table steps (n)")
for step in itertools.count():
    database.execute("insert into steps values (?)", [step])
    pathlib.Path("output/progress").write_text(f"{step:9}")
    if step % 100 == 0:
        pathlib.Path("output/model.pt").write_text(f"{step:9}" * 500_000)
    time.sleep(0.01)
"""
    job, steps = cluster.py(source, checkpoint_every=0.5), set()
    until(lambda: (checkpoint := cluster.job(job).checkpoint) and checkpoint.files >= 3)

    def saw_three_saves():
        folder = cluster.fetch(job)
        model = (folder / "model.pt").read_text()
        assert model == model[:9] * 500_000 and len((folder / "progress").read_text()) == 9
        steps.add(model[:9])
        return len(steps) == 3

    until(saw_three_saves)
    assert cluster.job(job).checkpoint.open_files >= 1


def test_a_job_whose_captures_keep_being_deferred_says_so(cluster):
    job = cluster.sh("exec 3> output/model.pt; sleep 600", checkpoint_every=1)
    assert "'output/model.pt' is open for writing" in until(lambda: cluster.job(job).notes)[0]


@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk, in a namespace of its own")
def test_a_job_that_fills_the_disk_fails_and_costs_neither_its_checkpoint_nor_the_next_job(rig):
    (disk := rig.state_dir("small")).mkdir(parents=True)
    mount = [
        "unshare",
        "-m",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=64M none {disk} && exec "$@"',
        "sh",
    ]
    rig.add_worker("w", node="small", prefix=mount)
    fill = f"echo good > output/model.pt; {rig.gate()}; cat /dev/zero > output/model.pt"
    job = rig.sh(f"[ $GPUQ_ATTEMPT = 1 ] || exec cat output/model.pt; {fill}", checkpoint_every=4)
    following = rig.sh("head -c 30M /dev/zero > scratch")
    until(lambda: rig.job(job).checkpoint)
    rig.flag("go").touch()
    assert "it filled the disk of w" in rig.wait(job).message and rig.outcomes(job) == ["FAILED"]
    assert rig.wait(following).attempt == 1 and rig.outcomes(following) == ["COMPLETED"]
    rig.client.retry(job)
    assert rig.wait(job).state == "COMPLETED"
    assert rig.output(job, attempt=2) == "good\n"


def test_a_failed_jobs_output_is_its_result_but_a_fresh_save_is_no_resume_point(cluster):
    script = "cat output/*; echo $GPUQ_ATTEMPT > output/model.pt; exit 3"
    job = cluster.wait(cluster.sh(script, retries=1))
    assert (job.exit_code, job.checkpoint) == (3, None)
    assert "No such file" in cluster.output(job.id, attempt=2)
    assert (cluster.fetch(job.id) / "model.pt").read_text() == "2\n"


def test_resume_from_starts_with_another_jobs_checkpoint_and_outlives_it(cluster):
    first = stepper(cluster, 1)
    cluster.client.cancel(first)
    cluster.wait(first)
    script = "echo $GPUQ_RESUMED >> output/step.pt; sleep 1"
    second = cluster.wait(cluster.sh(script, resume_from=first, checkpoint_every=0.2)).id
    doomed = chunks_of(cluster, snapshot_ids(cluster, first)[0])
    cluster.client.remove(first)
    until(lambda: cluster.objects().keys().isdisjoint(doomed))
    assert (cluster.fetch(second) / "step.pt").read_text() == "1\n1\n"
    assert cluster.client.files(second)["w.pt"] == 2 * MIB


def test_an_empty_output_uploads_nothing_and_a_fifo_is_skipped_with_a_note(rig):
    rig.add_worker("w")
    job = rig.wait(rig.sh("true"))
    assert (job.result, rig.objects()) == (None, {})
    assert "nothing saved" in rig.ctl("status").stdout
    assert "nothing saved" in rig.ctl("fetch", job.id, "-o", "x", expect=1).stderr
    job = rig.wait(rig.sh("mkfifo output/pipe; touch output/file"))
    assert "output/pipe, which is a socket, a pipe" in job.notes[0]
    assert rig.client.files(job.id) == {"file": 0}


def test_rm_leaves_nothing_of_a_job_and_every_other_job_whole(rig):
    rig.add_worker("w")
    (data := rig.folder / "data").write_bytes(os.urandom(2 * MIB))
    copy = "echo log; cp -L input/data output/"
    kept = rig.wait(rig.sh(copy, inputs={"data": data})).id
    before = rig.objects()
    (own := rig.folder / "own").write_text("only for the second job")
    doomed = rig.wait(rig.sh(copy, inputs={"data": data, "own": own})).id
    waiting = rig.sh("true", inputs={"x": doomed}, classes=["absent"])
    with pytest.raises(StateError, match=f"needed by unfinished job {waiting}"):
        rig.client.remove(doomed)
    rig.client.cancel(waiting)
    rig.ctl("rm", doomed, waiting)
    until(lambda: rig.objects() == before)
    assert (rig.fetch(kept) / "data").read_bytes() == data.read_bytes()
    rig.client.remove(kept)
    until(lambda: not rig.objects())
    until(
        lambda: (
            not any(
                rig.etcd_count(t)
                for t in ("finished/", "submissions/", "inputs/", "trash/", "requests/")
            )
        )
    )
    with pytest.raises(NotFoundError, match="has been removed"):
        rig.job(kept)


def test_rm_spares_a_download_that_is_under_way(cluster):
    job = cluster.wait(cluster.sh("head -c 80M /dev/urandom > output/large")).id
    other = cluster.wait(cluster.sh("echo x > output/x")).id
    marker = chunks_of(cluster, snapshot_ids(cluster, other)[0])[0]

    def remove_both(what, done, total):
        if done <= 8 * MIB:
            cluster.client.remove([job, other])
            until(lambda: marker not in cluster.objects())

    slow = cluster.client_for(cluster.env["GPUQ_JOIN"], on_progress=remove_both)
    assert (slow.fetch(job, cluster.folder / "out") / "large").stat().st_size == 80 * MIB


def test_keep_removes_old_jobs(make_rig):
    rig = make_rig(keep=1)
    rig.add_worker("w")
    waiting = rig.sh("true", classes=["absent"])
    rig.sh("echo log; echo x > output/x")
    until(lambda: [job.id for job in rig.client.jobs()] == [waiting] and not rig.objects())


def test_fetch_in_all_its_forms(cluster):
    script = (
        "mkdir -p output/logs/empty; echo $GPUQ_PARAM_I > output/m.pt; echo l > output/logs/a.csv"
    )
    first, second = (
        j.id for j in cluster.client.submit_many(["bash", "-c", script], params={"i": "1,2"})
    )
    cluster.client.wait_all([first, second])
    out = cluster.folder / "out"
    cluster.ctl("fetch", f"{first}-{second}", "-o", out)
    assert [(out / str(job) / "m.pt").read_text() for job in (first, second)] == ["1\n", "2\n"]
    assert (out / str(first) / "logs" / "empty").is_dir()

    cluster.ctl("fetch", first, "-o", "one.tar.gz", "--include", "*.csv")
    with tarfile.open(cluster.folder / "one.tar.gz") as archive:
        assert archive.getnames() == ["logs", "logs/a.csv"]
    assert subprocess.check_output(["tar", "xzOf", cluster.folder / "one.tar.gz"]) == b"l\n"
    assert "exists" in cluster.ctl("fetch", first, "-o", "one.tar.gz", expect=1).stderr
    assert cluster.ctl("fetch", first, "--list", "-q").stdout == "logs/a.csv\nm.pt\n"
    assert "--list" in cluster.ctl("fetch", first, "--include", "nope", expect=1).stderr

    mine = out / str(first)
    (mine / "notes").write_text("mine")
    cluster.client.fetch(first, mine)
    (mine / "logs" / "a.csv").unlink()
    with pytest.raises(AlreadyExistsError, match="--force"):
        cluster.client.fetch(second, mine)
    assert (mine / "m.pt").read_text() == "1\n" and not (mine / "logs" / "a.csv").exists()
    cluster.client.fetch(second, mine, force=True)
    assert [(mine / name).read_text() for name in ("m.pt", "logs/a.csv", "notes")] == [
        "2\n",
        "l\n",
        "mine",
    ]


def test_fetch_does_not_write_through_a_local_symlink(cluster):
    job = cluster.wait(cluster.sh("mkdir output/d; echo new > output/d/f")).id
    (elsewhere := cluster.folder / "elsewhere").mkdir()
    (out := cluster.folder / "out").mkdir()
    (out / "d").symlink_to(elsewhere)
    cluster.ctl("fetch", job, "-o", out, expect=1)
    cluster.ctl("fetch", job, "-o", out, "--force")
    assert ((out / "d" / "f").read_text(), list(elsewhere.iterdir())) == ("new\n", [])


@pytest.mark.parametrize(
    "ending",
    [
        "trap 'echo bye' EXIT; echo 2 > output/a.pt; {wait}",
        "trap 'echo bye' EXIT; (echo 2; {wait}) > output/a.pt",
        "rm output/a.pt; echo oops > output/train.log; {up}; exit 1",
    ],
    ids=["cancelled between files", "cancelled inside a file", "crashed after deleting"],
)
def test_an_ending_in_the_middle_of_a_save_is_no_resume_point(cluster, ending):
    up = f"echo up > {cluster.flag('up')}"
    first = f"echo 1 | tee output/a.pt > output/b.pt; {cluster.gate()}; "
    script = (
        "cat output/a.pt output/b.pt && exit; "
        + first
        + ending.format(up=up, wait=f"{up}; sleep 600")
    )
    job = cluster.sh(script, checkpoint_every=6)
    until(lambda: cluster.job(job).checkpoint)
    cluster.flag("go").touch()
    cluster.read_flag("up")
    if "wait" in ending:
        cluster.client.cancel(job)
    cluster.wait(job)
    cluster.client.retry(job)
    until(lambda: cluster.job(job).attempt == 2 and cluster.output(job, attempt=2))
    assert cluster.output(job, attempt=2) == "1\n1\n"


def test_an_interruption_while_the_store_is_away_only_hands_the_job_back(rig):
    link = rig.link()
    rig.add_worker("w", "--store-address", link.to(rig.config.store_port))
    job = stepper(rig, 1)
    link.close()
    rig.keeper("w").kill()
    until(lambda: rig.job(job).reason == "PREPARING" and rig.worker("w").state == "UNHEALTHY")
    rig.terminate("w")
    assert (rig.job(job).state, rig.outcomes(job)) == ("QUEUED", ["LOST", "INTERRUPTED"])


def test_a_write_just_before_sigterm_is_not_taken_for_the_handlers(cluster):
    # In one process: a shell's child that is signalled just before its exec does write afterwards.
    writer = "import os; print('up', flush=True)\nwhile True: os.chmod('output/a.pt', 0o644)"
    for index in range(6):
        job = cluster.sh(
            f'trap : EXIT; echo 1 > output/a.pt; python -c "{writer}" > {cluster.flag(index)}'
        )
        cluster.read_flag(index)
        cluster.client.cancel(job)
        assert cluster.wait(job).checkpoint is None
