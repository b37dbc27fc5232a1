"""What surrounds a job's command: its setup, its stop signal, its silence, and why it failed."""

import resource
from datetime import UTC, datetime

import pytest

from tests.rig import is_alive, until
from tests.rig.projects import make_files

SAVES_ON_USR1 = """
import pathlib, signal, sys, time
if pathlib.Path("output/last.ckpt").exists():
    sys.exit()
save = lambda *_: (time.sleep(0.3), pathlib.Path("output/last.ckpt").write_text("7"), sys.exit())
signal.signal(signal.SIGUSR1, save)
print("ready")
time.sleep(600)
"""


def test_setup_runs_in_the_jobs_folder_before_each_attempt_and_its_files_are_not_kept(cluster):
    setup = "echo $KEY $GPUQ_ATTEMPT | tee made.pt"
    script = "cat made.pt; [ $GPUQ_ATTEMPT = 2 ]"
    job = cluster.sh(script, setup=setup, secrets={"KEY": "very-secret"}, retries=1)
    ended = cluster.wait(job)
    assert cluster.output(job) == "*** 1\n*** 1\n*** 2\n*** 2\n"
    assert (ended.state, ended.result) == ("COMPLETED", None)


def test_a_setup_that_fails_on_any_line_starts_no_command(cluster):
    ended = cluster.wait(cluster.sh("echo ran", setup="(exit 3)\ntrue"))
    assert (ended.reason, ended.exit_code, cluster.output(ended.id)) == ("START_FAILED", 3, "")
    assert "--setup exited with code 3" in ended.message


@pytest.mark.parametrize("how", ["cancel", "time_limit", "silence_limit"])
def test_a_setup_is_stopped_like_the_job(cluster, how):
    limits = {} if how == "cancel" else {how: 1}
    job = cluster.sh("echo ran", setup=f"echo $$ > {cluster.flag('pid')}; exec sleep 600", **limits)
    pid = int(cluster.read_flag("pid"))
    if how == "cancel":
        cluster.client.cancel(job)
    assert cluster.wait(job).reason == (None if how == "cancel" else how.upper())
    assert not is_alive(pid) and cluster.output(job) == ""


@pytest.mark.parametrize(
    "wrapper", ["exec {}", "{}; true", "{} & trap 'kill -USR1 $!; wait' TERM; wait"]
)
def test_the_stop_signal_reaches_the_trainer_and_its_save_is_resumed(cluster, wrapper):
    workdir = make_files(cluster.folder / "project", {"train.py": SAVES_ON_USR1})
    job = cluster.sh(wrapper.format("python train.py"), workdir=workdir, stop_signal="sigusr1")
    until(lambda: "ready" in cluster.output(job))
    cluster.client.drain(worker := cluster.job(job).worker, now=True)
    cluster.client.undrain(worker)
    assert cluster.wait(job).state == "COMPLETED"


def test_torchrun_is_given_the_jobs_grace(cluster):
    cluster.wait(job := cluster.sh("echo $TORCH_ELASTIC_SHUTDOWN_TIMEOUT", grace="2m"))
    assert cluster.output(job) == "120\n"


def test_a_silent_attempt_is_ended_and_spends_a_retry(cluster):
    ended = cluster.wait(job := cluster.sh("echo step; sleep 600", silence_limit=1, retries=1))
    assert (ended.reason, cluster.outcomes(job)) == ("SILENCE_LIMIT", ["TIMED_OUT", "TIMED_OUT"])
    assert "neither printed nor saved for 1s" in ended.message


@pytest.mark.parametrize("sign", ["echo", "date +%N > output/step", "date +%N > model.pt"])
def test_printing_or_saving_keeps_an_attempt_alive(cluster, sign):
    script = f"while ((SECONDS < 8)); do {sign}; sleep 0.1; done"
    assert (
        cluster.wait(cluster.sh(script, silence_limit=4, checkpoint_every="off")).state
        == "COMPLETED"
    )


def test_status_says_when_a_job_last_printed_also_after_a_restart(rig):
    rig.add_worker("w")
    job = rig.sh(f"{rig.gate()}; echo step; {rig.gate('end')}")
    until(lambda: rig.job(job).state == "RUNNING")
    assert rig.job(job).last_output_at is None
    before = datetime.now(UTC).replace(microsecond=0)
    rig.flag("go").touch()
    printed_at = until(lambda: rig.job(job).last_output_at)
    rig.kill("coordinator")
    restarted_at = datetime.now(UTC)
    rig.start("coordinator")
    assert (
        before <= printed_at < restarted_at and until(lambda: rig.job(job).last_output_at) >= before
    )
    rig.flag("end").touch()
    assert rig.wait(job).last_output_at >= before and "last output" in rig.ctl("status", job).stdout


@pytest.mark.parametrize(
    ("script", "says"),
    [
        (
            "sh -c 'kill -KILL $$'; exit $?",
            "code 137: a program that it ran probably died of signal 9",
        ),
        ("python -c 'import model'", "lacks the module model; send the project with --workdir"),
        ("python -c 'open(\"data/train.bin\")'", "lacks data/train.bin; if that is a file of your"),
    ],
)
def test_a_failure_names_its_likely_cause(cluster, script, says):
    assert says in cluster.wait(cluster.sh(script)).message


def test_a_job_is_not_held_to_the_soft_limit_that_its_worker_happened_to_have(rig):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096:
        pytest.skip("the hard limit on open files is too low")
    rig.add_worker("w", prefix=["sh", "-c", 'ulimit -Sn 1024; exec "$@"', "sh"])
    assert rig.wait(rig.py("import os; [os.dup(0) for _ in range(3000)]")).state == "COMPLETED"
