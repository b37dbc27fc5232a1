"""A job's stored code and options: run again, kept in a file, fetched, and shown."""

import json
import tarfile

import pytest

from gpuq_sdk.errors import PermissionDeniedError
from tests.rig import until
from tests.rig.projects import git, make_files
from tests.rig.rig import contents

SHOW = 'echo "$(cat word input/data) $GPUQ_JOB_NAME A=$A B=$B key=${#KEY} $*"'


@pytest.fixture
def project(cluster):
    (cluster.folder / "data").write_text("data ")
    return make_files(cluster.folder / "project", {"bin/show.sh": SHOW, "word": "stored "})


def submit(rig, project, client=None, **options):
    options = {"inputs": {"data": rig.folder / "data"}, "env": {"A": "1", "B": "2"}, **options}
    return (
        (client or rig.client)
        .submit_many(
            ["--seed", "{seed}"],
            scripts=[project / "bin/show.sh"],
            workdir=project,
            name="s{seed}",
            secrets={"KEY": "7 chars"},
            params={"seed": [4, 5]},
            **options,
        )[1]
        .id
    )


def test_a_rerun_has_the_stored_code_inputs_and_options_but_for_what_is_changed(cluster, project):
    job = submit(cluster, project, time_limit=100, worker="w1", retries=2)
    cluster.wait(job)
    make_files(project, {"word": "edited ", "bin/show.sh": f"{SHOW}; echo new script"})
    flags = ["--env", "B=3", "--time-limit", "0", "--class", cluster.worker("w1").classes[0]]
    (again,) = cluster.json("rerun", job, *flags, "--wait", "--", "--lr", "1e-4")
    assert cluster.output(again["id"]) == "stored data  s5 A=1 B=3 key=7 --seed 5 --lr 1e-4\n"
    assert again["command"] == ["bin/show.sh", "--seed", "5", "--lr", "1e-4"]
    assert (again["options"]["retries"], again["options"]["secrets"]) == (2, ["KEY"])
    assert not {"time_limit", "worker"} & again["options"].keys()

    sweep = cluster.client.rerun(job, workdir=project, params={"seed": "8..9"})
    assert [each.name for each in cluster.client.wait_all(sweep)] == ["s8", "s9"]
    assert cluster.output(sweep[1].id) == "edited data  s9 A=1 B=2 key=7 --seed 9\nnew script\n"

    (by_http,) = cluster.curl(f"/jobs/{job}/rerun", "-d", json.dumps({"env": {"A": "0"}})).json
    cluster.wait(by_http["id"])
    assert "A=0 B=2" in cluster.output(by_http["id"])


def test_a_rerun_keeps_its_inputs_when_the_first_job_is_removed(rig):
    data = make_files(rig.folder, {"data": "kept"}) / "data"
    first = rig.sh("cat input/dataset", dataset=data)
    (again,) = rig.client.rerun(first)
    rig.client.cancel(first)
    rig.client.remove(first)
    until(lambda: rig.etcd_count("submissions") == 1)
    assert rig.etcd_count("inputs") == 1
    rig.add_worker("w")
    assert rig.wait(again.id).state == "COMPLETED" and rig.output(again.id) == "kept"


def test_the_code_is_fetched_as_it_was_submitted(cluster, project):
    job = submit(cluster, project)
    make_files(project, {"word": "edited"})
    cluster.ctl("fetch", job, "--code", "-o", "code")
    fetched = {
        str(f.relative_to(cluster.folder)): d for f, d in contents(cluster.folder / "code").items()
    }
    assert fetched == {"code/bin/show.sh": SHOW.encode(), "code/word": b"stored "}
    alone = cluster.client.submit(script=project / "bin/show.sh").id
    cluster.curl(f"/jobs/{alone}/artifact?code", "-o", "code.tgz")
    with tarfile.open(cluster.folder / "code.tgz") as archive:
        assert archive.extractfile("show.sh").read() == SHOW.encode()
    assert (
        "neither a workdir" in cluster.ctl("fetch", cluster.sh("true"), "--code", expect=1).stderr
    )


def test_only_a_jobs_user_or_an_admin_can_rerun_it_or_fetch_its_workdir(cluster, project):
    joins = [cluster.client.create_token(name, "user") for name in ("rerun-ann", "rerun-bob")]
    ann, bob = map(cluster.client_for, joins)
    job = submit(cluster, project, ann)
    with pytest.raises(PermissionDeniedError):
        bob.rerun(job)
    with pytest.raises(PermissionDeniedError):
        bob.files(job, code=True)
    token = bob._connection.join.token
    assert cluster.curl(f"/jobs/{job}/artifact?code", token=token).status == 403
    assert "word" in ann.files(job, code=True)
    (by_admin,) = cluster.client.rerun(job)
    assert (by_admin.user, cluster.wait(by_admin.id).state) == ("rerun-ann", "COMPLETED")


def test_a_job_file_runs_from_anywhere_and_the_job_learns_its_commit(cluster, project):
    text = "workdir: .\nenv-file: .env\nsecret: [KEY]\nparam: {n: 1..2}\nname: file\n"
    text += "command: [bash, -c, 'echo $GPUQ_GIT_COMMIT $A $KEY {n}']\n"
    make_files(project, {"job.yaml": text, ".env": "A=file\nKEY=very-secret", ".gitignore": ".env"})
    for step in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(project, *step)
    commit = git(project, "rev-parse", "HEAD").decode()[:12]
    flags = ["--file", "project/job.yaml", "--env", "A=flag", "--follow"]
    assert cluster.ctl("submit", *flags).stdout == f"{commit} flag *** 1\n{commit} flag *** 2\n"
    by_sdk = cluster.client.submit(file=project / "job.yaml", params={"n": [3]})
    cluster.wait(by_sdk.id)
    assert cluster.output(by_sdk.id) == f"{commit} file *** 3\n"
    listed = cluster.json("status", "--name", "file")
    assert {each["git_commit"] for each in listed} == {commit} and "very-secret" not in json.dumps(
        listed
    )


def test_an_env_file_over_http_reads_nothing_of_the_coordinators(cluster):
    body = {"command": ["printenv", "A"], "env_file": "A=<${GPUQ_STORE_SECRET_KEY}>"}
    (job,) = cluster.curl("/jobs", "-d", json.dumps(body)).json
    cluster.wait(job["id"])
    assert cluster.output(job["id"]) == "<>\n"


def test_sbatch_lines_are_answered_with_the_equal_flags(cluster):
    lines = [
        "--gres=gpu:a100:2",
        "-t 1-12:00:00",
        "--array=0-3%2",
        "--mem 64G",
        "--signal=B:USR1@90",
        "-p long",
    ]
    script = "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in lines)
    said = cluster.ctl(
        "submit", "--dry-run", make_files(cluster.folder, {"a.sh": script}) / "a.sh"
    ).stderr
    flags = "--gpus 2 --time-limit 1d12h --param task=0..3 --env SLURM_ARRAY_TASK_ID={task} --max-parallel 2"
    assert f"{flags} --ram 64G --stop-signal USR1 --grace 90\n" in said
    cluster.ctl("submit", "--dry-run", *flags.split(), "a.sh")


def test_arguments_that_would_be_lost_in_silence_are_pointed_out(cluster):
    cluster.client.submit_many(["bash", "-c", "train"], on_resume="-r", dry_run=True)
    cluster.client.submit_many(["train", "--from={checkpoint}"], dry_run=True)
    assert "go to the shell" in cluster.notes[0] and "only within --on-resume" in cluster.notes[1]


def test_a_secret_of_an_env_file_shows_neither_inside_another_variable_nor_after_a_rerun(cluster):
    (file := cluster.folder / "env").write_text("PASS=hunter2secret\nURL=db://u:${PASS}@h\n")
    first = cluster.client.submit(["bash", "-c", "echo ${#URL}"], env_file=file, secrets=["PASS"])
    (second,) = cluster.client.rerun(first.id, env_file=file)
    for job in (first.id, second.id):
        cluster.wait(job)
        assert cluster.output(job) == "22\n"
        assert "hunter2" not in cluster.ctl("status", job, "--json").stdout


def test_a_repeated_rerun_makes_no_second_job_although_the_first_has_moved_on(cluster):
    wait = f"until [ -e {cluster.flag('go')} ]; do sleep 0.05; done"
    awaited = cluster.client.submit(["bash", "-c", wait])
    job = cluster.client.submit(["true"], after=[awaited.id]).id
    (made,) = cluster.client.rerun(job, request_id="again")
    cluster.flag("go").touch()
    cluster.wait(job)
    assert [each.id for each in cluster.client.rerun(job, request_id="again")] == [made.id]


def test_a_rerun_with_new_code_says_that_it_keeps_a_stored_list_of_requirements(cluster, project):
    (file := project / "requirements.txt").write_text("six\n")
    job = cluster.client.submit(["true"], workdir=project, requirements=file, classes=["absent"])
    (again,) = cluster.client.rerun(job.id, workdir=project)
    assert any("add --requirements" in note for note in cluster.notes)
    cluster.client.cancel([job.id, again.id])


def test_an_env_file_with_a_secret_does_not_travel_with_the_workdir(cluster, project):
    (file := project / ".env").write_text("TOKEN=hunter2secret\n")
    job = cluster.client.submit(["true"], workdir=project, env_file=file, secrets=["TOKEN"])
    assert set(cluster.client.files(job.id, code=True)) == {"bin/show.sh", "word"}


def test_a_job_file_takes_further_arguments_and_is_not_mistaken_for_a_script(cluster):
    (cluster.folder / "job.yaml").write_text("command: [echo, first]\n")
    done = cluster.ctl("submit", "--file", "job.yaml", "--follow", "--", "--lr", "1")
    assert done.stdout == "first --lr 1\n"
    assert "--file" in cluster.ctl("submit", "job.yaml", expect=2).stderr


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--", "python", "t.py", "--output_dir", "/tmp/run"], "outside the job's folder"),
        (["--on-resume", "-r {ckpt}", "--", "python", "t.py"], "did you mean {checkpoint}"),
    ],
)
def test_a_submit_warns_of_saves_that_could_never_be_resumed(cluster, words, says):
    assert says in cluster.ctl("submit", "--dry-run", *words).stderr
