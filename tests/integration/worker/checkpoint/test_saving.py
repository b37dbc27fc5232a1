"""Jobs that know nothing of output/: their saves are kept, restored, resumed from and fetched."""

import os
import tarfile
import time
from contextlib import suppress

import pytest

from gpuq_sdk.errors import GpuqError, NotFoundError
from tests.rig import until
from tests.rig.projects import make_files
from tests.rig.rig import contents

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


def files_of(rig, job, **choice):
    folder = rig.client.fetch(job, rig.folder / f"fetched-{time.time_ns()}", **choice)
    return {str(file.relative_to(folder)): data.decode() for file, data in contents(folder).items()}


def save_step(rig, job, step):
    """Returns the number of the checkpoint that holds it."""

    def stored():
        now = rig.job(job)
        if not now.checkpoint or now.checkpoint.attempt != now.attempt:
            return None
        with suppress(NotFoundError):  # A newer one has just pushed it out.
            files = files_of(rig, job, checkpoint=now.checkpoint.number)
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
    return files_of(rig, job)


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
    assert not cluster.job(job).notes and not any(c.unread for c in cluster.job(job).checkpoints)


@pytest.mark.parametrize(("save", "says"), [("out", "without reading"), (None, "was not restored")])
def test_a_job_that_starts_over_is_told_and_the_checkpoint_that_it_ignored_is_kept(
    cluster, save, says
):
    job = train(cluster, save=save, keep_checkpoints=1)
    for step in (1, 2, 3, 4):
        ignored = save_step(cluster, job, step)
    interrupt(cluster, job)
    for step in (1, 2):
        newest = save_step(cluster, job, step)
    remedy = f"rerun {job} --resume-from {job} --resume-checkpoint {ignored}` with --on-resume"
    (note,) = until(lambda: cluster.job(job).notes)
    assert says in note and remedy in note
    assert finish(cluster, job)["out/ckpt.pt"] == "2" and note in cluster.output(job)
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
    assert files_of(cluster, job)["outside-output.m.pt"] == "m.pt\n"
    assert "is fetched as outside-output.m.pt" in cluster.notes[-1]


def test_status_names_a_model_that_will_not_be_kept_while_the_job_runs_and_afterwards(cluster):
    job = cluster.sh(f"mkdir runs; touch runs/last.ckpt; {cluster.gate()}", save="logs")
    (note,) = until(lambda: cluster.job(job).notes)
    assert "does not keep the model file runs/last.ckpt" in note and "--save runs" in note
    cluster.flag("go").touch()
    assert cluster.wait(job).notes == [note]


def test_found_models_are_stored_although_the_worker_restarts_before_their_upload(rig):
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
    assert files_of(rig, job) == {"out/model.pt": "final\n"}


def test_a_save_from_a_node_whose_clock_was_ahead_does_not_hide_later_ones(cluster):
    script = """cat $1 < /dev/null; case $GPUQ_ATTEMPT in
        1) echo first > a.pt; touch -d tomorrow a.pt;;
        2) echo second > b.pt;;
        3) exit;;
    esac; sleep 0.5; exit 1"""
    options = {"on_resume": "sh {checkpoint}", "retries": 2, "checkpoint_every": 0.2}
    assert cluster.wait(job := cluster.sh(script, **options)).state == "COMPLETED"
    assert cluster.output(job, attempt=3).endswith("second\n")


@pytest.mark.parametrize("same_home", [True, False])
def test_a_jobs_folder_is_the_same_on_nodes_with_one_home_or_status_says_so(rig, same_home):
    def add(name, home):
        rig.add_worker(name, env={"GPUQ_STATE_DIR": "", "GPUQ_HOME": str(rig.folder / home)})

    add("a", "home")
    script = f"[ -e output/m.pt ] && exec test $(cat output/m.pt) = $PWD; pwd > output/m.pt; {rig.gate()}"
    job = rig.sh(script, checkpoint_every=0.4)
    until(lambda: rig.job(job).checkpoint)
    add("b", "home" if same_home else "other")
    rig.client.drain("a", now=True)
    ended = rig.wait(job)
    assert ended.state == ("COMPLETED" if same_home else "FAILED")
    assert any("folder has moved" in note for note in ended.notes) != same_home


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
            return name in files_of(rig, job)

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


def test_a_found_file_that_stays_open_does_not_stop_the_checkpoints_of_output(cluster):
    text = "exec 3>replay.npy; echo 1 > output/state.json; while echo x >&3; do sleep 0.1; done"
    job = run_shell(cluster, text)
    wait_for_file(cluster, job, "state.json")
    until(lambda: "replay.npy" in cluster.ctl("status", job).stdout)
    cluster.client.cancel(job)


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
    assert files_of(cluster, job, checkpoint=unread.number)["out/ckpt.pt"] == "9000\n"
    assert "deleted the restored out/ckpt.pt" in cluster.output(job)


def test_a_job_that_resumes_from_output_is_not_blamed_for_a_cache_of_its_own(cluster):
    text = "cat output/state.json; echo f > features.npy; echo 5 > output/state.json"
    job = moved_once(cluster, text, "features.npy")
    assert not cluster.job(job).notes


def test_setup_can_make_the_folder_in_which_models_are_found(cluster):
    text = 'cat "${1:-/dev/null}"; echo weights > repo/ckpt.pt'
    job = moved_once(cluster, text, "repo/ckpt.pt", setup="mkdir repo", on_resume="{checkpoint}")
    assert "\nweights" in cluster.output(job) and not cluster.job(job).notes


@pytest.mark.parametrize("folder", ["runs/a/", "./runs//a"])
def test_a_saved_path_from_a_parameter_is_cleaned_like_any_other(cluster, folder):
    command = ["bash", "-c", "mkdir -p {d}; echo w > {d}/notes"]
    (job,) = cluster.client.submit_many(command, save="{d}", params={"d": [folder]})
    cluster.wait(job.id)
    assert files_of(cluster, job.id) == {"runs/a/notes": "w\n"}


def test_a_job_that_resumes_from_another_goes_on_saving_the_same_paths(cluster):
    first = run_shell(cluster, "mkdir state; echo 900 > state/s.json", save="state")
    cluster.wait(first)
    second = run_shell(cluster, "echo 950 >> state/s.json", resume_from=first)
    cluster.wait(second)
    assert files_of(cluster, second) == {"state/s.json": "900\n950\n"}


def test_resume_from_restores_found_models_without_on_resume(cluster):
    first = run_shell(cluster, "echo 900 > ckpt.pt")
    cluster.wait(first)
    second = run_shell(cluster, "cat ckpt.pt", resume_from=first)
    assert cluster.wait(second).state == "COMPLETED" and cluster.output(second) == "900\n"


@pytest.mark.parametrize(
    ("flags", "path"), [(["--save", "otu"], "out/model.pt"), ([], "data/run/lstm.pt")]
)
def test_follow_and_fetch_name_a_model_that_was_not_kept(cluster, flags, path):
    text = f"mkdir -p {os.path.dirname(path)}; echo w > {path}"
    assert path in cluster.ctl("submit", *flags, "--follow", "--", "bash", "-c", text).stderr
    assert path in cluster.ctl("fetch", cluster.client.jobs()[-1].id, expect=1).stderr
