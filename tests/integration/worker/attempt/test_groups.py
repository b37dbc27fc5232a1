"""One job on several nodes, with real workers."""

import signal

from tests.rig import is_alive, until

# The ranks meet at a file for each step, and each overwrites its own shard, a moment after the last.
TRAINER = """
barrier() { touch $SHARED.$GPUQ_ATTEMPT.$1.$GPUQ_NODE_RANK; for r in 0 1; do
    until [ -e $SHARED.$GPUQ_ATTEMPT.$1.$r ]; do sleep 0.01; done; done; }
mkdir -p ckpt; step=$(cat ckpt/0.pt 2> /dev/null || echo 0)
echo "found" $(cat ckpt/0.pt ckpt/1.pt 2> /dev/null)
until [ -e $SHARED.stop.$step ]; do
    barrier $((++step))
    sleep 0.0$((GPUQ_NODE_RANK * 5)); echo $step > ckpt/$GPUQ_NODE_RANK.pt; sleep 1
done
echo $GPUQ_WORKER > output/host
"""


def add_nodes(rig, *names, address="127.0.0.1"):
    for name in names:
        rig.add_worker(name, "--network", "lab", "--peer-address", address, wait=False)
    rig.await_workers(*names)


def ranks(rig, job):
    return [member.worker for member in rig.job(job).attempts[-1].members]


def test_the_ranks_start_together_know_each_other_and_leave_one_result(rig):
    add_nodes(rig, "a", "b")
    job = rig.sh(
        f"""[ -e {rig.flag("prepared")} ] || exit 9; env | grep -E '^(PET_|MASTER_|GPUQ_(N|GPUS))' | sort
        echo $GPUQ_NODE_RANK | tee output/both > output/own$GPUQ_NODE_RANK; {rig.gate()}""",
        nodes=2,
        setup=f"[ $GPUQ_NODE_RANK = 0 ] || {{ {rig.gate('slow')}; touch {rig.flag('prepared')}; }}",
    )
    until(lambda: rig.job(job).message.endswith("on rank 1"))
    rig.flag("slow").touch()
    until(lambda: "PET_" in rig.output(job, rank=1))
    assert rig.ctl("exec", job, "--rank", 1, "printenv", "GPUQ_WORKER", input="").stdout == "b\n"
    rig.flag("go").touch()
    assert rig.wait(job).state == "COMPLETED"

    first, second = (
        dict(line.split("=") for line in rig.ctl("logs", job, "--rank", r).stdout.split())
        for r in (0, 1)
    )
    differences = {"GPUQ_NODE_RANK": "1", "PET_NODE_RANK": "1"}
    assert second == first | differences and first["PET_MASTER_PORT"] == first["MASTER_PORT"]
    assert (first["GPUQ_NODE_ADDRESSES"], first["PET_NNODES"]) == ("127.0.0.1,127.0.0.1", "2")
    assert "has no rank 2" in rig.ctl("logs", job, "--rank", 2, expect=1).stderr
    assert rig.curl(f"/jobs/{job}/logs?rank=1").body.decode() == rig.output(job, rank=1)
    expected = {"both": "0\n", "from-rank-1/both": "1\n", "own0": "0\n", "own1": "1\n"}
    assert rig.files(job) == expected
    assert "ranks 0 and 1 both wrote output/both" in rig.ctl("status", job).stdout


def test_every_rank_resumes_from_one_step_after_a_loss_a_shutdown_and_a_fail_over(make_rig):
    rig = make_rig(worker_ttl=3)
    add_nodes(rig, "a", "b")
    shared = rig.flag("shared")
    job = rig.sh(TRAINER, nodes=2, save=["ckpt"], checkpoint_every=0.6, env={"SHARED": str(shared)})

    def await_checkpoint(attempt):
        last = rig.job(job).checkpoint
        until(lambda: (c := rig.job(job).checkpoint) and c.attempt == attempt and c != last)

    await_checkpoint(1)
    rig.kill("coordinator")
    rig.start("coordinator")
    await_checkpoint(1)
    add_nodes(rig, "c")
    rig.kill("a")
    await_checkpoint(2)
    assert ranks(rig, job) == ["c", "b"]
    rig.start("a")
    assert rig.terminate("b") == 0
    await_checkpoint(3)
    last = int((rig.fetch(job) / "ckpt/0.pt").read_text()) + 4
    shared.with_name(f"{shared.name}.stop.{last}").touch()

    attempts = rig.wait(job).attempts
    assert [(a.outcome, a.first_rank) for a in attempts] == [
        ("LOST", 0),
        ("INTERRUPTED", 1),
        ("COMPLETED", None),
    ]
    steps = []
    for attempt in (2, 3):
        found = {rig.output(job, attempt=attempt, rank=rank).splitlines()[0] for rank in (0, 1)}
        ((_, first, second),) = map(str.split, found)
        assert first == second
        steps.append(int(first))
    assert 0 < steps[0] < steps[1]
    result = rig.fetch(job)
    assert {(result / f"ckpt/{rank}.pt").read_text() for rank in (0, 1)} == {f"{last}\n"}


def test_a_save_on_the_stop_signal_counts_only_if_every_rank_has_made_it(rig):
    add_nodes(rig, "a", "b")
    script = """mine=output/$GPUQ_NODE_RANK.pt; echo $(cat output/*.pt); echo periodic > $mine
    trap '[ $GPUQ_ATTEMPT$GPUQ_NODE_RANK = 21 ] || echo on-signal$GPUQ_ATTEMPT > $mine; exit 0' TERM
    sleep 600 & wait"""
    job = rig.sh(f"exec 2> /dev/null; {script}", nodes=2, checkpoint_every=0.4)
    for attempt, expected in ((1, "on-signal1 on-signal1"), (2, "periodic periodic")):
        until(lambda n=attempt: (c := rig.job(job).checkpoint) and c.attempt == n and c.files == 2)
        rig.client.drain("a", now=True)
        until(lambda: rig.job(job).state == "QUEUED")
        rig.client.undrain("a")
        assert (
            until(lambda n=attempt: rig.job(job).attempt > n and rig.output(job, attempt=n + 1))
            == f"{expected}\n"
        )


def test_saving_goes_on_after_a_rank_has_completed_and_each_rank_gets_its_own_file_back(rig):
    add_nodes(rig, "a", "b")
    script = f"""echo "rank $GPUQ_NODE_RANK" >> rows.txt
    [ $GPUQ_ATTEMPT$GPUQ_NODE_RANK = 10 ] || exit 0
    {rig.gate()}; echo late > model.pt; sleep 600"""
    job = rig.sh(script, nodes=2, checkpoint_every=0.4)
    until(lambda: "ended: COMPLETED" in rig.log("b"))
    rig.flag("go").touch()
    until(lambda: (saved := rig.job(job).checkpoint) and saved.files == 3)
    rig.kill("a")
    rig.start("a")
    assert rig.wait(job).state == "COMPLETED"
    rows = {"rows.txt": "rank 0\n" * 2, "from-rank-1/rows.txt": "rank 1\n" * 2}
    assert rig.files(job) == {"model.pt": "late\n", **rows}


def test_a_rank_that_fails_ends_the_others_at_once_and_leaves_its_folder(rig):
    add_nodes(rig, "a", "b")
    job = rig.sh(
        f"""[ $GPUQ_NODE_RANK = 1 ] && {{ {rig.gate("pid")}; echo why > core; exit 7; }}
        trap '' TERM; echo $$ > {rig.flag("pid")}; sleep 600""",
        nodes=2,
        grace=600,
    )
    ended = rig.wait(job)
    assert (ended.exit_code, ended.message) == (7, "rank 1, on b, went first: exited with code 7")
    assert not is_alive(int(rig.read_flag("pid")))
    assert rig.ctl("exec", job, "cat", "core", input="").stdout == "why\n"


def test_a_frozen_node_does_not_leave_the_others_waiting(make_rig):
    rig = make_rig(worker_ttl=3)
    add_nodes(rig, "a", "b")
    job = rig.sh(f"[ $GPUQ_NODE_RANK = 0 ] && echo $$ > {rig.flag('pid')}; sleep 600", nodes=2)
    pid = int(rig.read_flag("pid"))
    rig.signal_node("b", signal.SIGSTOP)
    until(lambda: not is_alive(pid))
    rig.signal_node("b", signal.SIGCONT)
    until(lambda: rig.outcomes(job) == ["LOST", None])


def test_with_one_node_it_needs_no_network_and_two_jobs_get_two_ports(cluster):
    jobs = [cluster.sh("echo $PET_NNODES $MASTER_ADDR $MASTER_PORT", nodes=1) for _ in range(2)]
    first, second = (cluster.output(cluster.wait(job).id).split() for job in jobs)
    assert first[:2] == second[:2] == ["1", "127.0.0.1"] and first[2] != second[2]
