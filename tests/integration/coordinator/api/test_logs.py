import random

import psutil

from gpuq_worker.attempt.hooks.log import STORE_SECONDS
from tests.rig import until

REDRAWS = """
import os, sys, time
print("first line")
for step in range(1, 100_001):
    sys.stdout.write(f"\\rstep {step}/100000")
sys.stdout.flush()
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
"""


def test_progress_bar_redraws_show_live_and_tail_shows_the_last(cluster):
    job = cluster.client.submit(["python", "-c", REDRAWS, str(cluster.flag("go"))]).id
    seen = b""
    for part in cluster.client.logs(job, follow=True):
        seen += part.data
        if seen.endswith(b"step 100000/100000"):
            break
    assert cluster.job(job).state == "RUNNING"
    assert seen.count(b"\r") == 100_000
    assert cluster.ctl("logs", job, "--tail", 1).stdout == "step 100000/100000"
    cluster.flag("go").touch()
    cluster.wait(job)
    assert cluster.ctl("logs", job, "--tail", 5).stdout == "first line\nstep 100000/100000"


def test_binary_output_arrives_as_written(cluster):
    data = random.Random(1).randbytes(1_000_000) + b"\r\n\0\x1b[31m"
    (cluster.folder / "data").write_bytes(data)
    command = ["--", "cat", cluster.folder / "data"]
    followed = cluster.ctl("submit", "--follow", *command, text=False)
    assert followed.stdout == data
    job = cluster.client.jobs()[-1].id
    stored = cluster.ctl("logs", job, text=False)
    assert stored.stdout == data
    assert b"attempt 1 began" in stored.stderr and b"rc=0" in stored.stderr


def test_a_follower_that_stops_reading_costs_no_memory_and_stalls_nothing(rig):
    rig.add_worker("w")
    processes = [
        psutil.Process(rig.pid("coordinator")),
        psutil.Process(rig.pid("w")),
        rig.keeper("w"),
    ]
    size = 150 << 20
    job = rig.sh(f"echo start; {rig.gate()}; head -c {size} /dev/zero")
    follower = rig.client.logs(job, follow=True)
    assert next(part.data for part in follower if part.data) == b"start\n"
    before = [process.memory_info().rss for process in processes]
    rig.flag("go").touch()
    assert rig.wait(job).state == "COMPLETED"
    growth = [p.memory_info().rss - rss for p, rss in zip(processes, before, strict=True)]
    assert max(growth) < size / 3
    assert sum(len(part.data) for part in follower) == size


def test_the_log_is_stored_while_nobody_follows(rig):
    rig.add_worker("w")
    job = rig.sh(f"echo early; {rig.gate()}; echo late; sleep 600")
    until(lambda: any("/logs/" in key for key in rig.objects()))
    rig.flag("go").touch()
    until(lambda: any(key.endswith("/000000-11") for key in rig.objects()), STORE_SECONDS / 2)
    rig.kill("w")
    rig.kill("coordinator")
    rig.start("coordinator")
    assert rig.output(job) == "early\nlate\n"


def test_a_quiet_job_s_log_is_sent_again_to_a_new_coordinator(rig):
    rig.add_worker("w")
    job = rig.sh(f"echo early; {rig.gate()}; echo late; sleep 600")
    for part in rig.client.logs(job, follow=True):
        rig.flag("go").touch()
        if part.data.endswith(b"late\n"):
            break
    rig.kill("coordinator")
    rig.start("coordinator")
    until(lambda: rig.output(job) == "early\nlate\n", STORE_SECONDS / 2)


def test_logs_show_all_attempts_in_order_or_one_or_the_end(cluster):
    job = cluster.sh(
        'echo "a$GPUQ_ATTEMPT"; echo "b$GPUQ_ATTEMPT" >&2; [ $GPUQ_ATTEMPT = 2 ]', retries=1
    )
    assert cluster.ctl("logs", "-f", job).stdout == "a1\nb1\na2\nb2\n"
    assert cluster.output(job, attempt=1) == "a1\nb1\n"
    assert cluster.output(job, tail=3) == "b1\na2\nb2\n"
    assert cluster.output(job, tail=1, attempt=1) == "b1\n"
    assert cluster.output(job, tail=0) == ""
    assert "has had 2 attempts" in cluster.ctl("logs", job, "--attempt", 3, expect=1).stderr


def test_a_secret_split_over_two_writes_is_masked_and_shown_nowhere(cluster):
    secret = "hf_s3cr3t-VALUE"
    script = 'printf "key=${TOKEN:0:6}"; sleep 0.3; echo "${TOKEN:6}!"; printf hf_; echo $TOKEN > output/t'
    cluster.ctl(
        "submit", "--wait", "--secret", "TOKEN", "--", "bash", "-c", script, env={"TOKEN": secret}
    )
    job = cluster.client.jobs()[-1].id
    assert cluster.output(job) == "key=***!\nhf_"
    assert (cluster.fetch(job) / "t").read_text() == secret + "\n"
    assert dict(cluster.job(job).spec.secrets) == {"TOKEN": ""}
    shown = [cluster.ctl("status", job, *flags).stdout for flags in ([], ["--json"])]
    assert "TOKEN=(secret)" in shown[0]
    assert not any(secret in text for text in [*shown, *map(cluster.log, cluster.parts)])
