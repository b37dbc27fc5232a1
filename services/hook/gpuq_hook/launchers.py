"""Makes `accelerate launch`, `deepspeed` and `torchrun` form one group on a job's nodes.

The submit checks a command with conflict(), and the worker completes it with completed(). A launcher
that a shell script starts completes its own arguments, through the hook.
"""

from __future__ import annotations

import base64
import json
import os
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MODULES = {
    "accelerate.commands.launch": "accelerate",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "deepspeed.launcher.runner": "deepspeed",
}
_PROGRAMS = {"accelerate-launch": "accelerate", "ds": "deepspeed"}
_WRAPPERS = re.compile(r"python[\d.]*|uv|run|poetry|env|nice|time|-\w|\w+=.*")
_SWITCHES = re.compile(
    r"standalone|no_(python|ssh|ssh_check|local_rank)|module|m|q|quiet|multi_gpu|cpu|tpu|debug"
    r"|use_\w+|same_network|force_multi|run_path|bind_cores_to_rank|enable_cpu_affinity|save_pid"
)
_NODE_COUNT = {"accelerate": "num_machines", "torchrun": "nnodes", "deepspeed": "num_nodes"}
# Every node runs the same command, so one that gives these cannot be right on all of them.
_PER_NODE = {
    "accelerate": ("machine_rank", "main_process_ip", "deepspeed_hostfile", "cpu"),
    "torchrun": ("standalone", "node_rank", "master_addr", "rdzv_endpoint"),
    "deepspeed": (
        *("hostfile", "H", "include", "i", "exclude", "e", "launcher", "master_addr", "node_rank"),
        "autotuning",
    ),
}
_FOR_DEEPSPEEDS_RANKS = re.compile(r"module|no_python|no_local_rank|bind_\w+|enable_each_rank_log")


class _Line(NamedTuple):
    """A command that starts a launcher."""

    launcher: str
    head: list[str]
    """The words up to the launcher's own options."""
    options: dict[str, list[str]]
    """The words of each of those, by its name with underscores."""
    rest: list[str]

    def value(self, name: str) -> str:
        return self.options[name][-1].rpartition("=")[2]

    def joined(self, added: Sequence[str] = ()) -> list[str]:
        own = [word for words in self.options.values() for word in words]
        return [*self.head, *added, *own, *self.rest]


def conflict(command: Sequence[str], nodes: int, gpus: int) -> str:
    """Says why the command cannot form one group on so many nodes, or returns ""."""
    line = _parse(command)
    if line is None or nodes < 2:
        return ""
    wrong = [name for name in _PER_NODE[line.launcher] if name in line.options]
    wrong += _misfits(line, nodes, gpus)
    if not wrong:
        return ""
    given = " ".join(line.options[wrong[0]])[:80]
    return (
        f"with {given}, {line.launcher} would not form one group of {nodes} nodes; leave that out, "
        "since gpuq tells it the nodes, their ranks and their address"
    )


def _misfits(line: _Line, nodes: int, gpus: int) -> list[str]:
    """The options that ask for another number of nodes or processes than the job has."""
    wrong = []
    count = _NODE_COUNT[line.launcher]
    if count in line.options and line.value(count) not in (str(nodes), f"{nodes}:{nodes}", "-1"):
        wrong.append(count)
    total = line.value("num_processes") if "num_processes" in line.options else ""
    if total.isdecimal() and (int(total) % nodes or (gpus and int(total) != nodes * gpus)):
        wrong.append("num_processes")
    return wrong


def completed(command: Sequence[str], env: Mapping[str, str], folder: str = "") -> list[str]:
    """The command with what its launcher needs to know of the job's nodes. It is to run in `folder`."""
    line = _parse(command)
    if line is None or int(env.get("GPUQ_NUM_NODES", 1)) < 2:
        return list(command)
    # A script may well run something on one node alone.
    if _misfits(line, int(env["GPUQ_NUM_NODES"]), int(env["GPUQ_GPUS_PER_NODE"])):
        return list(command)
    if line.launcher == "torchrun":  # It reads the rest from its PET_ variables.
        line.options.pop("standalone", None)
        return line.joined()
    if line.launcher == "accelerate":
        return _for_accelerate(line, env, folder)
    return list(command) if "hostfile" in line.options else _for_deepspeed(line, env)


def complete_own_arguments() -> None:
    """Called in a launcher's own process, before it has read its arguments."""
    from gpuq_hook import channel, program

    head = [sys.argv[0]]
    if head == ["-m"]:
        head = ["python", "-m", program.command_line()[-len(sys.argv)]]
    command = [*head, *sys.argv[1:]]
    whole = completed(command, os.environ)
    if whole[: len(head)] != head:
        os.execv(sys.executable, [sys.executable, *whole[whole.index("-m") :]])
    line = _parse(whole)
    nodes, gpus = (int(os.environ[name]) for name in ("GPUQ_NUM_NODES", "GPUQ_GPUS_PER_NODE"))
    if line and nodes > 1 and _misfits(line, nodes, gpus):
        channel.tell("warning", text=conflict(whole, nodes, gpus))
    if line and line.launcher == "deepspeed" and "master_port" not in line.options:
        # Its port is otherwise always the same, and another job may run on this node.
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            whole = line.joined([f"--master_port={probe.getsockname()[1]}"])
    sys.argv[1:] = whole[len(head) :]


def _for_accelerate(line: _Line, env: Mapping[str, str], folder: str) -> list[str]:
    nodes = int(env["GPUQ_NUM_NODES"])
    wanted = {
        "num_machines": str(nodes),
        "machine_rank": env["GPUQ_NODE_RANK"],
        "main_process_ip": env["MASTER_ADDR"],
        "main_process_port": env["MASTER_PORT"],
        "num_processes": str(nodes * max(int(env["GPUQ_GPUS_PER_NODE"]), 1)),
    }
    if "machine_rank" in line.options:
        return line.joined()  # A script has seen to it.
    added = [
        word for name in wanted if name not in line.options for word in (f"--{name}", wanted[name])
    ]
    config = line.value("config_file") if "config_file" in line.options else ""
    mode = _mode_in(os.path.join(folder, config or _default_config(env)))
    if "use_deepspeed" in line.options or mode == "DEEPSPEED":
        added += ["--deepspeed_multinode_launcher", "standard"]  # Any other would use ssh.
    elif mode not in ("FSDP", "MEGATRON_LM") and not any(
        name in line.options for name in ("multi_gpu", "use_fsdp", "use_megatron_lm")
    ):
        added.append("--multi_gpu")  # Without it, one GPU on each node is taken for one world each.
    return line.joined([*added, "--rdzv_backend", "static"])


def _default_config(env: Mapping[str, str]) -> str:
    cache = env.get("XDG_CACHE_HOME") or os.path.join(env.get("HOME", ""), ".cache")
    home = env.get("HF_HOME") or os.path.join(cache, "huggingface")
    return os.path.join(home, "accelerate", "default_config.yaml")


def _mode_in(config: str) -> str:
    if not os.path.isfile(config):
        return ""
    with open(config, errors="replace") as file:
        found = re.search(r"distributed_type\W+(\w+)", file.read(1 << 16))
    return found[1] if found else ""


def _for_deepspeed(line: _Line, env: Mapping[str, str]) -> list[str]:
    """`deepspeed` would reach the other nodes by ssh, to start there what is started here directly."""
    gpus = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    own = [int(each) if each.isdecimal() else each or 0 for each in gpus]
    world = {f"node-{rank}": own for rank in range(int(env["GPUQ_NUM_NODES"]))}
    words = [
        *line.head[:-1],
        *([] if line.head[-2:-1] == ["-m"] else ["python", "-m"]),
        "deepspeed.launcher.launch",
        f"--world_info={base64.urlsafe_b64encode(json.dumps(world).encode()).decode()}",
        f"--node_rank={env['GPUQ_NODE_RANK']}",
        f"--master_addr={env['MASTER_ADDR']}",
        f"--master_port={env['MASTER_PORT']}",
    ]
    for name in filter(_FOR_DEEPSPEEDS_RANKS.fullmatch, line.options):
        words += line.options[name]
    return [*words, *line.rest]


def _parse(command: Sequence[str]) -> _Line | None:
    words = list(command)
    start = next(
        (i for i, w in enumerate(words) if not _WRAPPERS.fullmatch(os.path.basename(w))), None
    )
    if start is None:
        return None
    name = os.path.basename(words[start])
    launcher = _MODULES.get(name) or _PROGRAMS.get(name, name)
    if name == "accelerate":
        if words[start + 1 : start + 2] != ["launch"]:
            return None
        start += 1
    if launcher not in _NODE_COUNT:
        return None
    options = {}
    rest = words[start + 1 :]
    while rest and rest[0].startswith("-") and rest[0] != "--":
        option = rest[0].lstrip("-").partition("=")[0].replace("-", "_")
        length = 1 if "=" in rest[0] or _SWITCHES.fullmatch(option) else 2
        options[option], rest = rest[:length], rest[length:]
    return _Line(launcher, words[: start + 1], options, rest)
