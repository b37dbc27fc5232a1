"""gpuq's own trouble ends no job, and is shown while it lasts."""

import subprocess
import sys
import urllib.request
from dataclasses import replace

import pytest

from gpuq_coordinator.api import bridge
from gpuq_host.program import REFUSED
from gpuq_sdk import join as joins
from gpuq_sdk.errors import LimitError
from tests.rig import until

LATER_PROTOCOL = """
from gpuq_coordinator import main
from gpuq_coordinator.rules.events import workers
workers.WORKER_PROTOCOLS = range(90, 91)
main.main()
"""


def start_talking_job(rig):
    rig.add_worker("w")
    wait = f"until [ -e {rig.flag('go')} ]; do date +%s%N | tee output/a; sleep 0.1; done"
    job = rig.sh(f"echo $$ > {rig.flag('pid')}; {wait}", checkpoint_every=0.4)
    until(lambda: rig.output(job) and rig.job(job).checkpoint)
    return job


def restart_coordinator(rig, part):
    rig.kill("coordinator")
    rig.start(part)


def check_that_it_ran_on(rig, job):
    until(lambda: rig.worker("w").state == "BUSY")
    rig.flag("go").touch()
    rig.wait(job)
    assert rig.outcomes(job) == ["COMPLETED"]


def test_an_expired_certificate_ends_no_job_nor_a_worker_that_restarts_meanwhile(rig):
    job, good = start_talking_job(rig), rig.parts["coordinator"]
    rig.terminate(rig.add_worker("idle"))
    expired = rig.servers.expired_certificate(rig.folder / "old")
    restart_coordinator(rig, replace(good, env=good.env | {"GPUQ_TLS_CERT": str(expired)}))
    until(lambda: "has expired" in rig.log("w") and "saves are not being stored" in rig.log("w"))
    rig.start("idle")
    until(lambda: "has expired" in rig.log("idle"))
    restart_coordinator(rig, good)
    rig.await_workers("idle")
    check_that_it_ran_on(rig, job)


def test_a_coordinator_of_another_protocol_ends_no_job(rig):
    job, good = start_talking_job(rig), rig.parts["coordinator"]
    restart_coordinator(rig, replace(good, command=[sys.executable, "-c", LATER_PROTOCOL]))
    until(lambda: "speaks protocol" in rig.log("w"))
    restart_coordinator(rig, good)
    check_that_it_ran_on(rig, job)


def test_a_crash_does_not_exit_as_a_refusal_does():
    source = "import click; from gpuq_host import program; program.run(click.command('x')(lambda: 1 / 0))"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "ZeroDivisionError" in done.stderr and done.returncode not in (0, REFUSED)


def restart_with(rig, good, variables):
    env = {k: v for k, v in good.env.items() if not k.endswith(("ACCESS_KEY", "SECRET_KEY"))}
    # MinIO stands for another store here, since the front passes no URL with a session token.
    env["GPUQ_STORE_PUBLIC_URL"] = ""
    restart_coordinator(rig, replace(good, env=env | variables))


def use_keys(rig, good, *actions):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    restart_with(rig, good, dict(zip(names, rig.servers.temporary_keys(*actions), strict=True)))


@pytest.mark.parametrize("source", ["variables", "profile"])
def test_temporary_keys_work(rig, source):
    good, file = rig.parts["coordinator"], rig.folder / "credentials"
    if source == "variables":
        use_keys(rig, good, "s3:*")
    else:
        lines = "[lab]\naws_access_key_id={}\naws_secret_access_key={}\naws_session_token={}\n"
        file.write_text(lines.format(*rig.servers.temporary_keys("s3:*")))
        restart_with(rig, good, {"AWS_PROFILE": "lab", "AWS_SHARED_CREDENTIALS_FILE": str(file)})
    rig.add_worker("w")
    job = rig.wait(rig.sh("echo 1 > output/a")).id
    rig.join.store_address = ""
    fetched = rig.client_for(joins.encode(rig.join)).fetch(job, rig.folder / "fetched")
    assert (fetched / "a").read_text() == "1\n"


def faults_of(rig):
    return " ".join(f"{f.subject}: {f.detail}" for f in rig.client.diagnose() if f.remedy)


def test_a_store_that_refuses_writes_shows_in_status_doctor_and_the_metrics(rig):
    job, good = start_talking_job(rig), rig.parts["coordinator"]
    use_keys(rig, good, "s3:Get*", "s3:List*")
    until(lambda: any("403 AccessDenied" in note for note in rig.job(job).notes))
    assert f"the saves of job {job}" in faults_of(rig)
    assert b"gpuq_jobs_not_saving 1.0" in rig.curl("/metrics").body
    restart_coordinator(rig, good)
    check_that_it_ran_on(rig, job)
    assert not rig.notes_of(job)


def test_a_store_that_refuses_deletes_shows_in_doctor_and_the_metrics(rig):
    use_keys(rig, rig.parts["coordinator"], "s3:Get*", "s3:List*", "s3:PutObject")
    rig.add_worker("w")
    rig.client.remove(rig.wait(rig.sh("echo 1 > output/a")).id)
    until(lambda: "freeing space" in faults_of(rig))
    assert b"gpuq_store_deletes_failing 1.0" in rig.curl("/metrics").body


def test_paused_downloads_block_no_other(cluster):
    large = cluster.wait(cluster.sh("head -c 30000000 /dev/urandom > output/model.pt")).id
    small = cluster.wait(cluster.sh("echo 0.9 > output/score")).id
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"Bearer {cluster.join.token}")]
    paused = [opener.open(f"{cluster.web}/jobs/{large}/artifact") for _ in range(bridge.THREADS)]
    try:
        assert opener.open(f"{cluster.web}/jobs/{small}/artifact", timeout=60).read()
    finally:
        for response in paused:
            response.close()


def test_a_sweep_whose_parameters_would_fill_the_memory_is_refused(cluster):
    with pytest.raises(LimitError, match="--env or --input"):
        cluster.client.submit_many(["true"], params={"seed": "0..99999", "prompt": ["x" * 4000]})


def test_a_log_that_the_worker_cannot_read_ends_no_job(cluster):
    spool = '"$(dirname "$GPUQ_SAVE_LOCK")/log"'
    job = cluster.sh(f"rm {spool}; mkdir {spool}; {cluster.gate()}; echo 1 > output/a")
    until(lambda: cluster.job(job).notes or cluster.outcomes(job)[0])
    assert "its log cannot be sent" in "".join(cluster.job(job).notes)
    cluster.flag("go").touch()
    cluster.wait(job)
    assert cluster.outcomes(job) == ["COMPLETED"]
