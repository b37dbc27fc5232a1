"""Nodes join, are supervised, and leave."""

import os
import re
import subprocess

from gpuq_host.supervision import Process
from gpuq_sdk import join as joins
from tests.rig import background, is_alive, until
from tests.rig.gpus import A10, Gpus
from tests.rig.rig import BIN, command_of


def test_a_drain_lets_the_job_finish_starts_nothing_and_outlasts_a_restart(rig):
    rig.add_workers("a", "b", node="box")
    job = rig.sh(f"{rig.gate()}; echo done > output/f")
    assert "nothing saved" in rig.ctl("drain", "box").stderr
    waiting, pinned = rig.sh("true"), rig.sh("true", worker="b")
    rig.kill("coordinator")
    rig.start("coordinator")
    assert sorted(worker.state for worker in rig.client.workers()) == ["DRAINED", "DRAINING"]
    with background() as pool:
        drained = pool.submit(rig.ctl, "drain", "box", "--wait", expect=1)
        rig.flag("go").touch()
        assert f"job {pinned} cannot leave box" in drained.result(60).stderr
    assert (rig.outcomes(job), rig.job(job).result.files) == (["COMPLETED"], 1)
    assert rig.job(waiting).reason == "WORKERS_UNAVAILABLE"
    rig.ctl("undrain", "box")
    assert rig.wait(waiting).state == rig.wait(pinned).state == "COMPLETED"


def test_drain_now_moves_a_job_and_forget_clears_a_lost_nodes_drain(rig):
    rig.add_worker("a")
    job = rig.sh(f"cat output/f && exit; echo saved > output/f; echo > {rig.flag('up')}; sleep 600")
    until(rig.flag("up").exists)
    rig.add_worker("b")
    rig.ctl("drain", "a-node", "--now", "--wait")
    assert (rig.wait(job).worker, rig.output(job, attempt=2)) == ("b", "saved\n")
    assert "still connected" in rig.ctl("workers", "forget", "a-node", expect=1).stderr
    rig.terminate("a")
    rig.ctl("workers", "forget", "a-node")
    assert [worker.name for worker in rig.client.workers()] == ["b"]
    rig.start("a")
    until(lambda: [worker.state for worker in rig.client.workers()] == ["IDLE", "IDLE"])


def test_a_clone_under_the_same_name_is_refused_with_the_remedy(rig):
    rig.add_worker("w")
    job = rig.sh(rig.gate())
    (clone := rig.state_dir("clone")).mkdir()
    (clone / "id").write_text((rig.state_dir("w-node") / "id").read_text())
    other_token = {"GPUQ_JOIN": rig.client.create_token("other", "worker")}
    part = rig.parts["w"]
    for change in ({"GPUQ_STATE_DIR": str(clone)}, {"GPUQ_STATE_DIR": f"{clone}2", **other_token}):
        done = subprocess.run(
            part.command,
            env=rig.env | part.env | change,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 1 and "--node NAME" in done.stderr
    rig.flag("go").touch()
    rig.wait(job)
    assert rig.outcomes(job) == ["COMPLETED"]


def test_a_supervisor_restarts_a_dead_worker_and_a_new_one_adopts_the_living(rig):
    rig.add_node("box", A10, A10)
    pids = lambda: [worker.pid for worker in rig.client.workers()]  # noqa: E731
    job = rig.sh(f"echo > {rig.flag('up')}; {rig.gate()}", worker="box-gpu1")
    first, second = pids()
    os.kill(first, 9)
    until(lambda: pids()[0] != first)
    rig.kill("box")
    rig.start("box")
    os.kill(third := pids()[0], 9)
    until(lambda: pids()[0] != third)
    rig.flag("go").touch()
    rig.wait(job)
    assert (pids()[1], rig.outcomes(job)) == (second, ["COMPLETED"])
    assert rig.terminate("box") == 0
    assert [worker.message for worker in rig.client.workers()] == ["shut down"] * 2


def test_the_printed_start_line_can_be_run_twice_and_the_node_leaves_when_idle(rig, archive):
    (start,) = rig.ctl("token", "create", "--role", "worker", "--name", "burst").stdout.splitlines()
    line = start + " --node rented --exit-when-idle 5"
    job = rig.sh(rig.gate(), gpus=2)
    env = rig.env | Gpus(rig.folder / "gpus", A10, A10).env
    runs = [
        subprocess.run(each, shell=True, env=env, capture_output=True, text=True)
        for each in (line, line, f"{line} --require-approval")
    ]
    supervisor = int(re.search(r"kill (\d+)", runs[0].stdout)[1])
    try:
        assert "rented-gpu0, rented-gpu1 joined" in runs[0].stdout
        assert "already runs" in runs[1].stdout and runs[1].returncode == 0
        assert f"`kill {supervisor}`" in runs[2].stderr and runs[2].returncode == 1
        token = joins.decode(start.split()[0]).token
        commands = " ".join(word for process in rig.marked() for word in command_of(process))
        assert "rented" in commands and "gpuq1_" not in commands and token not in commands
        began = rig.worker("rented-gpu0").heartbeat_at
        until(lambda: (rig.worker("rented-gpu0").heartbeat_at - began).total_seconds() > 7)
        rig.flag("go").touch()
        until(lambda: not is_alive(supervisor))
    finally:
        Process.record(rig.folder / "supervisor", supervisor).signal(15)
    assert rig.outcomes(job) == ["COMPLETED"]


def test_detach_reports_a_refusal(rig):
    join = rig.client.create_token("ann", "user")
    done = rig.ctl(
        "--cpu", "--detach", program=BIN / "gpuq-worker", env={"GPUQ_JOIN": join}, expect=1
    )
    assert "gpuqctl token create --role worker" in done.stderr


def test_a_worker_that_cannot_reach_the_store_says_so_and_doctor_names_it(rig):
    assert "add one" in rig.ctl("doctor", expect=1).stdout
    rig.add_worker("good")
    assert "FAULT" not in rig.ctl("doctor").stdout
    address = (link := rig.link()).to(rig.config.store_port)
    link.close()
    rig.add_worker("cut", "--store-address", address, wait=False)
    until(
        lambda: any(
            f"cannot reach the store at {address}" in w.message for w in rig.client.workers()
        )
    )
    assert rig.worker("cut").state == "UNHEALTHY"
    assert rig.ctl("doctor", "-q", expect=1).stdout == "cut\n"
    assert (
        "open or forward" in rig.ctl("doctor", env={"GPUQ_JOIN": unreachable(rig)}, expect=3).stdout
    )


def unreachable(rig):
    join = rig.through(link := rig.link())
    link.close()
    return join
