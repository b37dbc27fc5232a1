import json
import os
import pty
import signal
import subprocess

from tests.rig.rig import BIN

BAD_INPUT = [
    (["status", 99999], 1, "there is no job 99999"),
    (["logs", 99999], 1, "there is no job"),
    (["cancel", 99999], 1, "there is no job"),
    (["fetch", 0], 1, "there is no job 0"),
    (["wait", 99999], 125, "there is no job"),
    (["status", "seven"], 2, "write ids like 7 or 12-19"),
    (["cancel", "9-3"], 2, "write 3-9"),
    (["cancel"], 2, "say which jobs"),
    (["status", "--state", "done"], 2, "use one of QUEUED"),
    (["update", "--name", "x"], 2, "say what to change"),
    (["submit"], 2, "give a script"),
    (["submit", "absent.sh"], 2, "cannot read the script absent.sh"),
    (["submit", "python", "train.py"], 2, "put a command after --"),
    (["submit", "--grace", "soon", "--", "true"], 2, "write it like 90, 90s, 5m"),
    (["submit", "--vram", "lots", "--", "true"], 2, "write it like 512M"),
    (
        ["submit", "--env", "A=" + "x" * 100_000, "--", "echo", "y" * 100_000, "z" * 100_000],
        1,
        "the limit is 256 KiB",
    ),
    (["submit", "--name", "n" * 129, "--", "true"], 1, "the limit is 128"),
    (["submit", "--secret", "NOT_SET", "--", "true"], 2, "gpuqctl secret set NOT_SET"),
    (["submit", "--param", "seed", "--", "true"], 2, "write it like seed=0..4"),
    (["submit", "--input", "data=absent", "--", "true"], 2, "no file or folder absent"),
    (["submit", "--after", 99999, "--", "true"], 1, "there is no job 99999"),
    (["submit", "--", "echo", b"\xff"], 2, "not valid UTF-8"),
    (["workers", "w11"], 1, "did you mean w1?"),
    (["token", "create", "--role", "user", "--name", "a/b"], 2, "not a valid token name"),
    (["login", "gpuq1_cut"], 2, "not a whole join string"),
    (["submit", "train.py", "--seed", "3"], 2, "arguments go after --"),
    (["frobnicate"], 2, "No such command"),
]


def test_bad_input_gets_one_line_with_the_remedy_and_makes_no_job(cluster):
    before = len(cluster.client.jobs())
    for arguments, code, message in BAD_INPUT:
        done = cluster.ctl(*arguments, expect=code)
        assert message in done.stderr and done.stderr.count("\n") == 1 and not done.stdout, (
            done.stderr
        )
    assert len(cluster.client.jobs()) == before


def test_no_cluster_is_exit_code_three(cluster):
    assert "gpuqctl up" in cluster.ctl("status", env={"GPUQ_JOIN": ""}, expect=3).stderr
    link = cluster.link()
    gone = cluster.through(link)
    link.close()
    assert (
        "cannot reach the coordinator"
        in cluster.ctl("status", env={"GPUQ_JOIN": gone}, expect=3).stderr
    )


def test_a_command_that_the_worker_lacks_fails_with_its_name(cluster):
    done = cluster.ctl("submit", "--wait", "--", "no-such-program", expect=127)
    assert "'no-such-program' was not found on w" in done.stderr
    assert "bash -c" in cluster.ctl("submit", "--wait", "--", "echo hi", expect=127).stderr


def test_wait_exits_as_the_first_unsuccessful_job_did(cluster):
    good, _, worse = (cluster.sh(f"exit {code}") for code in (0, 3, 4))
    cancelled, endless = cluster.sh("true", classes=["absent"]), cluster.sh("sleep 600")
    cluster.client.cancel(cancelled)
    cluster.ctl("wait", good)
    cluster.ctl("wait", f"{good}-{worse}", expect=3)
    cluster.ctl("wait", good, cancelled, expect=1)
    assert (
        f"job {endless} has not ended"
        in cluster.ctl("wait", endless, "--timeout", "0.2", expect=124).stderr
    )


def test_json_and_quiet_have_the_documented_shape(cluster):
    job_id = int(cluster.ctl("submit", "-q", "--name", "train", "--", "touch", "output/x").stdout)
    (job,) = cluster.json("wait", job_id)
    assert (
        job | {"id": job_id, "name": "train", "user": "admin", "params": {}, "state": "COMPLETED"}
        == job
    )
    assert (job["reason"], job["message"], job["attempt"], job["exit_code"]) == (None, "", 1, 0)
    assert job["submitted_at"] <= job["started_at"] <= job["finished_at"] and job[
        "finished_at"
    ].endswith("Z")
    assert job["attempts"][0].keys() >= {
        "number",
        "worker",
        "outcome",
        "exit_code",
        "started_at",
        "finished_at",
    }
    assert job["checkpoint"].keys() >= {"attempt", "created_at", "files", "bytes", "uploaded_bytes"}
    assert json.loads(cluster.ctl("status", job_id, "--json").stdout) == [job]
    worker = cluster.json("workers")[0]
    assert (
        worker | {"name": "w1", "node": "box", "state": "IDLE", "job": None, "gpu": None} == worker
    )
    assert cluster.ctl("workers", "-q").stdout == "w1\nw2\n"
    token = cluster.json("token", "create", "--role", "user", "--name", "shape")
    assert token["ca"].startswith("-----BEGIN") and token["addresses"] and token["token"]


def test_a_request_id_makes_one_job(cluster):
    submit = ["submit", "--request-id", "nightly/7 é", "--"]
    first = cluster.ctl(*submit, "true").stdout
    cluster.wait(int(first))
    assert cluster.ctl(*submit, "true").stdout == first
    assert "different spec" in cluster.ctl(*submit, "false", expect=1).stderr


def test_users_text_stays_text_and_tables_fit_the_terminal(cluster):
    job = cluster.wait(cluster.sh("exit 1", name="\x1b]0;pwned\a[bold]\n" + "長" * 90)).id
    for arguments in (["status"], ["status", job]):
        shown = cluster.ctl(*arguments).stdout
        assert "\\x1b]0;pwned\\x07[bold]\\n" in shown and "\x1b" not in shown
    ours, theirs = pty.openpty()
    env = cluster.env | {"COLUMNS": "80", "NO_COLOR": "1"}
    subprocess.run(
        [BIN / "gpuqctl", "status", f"{job}-{job + 1}"], stdout=theirs, env=env, check=True
    )
    lines = os.read(ours, 10_000).decode().splitlines()
    os.close(ours), os.close(theirs)
    assert len(lines) == 2 and all(len(line) + line.count("長") <= 80 for line in lines)


def test_ctrl_c_detaches_and_says_how_to_cancel(cluster):
    command = [BIN / "gpuqctl", "submit", "--follow", "--", "sh", "-c", "echo up; sleep 600"]
    # A shell starts `make test &` with SIGINT ignored, and every child would inherit that.
    with subprocess.Popen(
        ["env", "--default-signal=INT", *command],
        env=cluster.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "up\n"
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    job = cluster.client.jobs()[-1]
    assert (process.returncode, job.state) == (130, "RUNNING")
    assert f"`gpuqctl cancel {job.id}`" in errors


def test_a_local_file_that_will_not_travel_is_warned_of(cluster):
    (cluster.folder / "train.py").touch()
    assert (
        "add --workdir ." in cluster.ctl("submit", "--dry-run", "--", "python", "train.py").stderr
    )
    assert (
        "travel"
        not in cluster.ctl(
            "submit", "--dry-run", "--workdir", ".", "--", "python", "train.py"
        ).stderr
    )


def test_listing_pages_through_finished_and_unfinished_jobs_alike(rig):
    rig.client.submit_many(["true"], params={"i": "1..2500"}, name="n{i}")
    rig.ctl("cancel", "--name", "*[02468]")
    assert rig.ctl("status", "--all", "-q").stdout.split() == [str(i) for i in range(1, 2501)]
    assert rig.ctl("status", "990-2010", "--state", "cancelled", "-q").stdout.split() == [
        str(i) for i in range(990, 2011, 2)
    ]
    assert "and 1,050 more queued" in rig.ctl("status").stdout


def test_a_coordinator_on_a_port_in_use_says_so(rig):
    part = rig.parts["coordinator"]
    done = subprocess.run(
        part.command, env=rig.env | part.env, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1 and "the port is in use" in done.stderr


def test_likely_mistakes_in_a_submit_get_a_note(cluster):
    (cluster.folder / "data").mkdir()
    for name, text in {"train.sh": "", "eval.sh": "", ".gitignore": "data/", "data/d": ""}.items():
        (cluster.folder / name).write_text(text)
    for arguments, note in [
        (["--chain", "train.sh", "eval.sh"], "file-name order: eval.sh, train.sh"),
        (["--workdir", ".", "--", "cat", "data/d"], "data/d is ignored"),
        (["--param", "s=1,2", "--", "echo", "{seed}"], "did you mean {s}?"),
        (["--worker", "w11", "train.sh"], "did you mean w1?"),
        (["--secret", "PIN", "train.sh"], "so short"),
    ]:
        assert note in cluster.ctl("submit", "--dry-run", *arguments, env={"PIN": "1"}).stderr


def test_the_sdk_takes_jobs_for_ids_and_an_empty_list_for_none(cluster):
    job = cluster.client.submit(["true"])
    assert cluster.client.wait(job).id == cluster.client.get(job).id == job.id
    assert cluster.client.jobs([]) == cluster.client.wait_all([]) == []


def test_json_logs_name_the_job_the_attempt_and_the_worker(make_rig):
    rig = make_rig(coordinators={"coordinator": {"GPUQ_LOG_JSON": "1"}})
    rig.add_worker("w", "--log-json")
    job = rig.wait(rig.sh("true")).id

    def record(name, text):
        return next(json.loads(line) for line in rig.log(name).splitlines() if text in line)

    started = record("w", "starts")
    assert (started["job"], started["attempt"], started["worker"]) == (job, 1, "w")
    assert record("coordinator", "w connected")["worker"] == "w"
