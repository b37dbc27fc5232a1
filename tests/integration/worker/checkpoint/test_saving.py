"""Jobs that know nothing of output/: their saves are kept, restored, resumed from and fetched."""

import os
import tarfile
from contextlib import suppress

import pytest

from gpuq_sdk.errors import GpuqError, NotFoundError
from tests.rig import until
from tests.rig.projects import make_files

# It saves one step each time the test asks, and crashes on --resume if there is nothing to load.
TRAINER = """
import os, pathlib, sys, time
flags = pathlib.Path(os.environ["FLAGS"])
step = int(pathlib.Path(sys.argv[2]).read_text()) if sys.argv[1:] else 0
print("began at", step)
pathlib.Path("out").mkdir(exist_ok=True)
pathlib.Path("out/hparams.yaml").write_text("lr: 1")
(flags / f"flag-began-{os.environ['GPUQ_ATTEMPT']}").write_text("yes\\n")
while not (flags / "flag-end").exists():
    if (flags / "flag-step").exists():
        pathlib.Path("out/ckpt.pt").write_text(str(step := step + 1))
        (flags / "flag-step").unlink()
    time.sleep(0.02)
"""
RESUME = "--resume {checkpoint}"


def train(rig, **options):
    workdir = make_files(rig.folder / "project", {"train.py": TRAINER})
    options = {"checkpoint_every": 0.4, "env": {"FLAGS": rig.folder}, **options}
    job = rig.client.submit(["python", "train.py"], workdir=workdir, **options).id
    rig.read_flag("began-1")
    return job


def save_step(rig, job, step):
    """Returns the number of the checkpoint that holds it."""

    def stored():
        now = rig.job(job)
        if not now.checkpoint or now.checkpoint.attempt != now.attempt:
            return None
        with suppress(NotFoundError):  # A newer one has just pushed it out.
            files = rig.files(job, checkpoint=now.checkpoint.number)
            return files.get("out/ckpt.pt") == str(step) and now.checkpoint.number

    rig.flag("step").touch()
    return until(stored)


def interrupt(rig, job):
    """Waits for the next attempt to begin."""
    before = rig.job(job)
    rig.client.drain(before.worker, now=True)
    rig.client.undrain(before.worker)
    rig.read_flag(f"began-{before.attempt + 1}")


def finish(rig, job):
    rig.flag("end").touch()
    assert rig.wait(job).state == "COMPLETED", rig.output(job)
    return rig.files(job)


@pytest.mark.parametrize("save", [None, "out", "."])
def test_a_trainer_resumes_by_its_own_flag_and_its_model_is_fetched(cluster, save):
    job = train(cluster, save=save, on_resume=RESUME)
    interrupt(
        cluster, job
    )  # Only its settings have been saved, so there is nothing to resume from.
    for step in (1, 2):
        save_step(cluster, job, step)
        interrupt(cluster, job)
    assert finish(cluster, job) == {"out/ckpt.pt": "2", "out/hparams.yaml": "lr: 1"}
    log = cluster.output(job)
    assert [line[-1] for line in log.splitlines() if line.startswith("began")] == list("0012")
    assert "its latest save is out/ckpt.pt; added to the command: --resume /" in log
    assert not cluster.notes_of(job) and not any(c.unread for c in cluster.job(job).checkpoints)


@pytest.mark.parametrize("save", ["out", None])
def test_a_job_that_starts_over_is_told_and_the_checkpoint_that_it_ignored_is_kept(cluster, save):
    job = train(cluster, save=save, keep_checkpoints=1)
    for step in (1, 2, 3, 4):
        ignored = save_step(cluster, job, step)
    interrupt(cluster, job)
    for step in (1, 2):
        newest = save_step(cluster, job, step)
    remedy = f"rerun {job} --resume-from {job} --resume-checkpoint {ignored}` with --on-resume"
    note, warning = until(lambda: cluster.notes_of(job))
    assert "without reading" in note and remedy in warning
    assert finish(cluster, job)["out/ckpt.pt"] == "2" and note in cluster.output(job)
    assert cluster.notes_of(job) == [note]
    assert cluster.json("status", job)[0]["attempts"][1]["resume"] == {
        "verdict": "started_over",
        "step": 0,
        "how": "it saved anew without reading the restored out/ckpt.pt",
        "missing": [],
    }
    kept = [(each.number, each.unread) for each in cluster.job(job).checkpoints]
    assert kept == [(newest, False), (ignored, True)]
    assert "never read" in cluster.ctl("status", job).stdout

    flags = ["--resume-from", job, "--resume-checkpoint", ignored, "--on-resume", RESUME]
    assert "began at 4" in cluster.ctl("rerun", job, *flags, "--follow").stdout


def test_checkpoints_are_fetched_and_retried_from_by_their_numbers(cluster):
    job = train(cluster, on_resume=RESUME, keep_checkpoints=4)
    assert [save_step(cluster, job, step) for step in range(1, 6)] == [1, 2, 3, 4, 5]
    cluster.client.cancel(job)
    assert [each.number for each in cluster.wait(job).checkpoints] == [5, 4, 3, 2]
    for command in ("fetch", "retry"):
        assert "it has: 2, 3, 4, 5" in cluster.ctl(command, job, "--checkpoint", 1, expect=1).stderr
    cluster.curl(f"/jobs/{job}/artifact?checkpoint=2", "-o", "two.tgz")
    with tarfile.open(cluster.folder / "two.tgz") as archive:
        assert archive.extractfile("out/ckpt.pt").read() == b"2"
    cluster.ctl("retry", job, "--checkpoint", 3)
    cluster.read_flag("began-2")
    assert save_step(cluster, job, 4) == 6
    assert finish(cluster, job) and "began at 3" in cluster.output(job, attempt=2)


@pytest.mark.parametrize("save", ["out", "."])
def test_a_restore_goes_over_the_workdir_with_its_deletions(cluster, save):
    shipped = {"out/gone": "", "out/changed": "old", "out/same": "same", "code.py": ""}
    workdir = make_files(cluster.folder / "project", shipped)
    script = """case $GPUQ_ATTEMPT in
        1) rm out/gone; echo new > out/changed;;
        2) touch out/added;;
        3) rm out/changed;;
        4) find * -type f | sort; exit;;
    esac; exit 1"""
    job = cluster.sh(script, workdir=workdir, save=save, retries=3)
    assert cluster.wait(job).state == "COMPLETED"
    assert cluster.output(job, attempt=4).split() == ["code.py", "out/added", "out/same"]


def test_a_restore_writes_through_no_link_of_the_workdir(cluster):
    outside = make_files(cluster.folder / "outside", {"state": "theirs"})
    (workdir := cluster.folder / "project").mkdir()
    (workdir / "out").symlink_to(outside)
    script = (
        "if [ -L out ]; then rm out; mkdir out; echo mine > out/state; exit 1; fi; cat out/state"
    )
    job = cluster.sh(script, workdir=workdir, save="out", retries=1)
    assert cluster.wait(job).state == "COMPLETED" and cluster.output(job) == "mine\n"
    assert (outside / "state").read_text() == "theirs"


def test_a_damaged_checkpoint_leaves_the_workdir_whole_for_the_one_before(rig):
    rig.add_worker("w")
    job = train(rig, save=".", on_resume=RESUME)
    save_step(rig, job, 1)
    before = set(rig.objects())
    save_step(rig, job, 2)
    rig.client.drain("w", now=True)
    until(lambda: rig.job(job).state == "QUEUED")
    for key in set(rig.objects()) - before:
        if "/snapshots/" in key and not key.endswith("manifest"):
            rig.servers.minio.remove_object("gpuq", key)
    rig.client.undrain("w")
    assert finish(rig, job)["out/ckpt.pt"] == "1" and "began at 1" in rig.output(job, attempt=2)


def test_a_fetch_and_a_later_job_see_output_at_the_top_and_lose_neither_file_of_a_clash(cluster):
    script = "mkdir logs output/logs; for f in m.pt output/m.pt logs/a output/logs/b; do echo $f > $f; done"
    job = cluster.sh(script, save=["logs", "*.pt"])
    reader = cluster.client.submit_many(
        ["sh", "-c", "cd input/previous; cat m.pt *.m.pt logs/*"], each=job
    )
    cluster.wait(reader[0].id)
    assert cluster.output(reader[0].id).split() == [
        "output/m.pt",
        "m.pt",
        "logs/a",
        "output/logs/b",
    ]
    assert cluster.files(job)["outside-output.m.pt"] == "m.pt\n"
    assert "is fetched as outside-output.m.pt" in cluster.notes[-1]


def test_a_result_is_stored_although_the_worker_restarts_before_its_upload(rig):
    rig.add_worker("w", link=(link := rig.link()))
    job = rig.sh(f"echo > {rig.flag('began')}x; {rig.gate()}; mkdir out; echo final > out/model.pt")
    until(lambda: os.path.exists(f"{rig.flag('began')}x"))
    link.cut()
    rig.flag("go").touch()
    until(lambda: list(rig.state_dir("w-node").glob("workers/w/attempts/*/ending")))
    rig.kill("w")
    link.mend()
    rig.start("w")
    assert rig.wait(job).state == "COMPLETED" and rig.outcomes(job) == ["COMPLETED"]
    assert rig.files(job) == {"out/model.pt": "final\n"}


def test_a_save_from_a_node_whose_clock_was_ahead_does_not_hide_later_ones(cluster):
    script = """cat $1 < /dev/null; case $GPUQ_ATTEMPT in
        1) echo first > a.pt; touch -d tomorrow a.pt;;
        2) echo second > b.pt;;
        3) exit;;
    esac; sleep 0.5; exit 1"""
    options = {"on_resume": "sh {checkpoint}", "retries": 2, "checkpoint_every": 0.2}
    assert cluster.wait(job := cluster.sh(script, **options)).state == "COMPLETED"
    assert cluster.output(job, attempt=3).endswith("second\n")


@pytest.mark.parametrize("path", ["/tmp/out", "../out", "~/out", "input/x", "{where}/out"])
def test_a_saved_path_outside_the_jobs_folder_makes_no_job(cluster, path):
    before = len(cluster.client.jobs())
    with pytest.raises(GpuqError, match="have the job write to"):
        cluster.client.submit_many(["true"], save=path, params={"where": ["a", ".."]})
    assert len(cluster.client.jobs()) == before


def run_shell(rig, text, **options):
    options = {"checkpoint_every": 0.4, "env": {"FLAGS": rig.folder}, **options}
    return rig.client.submit(["bash", "-c", text, "bash"], **options).id


def wait_for_file(rig, job, name):
    def is_stored():
        with suppress(NotFoundError):
            return name in rig.files(job)

    until(is_stored)


def moved_once(rig, text, awaited, **options):
    """Runs `text`, moves the job once `awaited` is stored, and lets the second attempt end."""
    job = run_shell(rig, text + '; [ "$GPUQ_ATTEMPT" != 1 ] || sleep 100', **options)
    wait_for_file(rig, job, awaited)
    worker = rig.job(job).worker
    rig.client.drain(worker, now=True)
    rig.client.undrain(worker)
    assert rig.wait(job).state == "COMPLETED", rig.output(job)
    return job


def test_a_job_with_on_resume_keeps_its_model_whatever_output_holds(cluster):
    text = 'cat "${1:-/dev/null}"; echo x > output/preds.npy; echo weights > ckpt.pt'
    job = moved_once(cluster, text, "ckpt.pt", on_resume="{checkpoint}")
    assert "\nweights" in cluster.output(job)


def test_on_resume_is_not_added_for_files_that_no_trainer_could_load(cluster):
    text = 'echo "arguments: $#"; echo x > output/sample.png; echo x > output/tokenizer.json'
    job = moved_once(cluster, text, "tokenizer.json", on_resume="--resume")
    assert "arguments: 1" not in cluster.output(job)


def test_a_checkpoint_whose_save_the_job_deletes_unread_is_kept(cluster):
    text = 'rm -rf out; mkdir out; [ "$GPUQ_ATTEMPT" != 1 ] || echo 9000 > out/ckpt.pt'
    job = moved_once(cluster, text + "; echo > out/train.log", "out/ckpt.pt", save="out")
    (unread,) = (each for each in cluster.job(job).checkpoints if each.unread)
    assert cluster.files(job, checkpoint=unread.number)["out/ckpt.pt"] == "9000\n"
    assert "deleted the restored out/ckpt.pt" in cluster.output(job)


def test_a_job_that_resumes_from_output_is_not_blamed_for_a_cache_of_its_own(cluster):
    text = "cat output/state.json; echo f > features.npy; echo 5 > output/state.json"
    job = moved_once(cluster, text, "features.npy")
    assert not cluster.notes_of(job)


def test_setup_can_make_the_folder_in_which_the_job_saves(cluster):
    text = 'cat "${1:-/dev/null}"; echo weights > repo/ckpt.pt'
    job = moved_once(cluster, text, "repo/ckpt.pt", setup="mkdir repo", on_resume="{checkpoint}")
    assert "\nweights" in cluster.output(job) and not cluster.notes_of(job)


@pytest.mark.parametrize("folder", ["runs/a/", "./runs//a"])
def test_a_saved_path_from_a_parameter_is_cleaned_like_any_other(cluster, folder):
    command = ["bash", "-c", "mkdir -p {d}; echo w > {d}/notes"]
    (job,) = cluster.client.submit_many(command, save="{d}", params={"d": [folder]})
    cluster.wait(job.id)
    assert cluster.files(job.id) == {"runs/a/notes": "w\n"}


def test_a_job_that_resumes_from_another_keeps_what_it_has_restored(cluster):
    first = run_shell(cluster, "mkdir state; echo 900 > state/s.json", save="state")
    cluster.wait(first)
    second = run_shell(cluster, "echo 950 >> state/s.json", resume_from=first)
    cluster.wait(second)
    assert cluster.files(second) == {"state/s.json": "900\n950\n"}


def test_resume_from_restores_a_model_without_on_resume(cluster):
    first = run_shell(cluster, "echo 900 > ckpt.pt")
    cluster.wait(first)
    second = run_shell(cluster, "cat ckpt.pt", resume_from=first)
    assert cluster.wait(second).state == "COMPLETED" and cluster.output(second) == "900\n"
