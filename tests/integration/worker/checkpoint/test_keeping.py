"""With no flag about saving, all that a job writes is kept, and its next attempt finds it."""

import os
import random
import shlex

import pytest

from gpuq_sdk.errors import AlreadyExistsError, InvalidArgumentError
from tests.integration.worker.checkpoint.test_saving import moved_once, run_shell, wait_for_file
from tests.rig import until
from tests.rig.projects import make_files
from tests.unit.worker.checkpoint.test_written import FILES, FOLDERS


@pytest.mark.parametrize("seed", range(4))
def test_every_file_that_a_completed_job_wrote_is_in_its_result_unless_excluded(cluster, seed):
    rng, expected, attempts = random.Random(seed), {}, []
    folders = [folder for folder in FOLDERS if folder != "output"]
    for attempt in (1, 2):
        lines = []
        for count in range(25):
            folder, name = rng.choice(folders), rng.choice(FILES[:-1])
            path, text = f"{folder}/{name}".lstrip("/"), f"{attempt}.{count}\n"
            lines.append(f"mkdir -p ./{folder}; printf '{text}' >> {shlex.quote(path)}")
            if folder != "scratch" and name != "x.tmp":
                expected[path] = expected.get(path, "") + text
        attempts.append("; ".join([*lines, "touch ready"]))
    text = f"if [ $GPUQ_ATTEMPT = 1 ]; then {attempts[0]}; else {attempts[1]}; fi"
    workdir = make_files(cluster.folder / "project", {"untouched.py": ""})
    job = moved_once(cluster, text, "ready", workdir=workdir, exclude=["scratch/", "*.tmp"])
    assert cluster.files(job) == expected | {"ready": ""}


def test_what_setup_made_is_neither_kept_nor_in_the_way_of_what_the_job_changed(cluster):
    setup = "mkdir data; echo raw > data/a; echo raw > data/b; echo raw > data/c"
    text = "cat data/*; echo changed > data/b; rm -f data/c; touch ready"
    job = moved_once(cluster, text, "ready", setup=setup)
    assert cluster.output(job, attempt=2).endswith("raw\nchanged\n")
    assert cluster.files(job) == {"data/b": "changed\n", "ready": ""}


@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        ({}, ["INTERRUPTED", "FAILED", "COMPLETED"]),
        ({"start_over": True}, ["INTERRUPTED", "COMPLETED"]),
    ],
)
def test_a_script_that_cannot_run_twice_in_one_folder_completes(cluster, options, outcomes):
    text = "mkdir run || exit 1; echo $GPUQ_ATTEMPT > run/model.pt"
    job = moved_once(cluster, text, "run/model.pt", **options)
    assert cluster.outcomes(job) == outcomes
    assert cluster.files(job) == {"run/model.pt": f"{len(outcomes)}\n"}
    assert cluster.files(job, checkpoint=1) == {"run/model.pt": "1\n"}


def test_a_clean_attempt_still_gets_output(cluster):
    text = "ln -sT $GPUQ_OUTPUT_DIR results || exit 1; echo $GPUQ_ATTEMPT >> results/done"
    assert cluster.files(moved_once(cluster, text, "done")) == {"done": "1\n3\n"}


def test_a_clean_attempt_that_fails_too_ends_the_job_and_a_fetch_still_brings_its_save(cluster):
    text = "echo began > train.log; [ $GPUQ_ATTEMPT = 1 ] || exit 7; seq 999 > m.pt; sleep 600"
    wait_for_file(cluster, job := run_shell(cluster, text), "m.pt")
    cluster.client.drain(worker := cluster.job(job).worker, now=True)
    cluster.client.undrain(worker)
    assert cluster.wait(job).exit_code == 7
    assert cluster.outcomes(job) == ["INTERRUPTED", "FAILED", "FAILED"]
    assert cluster.files(job)["m.pt"].endswith("999\n")


def test_an_exclusion_reaches_a_running_job(cluster):
    text = f"mkdir raw; echo a > raw/a; echo 1 > m.pt; {cluster.gate()}; echo b > raw/b"
    wait_for_file(cluster, job := run_shell(cluster, text), "raw/a")
    cluster.ctl("update", job, "--exclude", "raw")
    until(lambda: cluster.job(job).checkpoint.files == 1)
    cluster.flag("go").touch()
    assert cluster.files(cluster.wait(job).id) == {"m.pt": "1\n"}


@pytest.mark.parametrize("pattern", ["../x", "a/../../x", "~/runs", ""])
def test_an_exclusion_that_leads_outside_the_folder_makes_no_job(cluster, pattern):
    with pytest.raises(InvalidArgumentError, match="give a pattern such as"):
        cluster.sh("true", exclude=[pattern])


def test_save_limits_the_checkpoints_and_the_result_has_the_rest(cluster):
    text = (
        f"mkdir backup; echo 0 > early.txt; echo 1 > backup/b; {cluster.gate()}; echo 2 > f.keras"
    )
    wait_for_file(cluster, job := run_shell(cluster, text, save="backup"), "backup/b")
    assert cluster.files(job).keys() == {"backup/b"}
    cluster.flag("go").touch()
    assert cluster.files(cluster.wait(job).id).keys() == {"backup/b", "early.txt", "f.keras"}


def test_a_large_download_delays_no_checkpoint_and_is_stored_once(rig):
    rig.add_worker("w", link=(link := rig.link(rate=1e6)))
    download = "mkdir data; head -c 300M /dev/urandom > data/train.bin"
    text = f"{download}; until [ -e {rig.flag('go')} ]; do date +%N > model.pt; sleep 1; done"
    job = run_shell(rig, text)
    until(lambda: (saved := rig.job(job).checkpoint) and saved.number >= 3)
    assert list(rig.client.files(job)) == ["model.pt"]
    assert f"update {job} --exclude /data/`" in until(lambda: rig.notes_of(job))[0]
    link.rate = None
    until(lambda: rig.job(job).checkpoint.files == 2, 120)
    rig.flag("go").touch()
    assert rig.client.files(rig.wait(job).id)["data/train.bin"] == 300 * 2**20
    assert link.sent < 1.1 * 300 * 2**20


def test_a_sweep_leaves_dollar_braces_alone_and_splits_no_value_inside(cluster):
    text = "seed=s{seed}; mkdir ${seed}; echo '{sizes}' > ${seed}/sizes"
    params = ["--param", "seed=3", "--param", 'sizes=[1,2],{"a":1,"b":2},"c,d"']
    jobs = cluster.json("submit", *params, "--", "bash", "-c", text)
    found = [cluster.files(cluster.wait(job["id"]).id)["s3/sizes"].strip() for job in jobs]
    assert found == ["[1,2]", '{"a":1,"b":2}', '"c,d"']


def test_a_fetch_does_not_mix_two_saves_in_one_folder(cluster):
    text = f"echo 1 > model.pt; {cluster.gate()}; echo 2 > model.pt; echo 0.9 > scores.json"
    wait_for_file(cluster, job := run_shell(cluster, text), "model.pt")
    cluster.flag("go").touch()
    folder = cluster.fetch(cluster.wait(job).id)
    with pytest.raises(AlreadyExistsError, match="--force"):
        cluster.client.fetch(job, folder, checkpoint=1)
    assert (folder / "model.pt").read_text() == "2\n"
    (folder / "mine").touch()
    cluster.client.fetch(job, folder, checkpoint=1, force=True)
    assert {f.name: f.read_text() for f in folder.iterdir()} == {"model.pt": "1\n", "mine": ""}


def test_what_a_job_writes_outside_its_folder_is_stored_or_named(cluster):
    new, shared = cluster.folder / "runs", make_files(cluster.folder / "shared", {"old": "old"})
    os.utime(shared / "old", (0, 0))
    source = (
        "import pathlib, sys; out, data = map(pathlib.Path, sys.argv[2::2]); out.mkdir(); "
        "(out / 'model.json').write_text('model'); (data / 'index').write_text('index')"
    )
    job = cluster.client.submit(["python", "-c", source, "--out", new, "--data", shared]).id
    notes = cluster.wait(job).notes
    assert cluster.files(job) == {f"outside{new}/model.json": "model"}
    assert any(f"1 file at {shared} changed while the job ran" in note for note in notes)


def test_rm_checkpoints_frees_their_bytes_and_keeps_the_result_and_the_log(rig):
    rig.add_worker("w")
    save = "head -c 3M /dev/urandom > m.pt"
    job = run_shell(rig, f"echo said; {save}; {rig.gate()}; {save}")
    until(lambda: rig.job(job).checkpoint)
    rig.flag("go").touch()
    until(lambda: rig.wait(job).stored_bytes > 6e6)
    rig.ctl("rm", "--checkpoints", job)
    until(lambda: 3e6 < rig.job(job).stored_bytes < 4e6 and sum(rig.objects().values()) < 4e6)
    assert not rig.job(job).checkpoints and rig.output(job) == "said\n"
    assert (rig.fetch(job) / "m.pt").stat().st_size == 3 * 2**20
    assert "STORED" in rig.ctl("usage").stdout
    rig.ctl("rm", "--older-than", "1h", expect=None)
    assert rig.client.jobs()
    rig.ctl("rm", "--older-than", "0.1s")
    assert not rig.client.jobs()


def test_a_path_that_is_no_valid_glob_stands_for_itself_and_such_a_pattern_is_refused(cluster):
    text = "mkdir 'run[z-a]'; echo 1 > 'run[z-a]/m.pt'"
    job = cluster.sh(text, save=["run[z-a]", "out\\"])
    assert cluster.files(cluster.wait(job).id) == {"run[z-a]/m.pt": "1\n"}
    with pytest.raises(InvalidArgumentError, match="names no file"):
        cluster.client.submit_many(["true"], params={"lr": ["[1e-3,1e-4]"]}, exclude=["tmp/{lr}"])


@pytest.mark.parametrize(
    ("lock", "folder"), [("flock $GPUQ_SAVE_LOCK", "output"), ("", "output/step_1")]
)
def test_a_large_file_that_is_part_of_a_save_is_not_set_aside(rig, lock, folder):
    rig.add_worker("w")
    save = "echo 1 > model.pt; head -c 260M /dev/urandom > replay_data.bin; sleep 1"
    job = run_shell(rig, f"mkdir -p {folder}; cd {folder}; {lock} sh -c '{save}'; sleep 600")
    assert until(lambda: rig.job(job).checkpoint).files == 2
    assert "large files" not in "".join(rig.job(job).notes) and rig.job(job).checkpoint.number == 1


def test_a_failed_attempts_files_stay_within_reach_when_an_earlier_result_is_larger(cluster):
    first, second = "head -c 5M /dev/zero > core.bin", "echo 0.9 > scores.json"
    text = f"echo $GPUQ_ATTEMPT > model.pt; [ $GPUQ_ATTEMPT = 1 ] && {first} || {second}; exit 1"
    job = cluster.wait(cluster.sh(text, retries=1))
    assert cluster.files(job.id)["model.pt"] == "1\n"
    assert f"gpuqctl fetch {job.id} --checkpoint 1" in "".join(job.notes)
    assert cluster.files(job.id, checkpoint=1) == {"model.pt": "2\n", "scores.json": "0.9\n"}


def test_rm_checkpoints_spares_the_only_whole_save_of_a_job_that_crashed(cluster):
    job = run_shell(cluster, f"echo whole > model.pt; {cluster.gate()}; : > model.pt; exit 1")
    wait_for_file(cluster, job, "model.pt")
    cluster.flag("go").touch()
    number = cluster.wait(job).checkpoint.number
    cluster.ctl("rm", "--checkpoints", job)
    assert cluster.files(job, checkpoint=number) == {"model.pt": "whole\n"}


def test_a_file_that_is_named_output_is_kept(cluster):
    job = cluster.wait(cluster.sh("rmdir output; echo 1 > output"))
    assert cluster.files(job.id) == {"output": "1\n"}


def test_a_job_takes_no_files_from_another_that_writes_below_its_folder_outside(cluster):
    (runs := cluster.folder / "runs").mkdir()
    waits = "echo a > $2/a.pt; until [ -e $2/other/m.pt ]; do sleep 0.1; done"
    first = cluster.client.submit(["sh", "-c", waits, "sh", "--out", str(runs)])
    until((runs / "a.pt").exists)
    writes = ["sh", "-c", "mkdir $2; echo b > $2/m.pt", "sh", "--out", str(runs / "other")]
    second = cluster.client.submit(writes)
    assert cluster.wait(first.id).result is None
    assert "cannot tell that they are this job's" in "".join(cluster.job(first.id).notes)
    assert list(cluster.files(cluster.wait(second.id).id).values()) == ["b\n"]


def test_a_folder_outside_that_an_earlier_attempt_made_is_still_the_jobs_own(rig):
    rig.add_worker("w")
    text = "mkdir -p $2; echo $GPUQ_ATTEMPT > $2/m.json; [ $GPUQ_ATTEMPT = 2 ] || sleep 600"
    command = ["sh", "-c", text, "sh", "--model_dir", str(folder := rig.folder / "experiment")]
    job = rig.client.submit(command, checkpoint_every=0.4).id
    until((folder / "m.json").exists)
    rig.client.drain("w", now=True)
    rig.client.undrain("w")
    assert list(rig.files(rig.wait(job).id).values()) == ["2\n"]


def test_an_output_path_above_the_folder_or_in_a_settings_file_is_kept(cluster):
    settings = {"run.yaml": f"out: {cluster.folder}/runs\n"}
    text = "mkdir $(cut -c6- $1) $3; echo 1 > $(cut -c6- $1)/a; echo 2 > $3/b"
    command = ["sh", "-c", text, "sh", "run.yaml", "--out", "../above"]
    job = cluster.client.submit(command, workdir=make_files(cluster.folder / "project", settings))
    kept = {f"outside{cluster.folder}/runs/a": "1\n", "outside/parent/above/b": "2\n"}
    assert cluster.files(cluster.wait(job.id).id) == kept


def test_what_a_job_writes_above_its_folder_after_a_move_is_kept_too(cluster):
    first = cluster.wait(run_shell(cluster, "echo 1 > a/model.pt", setup="mkdir a"))
    text = "mkdir ../moved; head -c 3M /dev/zero > ../moved/m"
    job = cluster.wait(cluster.sh(text, resume_from=first.id))
    assert cluster.client.files(job.id)["outside/parent/moved/m"] == 3 << 20


def test_a_job_that_writes_nothing_is_not_said_to_have_started_over(cluster):
    text = "for each in cache wandb tmp; do mkdir $each; echo 1 > $each/model.pt; done"
    first = cluster.wait(run_shell(cluster, text))
    assert not cluster.wait(cluster.sh("true", resume_from=first.id)).notes
