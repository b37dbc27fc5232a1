"""One job on several nodes, with real workers."""

from tests.rig import is_alive, until


def add_nodes(rig, *names, address="127.0.0.1"):
    for name in names:
        rig.add_worker(name, "--network", "lab", "--peer-address", address, wait=False)
    rig.await_workers(*names)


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


def test_with_one_node_it_needs_no_network_and_two_jobs_get_two_ports(cluster):
    jobs = [cluster.sh("echo $PET_NNODES $MASTER_ADDR $MASTER_PORT", nodes=1) for _ in range(2)]
    first, second = (cluster.output(cluster.wait(job).id).split() for job in jobs)
    assert first[:2] == second[:2] == ["1", "127.0.0.1"] and first[2] != second[2]
