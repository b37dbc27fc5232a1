"""Works out the command that a prepared attempt runs, and its variables."""

import math
import os
import re
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuq_hook import launchers
from gpuq_sdk.contract.limits import CHECKPOINT_PLACEHOLDER
from gpuq_sdk.v1.job_pb2 import Script
from gpuq_worker.node.network import interface_with
from gpuq_worker.prepare import caches
from gpuq_worker.prepare.workspace import Setting, Workspace
from gpuq_worker.runtime.process import Command

BASH_OR_SH = 'exec "$(command -v bash || echo sh)" "$@"'
STEP_PLACEHOLDER = "{step}"
_PLACEHOLDER = re.compile(
    rf"(?<!\$)({re.escape(CHECKPOINT_PLACEHOLDER)}|{re.escape(STEP_PLACEHOLDER)})"
)
MAX_PROGRAM_TEXT = 1 << 20
_TEXTS = (".py", ".sh", ".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin")


def job_command(workspace: Workspace, setting: Setting) -> Command:
    spec = workspace.spec
    program = _interpreter(spec.script) if spec.HasField("script") else []
    arguments = [*program, *spec.command, *resume_arguments(workspace, setting)]
    command = _in_job_folder(workspace, setting, arguments)
    if spec.nodes > 1 and not spec.no_hook:
        complete = partial(launchers.completed, arguments, command.variables, str(workspace.work))
        with suppress(OSError):  # The launcher itself will say that it cannot read its settings.
            arguments = workspace.cell.call(complete)
    env = {**command.variables, **setting.hook_variables}
    return replace(command, arguments=arguments, variables=env)


def setup_command(workspace: Workspace, setting: Setting) -> Command:
    # With -e, the first failing line ends the setup, so a later success cannot hide the failure.
    shell = ["sh", "-c", BASH_OR_SH, "sh"] if workspace.spec.image else ["bash"]
    return _in_job_folder(workspace, setting, [*shell, "-e", "-c", workspace.spec.setup])


def _in_job_folder(workspace: Workspace, setting: Setting, arguments: list[str]) -> Command:
    paths = setting.paths if setting.is_moved else []
    env = variables(workspace, setting, setting.paths[0])
    return Command(arguments, env, setting.runtime, paths)


def resume_arguments(workspace: Workspace, setting: Setting) -> list[str]:
    """--on-resume, if something was restored that the job could resume from."""
    save = setting.restored and setting.restored.save
    words = workspace.spec.on_resume
    if not save or (save.step is None and any(STEP_PLACEHOLDER in each for each in words)):
        return []
    values = {CHECKPOINT_PLACEHOLDER: _checkpoint_path(setting), STEP_PLACEHOLDER: str(save.step)}
    return [_PLACEHOLDER.sub(lambda match: values[match[0]], each) for each in words]


def announce_resume(workspace: Workspace, setting: Setting) -> None:
    """Logs which save was restored, if the job uses --on-resume or GPUQ_CHECKPOINT."""
    restored = setting.restored
    added = resume_arguments(workspace, setting)
    if restored is None or not (workspace.spec.on_resume or _asks_for_checkpoint(workspace)):
        return
    number = restored.stored.snapshot.number
    origin = f"checkpoint {number}" if number else "a checkpoint"
    if not restored.stored.snapshot.attempt:
        origin += f" of job {workspace.spec.resume_from}"
    parts = [f"restored {origin}"]
    if restored.save:
        parts.append(f"its latest save is {os.fsdecode(restored.save.path)}")
    if added:
        parts.append(f"added to the command: {shlex.join(added)}")
    elif workspace.spec.on_resume:
        lack = "that has no number for {step}" if restored.save else "it holds no save"
        parts.append(f"{lack}, so --on-resume is not added")
    workspace.log.say("; ".join(parts))


def _asks_for_checkpoint(workspace: Workspace) -> bool:
    return any(b"GPUQ_CHECKPOINT" in text for text in program_texts(workspace))


def program_texts(workspace: Workspace) -> list[bytes]:
    """The job's command, its --setup, its script, and the code and settings that its command names."""
    spec = workspace.spec
    texts = [" ".join(spec.command).encode(), spec.setup.encode(), spec.script.content]
    for word in " ".join([*spec.command, spec.setup]).replace("=", " ").split():
        if word.endswith(_TEXTS) and os.path.isfile(workspace.work / word):
            with suppress(OSError), open(workspace.work / word, "rb") as file:
                texts.append(file.read(MAX_PROGRAM_TEXT))
    return texts


def variables(workspace: Workspace, setting: Setting, folder: str = "") -> dict[str, str]:
    """Later ones win: the node's, gpuq's defaults, the environment's, the job's, and gpuq's own."""
    folder = folder or str(workspace.job_dir)
    spec, launch, environment = workspace.spec, workspace.launch, setting.environment
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "PWD": folder,
        # torchrun otherwise kills its ranks 30 s after it has passed on the signal.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(spec.grace_seconds)),
        "GPUQ_JOB_NAME": spec.name,
        "GPUQ_WORKER_PYTHON": sys.executable,
    }
    defaults |= _about_nodes(workspace, setting)
    if spec.git_commit:
        defaults["GPUQ_GIT_COMMIT"] = spec.git_commit
    if checkpoint := _checkpoint_path(setting):
        defaults["GPUQ_CHECKPOINT"] = checkpoint
    moved = caches.own_places(spec.env, lambda folder: False)
    defaults |= {name: place for name, place in setting.caches.items() if name not in moved}
    env = {**setting.inherited, **defaults, **environment.variables, **spec.env, **spec.secrets}
    # A job that sets PATH means to choose its programs, unless it also asked for an environment.
    if "PATH" not in spec.env or spec.requirements or spec.requirements_file:
        env["PATH"] = os.pathsep.join([*environment.path, env.get("PATH", os.defpath)])
    if spec.dataset_ref:
        env["GPUQ_DATASET_REF"] = spec.dataset_ref
    for name, value in launch.params.items():
        env[f"GPUQ_PARAM_{name.upper()}"] = value
    by_uuid = workspace.resources.health.names_gpus_by_uuid
    return env | {
        "CUDA_VISIBLE_DEVICES": ",".join(setting.runtime.cuda_names(launch.gpus, by_uuid=by_uuid)),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GPUQ_JOB_ID": str(workspace.fence.job_id),
        "GPUQ_ATTEMPT": str(workspace.fence.generation),
        "GPUQ_WORKER": workspace.resources.name,
        "GPUQ_OUTPUT_DIR": f"{folder}/output",
        "GPUQ_INPUT_DIR": f"{folder}/input",
        "GPUQ_RESUMED": "1" if setting.restored and setting.restored.entries else "0",
        "GPUQ_SAVE_LOCK": str(workspace.save_lock),
    }


def _about_nodes(workspace: Workspace, setting: Setting) -> dict[str, str]:
    group = setting.group
    gpus = len(workspace.launch.gpus)
    rank = str(workspace.fence.rank)
    count = str(max(workspace.spec.nodes, 1))
    found = {"GPUQ_NODE_RANK": rank, "GPUQ_NUM_NODES": count, "GPUQ_GPUS_PER_NODE": str(gpus)}
    if not group.ports:
        return found
    addresses = list(group.addresses) if len(group.addresses) > 1 else ["127.0.0.1"]
    master = {"MASTER_ADDR": addresses[0], "MASTER_PORT": str(group.ports[0])}
    for_torchrun = {
        "NNODES": count,
        "NODE_RANK": rank,
        "NPROC_PER_NODE": str(max(gpus, 1)),
        **master,
    }
    found |= master | {f"PET_{name}": value for name, value in for_torchrun.items()}
    found |= {"GPUQ_NODE_ADDRESSES": ",".join(addresses), "NODE_RANK": rank}
    # Gloo would offer its peers the address of the host's name, which is often on loopback.
    if interface := interface_with(addresses[workspace.fence.rank]):
        # Without the =, NCCL would take eth1 to mean eth10 as well.
        own = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        found |= {name: setting.inherited.get(name, value) for name, value in own.items()}
    if len(addresses) > 1 and not gpus:  # Otherwise accelerate forms no group of CPUs.
        found["ACCELERATE_USE_CPU"] = "true"
    return found


def _checkpoint_path(setting: Setting) -> str:
    """Returns the restored save's path, or "". It is absolute, since a trainer may change folder."""
    save = setting.restored and setting.restored.save
    return f"{setting.paths[0]}/{os.fsdecode(save.path)}" if save else ""


def _interpreter(script: Script) -> list[str]:
    """What runs a script, followed by its path."""
    path = f"./{script.name}"
    if script.content.startswith(b"\x7fELF"):
        return [path]
    line = script.content.partition(b"\n")[0]
    # The #! line is read here, not by the kernel, so that an error can name a missing interpreter.
    if line.startswith(b"#!") and (words := os.fsdecode(line[2:]).split()):
        return [*words, path] if words[1:2] != ["-S"] else [path]
    return ["python" if script.name.lower().endswith(".py") else "bash", path]
