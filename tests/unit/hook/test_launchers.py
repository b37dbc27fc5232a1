import base64
import json

import pytest

from gpuq_hook import launchers

ENV = {
    "GPUQ_NUM_NODES": "2",
    "GPUQ_NODE_RANK": "1",
    "GPUQ_GPUS_PER_NODE": "2",
    "CUDA_VISIBLE_DEVICES": "2,5",
    "MASTER_ADDR": "10.0.0.1",
    "MASTER_PORT": "21000",
    "HOME": "/nowhere",
}


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("torchrun --standalone --nproc-per-node 2 t.py", "--standalone"),
        ("python -m torch.distributed.run --nnodes=1 t.py", "--nnodes=1"),
        ("uv run accelerate launch --machine_rank 0 t.py", "--machine_rank 0"),
        ("accelerate launch --multi_gpu --num-processes 2 t.py", "--num-processes 2"),
        ("deepspeed --include localhost:0 t.py", "--include localhost:0"),
        ("torchrun --nnodes 2 t.py --standalone", None),
        ("accelerate launch --num_processes=4 t.py --cpu", None),
        ("python train.py torchrun --standalone", None),
    ],
)
def test_a_line_that_cannot_form_one_group_is_told_by_its_launchers_own_options(line, named):
    why = launchers.conflict(line.split(), nodes=2, gpus=2)
    assert why.startswith(f"with {named},") if named else not why
    assert not launchers.conflict(line.split(), nodes=1, gpus=2)


def test_accelerate_is_told_its_place_once_and_keeps_the_mode_of_its_settings(tmp_path):
    plain = launchers.completed(["accelerate", "launch", "t.py", "--lr", "1"], ENV)
    told = "--num_machines 2 --machine_rank 1 --main_process_ip 10.0.0.1 --main_process_port 21000"
    assert f"launch {told} --num_processes 4 --multi_gpu" in " ".join(plain)
    assert plain[-3:] == ["t.py", "--lr", "1"] and launchers.completed(plain, ENV) == plain
    (tmp_path / "c.yaml").write_text("distributed_type: 'FSDP'\n")
    line = ["accelerate", "launch", "--config_file", "c.yaml", "t.py"]
    assert "--multi_gpu" not in launchers.completed(line, ENV, str(tmp_path))


def test_what_a_script_starts_on_one_node_is_left_alone():
    for line in (
        "torchrun --standalone --nnodes 1 prepare.py",
        "accelerate launch --num_processes 1 e.py",
    ):
        assert launchers.completed(line.split(), ENV) == line.split()


def test_deepspeed_starts_its_own_ranks_on_the_jobs_gpus_without_ssh():
    line = ["env", "A=1", "deepspeed", "--num_gpus", "2", "--module", "train", "--lr", "1"]
    words = launchers.completed(line, ENV)
    assert words[:5] == ["env", "A=1", "python", "-m", "deepspeed.launcher.launch"]
    world = json.loads(base64.urlsafe_b64decode(words[5].partition("=")[2]))
    assert list(world.values()) == [[2, 5], [2, 5]]
    assert words[6:] == [
        "--node_rank=1",
        "--master_addr=10.0.0.1",
        "--master_port=21000",
        *line[5:],
    ]
