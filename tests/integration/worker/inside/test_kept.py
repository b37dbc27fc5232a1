"""A failed job's folder stays on its node for a while."""

from contextlib import ExitStack

from gpuq_worker.node.state_folder import Node
from tests.integration.worker.inside.test_exec import start_ctl
from tests.rig import is_alive, until
from tests.rig.rig import matching

FAILS = "echo evidence > core; pwd > place; exit 1"


def evidence(rig):
    return matching(rig.state_dir("w-node"), "**/core")


def test_it_opens_where_the_job_ran_while_the_next_job_has_the_worker(rig):
    rig.add_worker("w")
    too_deep = (
        f"(for _ in $(seq 40); do mkdir {'d' * 200} && cd {'d' * 200}; touch {'f' * 250}; done)"
    )
    job = rig.sh(f"{too_deep}; {FAILS}", secrets={"TOKEN": "hidden-value"})
    rig.wait(job)
    assert f"`gpuqctl exec {job}` opens a shell there" in rig.ctl("status", job).stdout
    following = rig.sh(f"echo $$ > {rig.flag('pid')}; sleep 600")
    pid = int(rig.read_flag("pid"))
    look = 'cat core; [ "$(cat place)" = "$PWD" ] && echo "$TOKEN,$CUDA_VISIBLE_DEVICES"'
    assert (
        rig.ctl("exec", job, "--", "sh", "-c", look, input="").stdout == "evidence\nhidden-value,\n"
    )
    assert is_alive(pid) and rig.outcomes(following) == [None]

    rig.client.cancel(following)
    rig.terminate("w")
    rig.kill("coordinator")
    for name in ("coordinator", "w"):
        rig.start(name)
    until(lambda: rig.job(job).kept_until and rig.worker("w").state == "IDLE")
    assert rig.ctl("exec", job, "--", "sh", "-c", look, input="").stdout == "evidence\n,\n"


def test_it_goes_with_its_time_a_retry_a_removal_or_the_need_for_disk(rig):
    rig.add_worker("w")

    def for_disk(job):
        Node(rig.state_dir("w-node")).delete_kept_folders(free=1 << 62)
        until(lambda: not rig.job(job).kept_until)

    for end in (rig.client.remove, for_disk, rig.client.retry):
        job = rig.sh(f"[ $GPUQ_ATTEMPT = 1 ] || exit 0; {FAILS}")
        rig.wait(job)
        with ExitStack() as stack:
            visit = stack.enter_context(
                start_ctl(rig, "exec", job, "sh", "-c", "echo $$; sleep 600")
            )
            stack.callback(visit.kill)
            pid = int(visit.stdout.readline())
            assert evidence(rig)
            end(job)
            assert visit.wait(30)
        until(lambda shell=pid: not (evidence(rig) or is_alive(shell)))

    brief = rig.sh(FAILS, keep_failed=1)
    rig.wait(brief)
    until(lambda: not (evidence(rig) or rig.job(brief).kept_until))
    assert "no folder of it is kept" in rig.ctl("exec", brief, expect=125).stderr
    assert rig.wait(rig.sh(FAILS, keep_failed=0)).kept_until is None
