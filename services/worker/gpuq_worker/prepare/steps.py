"""The steps that prepare an attempt, in order. Each is left out for a job that does not need it."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from gpuq_sdk.contract import WORKDIR
from gpuq_sdk.errors import DamagedError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.v1.job_pb2 import Snapshot
from gpuq_sdk.v1.worker_service_pb2 import Launch
from gpuq_worker.prepare import inputs, restore
from gpuq_worker.prepare.environments import project
from gpuq_worker.prepare.workspace import RunCommand, Workspace

Step = Callable[[Workspace], None]


def is_slow(launch: Launch) -> bool:
    """Whether a step may wait for the network, in which case the steps must run in a thread."""
    spec = launch.spec
    return bool(launch.checkpoints or launch.inputs or spec.requirements or spec.requirements_file)


def plan(launch: Launch, run: RunCommand) -> list[Step]:
    spec = launch.spec
    has_environment = bool(spec.requirements or spec.requirements_file)
    needed: list[tuple[Step, bool]] = [
        (_make_folder, True),
        (_copy_workdir, WORKDIR in launch.inputs),
        (_write_script, spec.HasField("script")),
        (restore.restore_checkpoint, bool(launch.checkpoints)),
        (_link_inputs, bool(launch.inputs)),
        (lambda workspace: workspace.remote.end_downloads(), is_slow(launch)),
        (lambda workspace: project.install(workspace, run), has_environment),
        (_use_nodes_python, not has_environment),
    ]
    return [step for step, is_needed in needed if is_needed]


def _make_folder(workspace: Workspace) -> None:
    for folder in (
        workspace.folder,
        workspace.work,
        workspace.work / "input",
        workspace.work / "output",
    ):
        folder.mkdir()
    for file in (workspace.log, workspace.save_lock):
        os.close(os.open(file, os.O_CREAT | os.O_WRONLY, 0o600))


def _copy_workdir(workspace: Workspace) -> None:
    snapshot = workspace.launch.inputs[WORKDIR]
    source = _cached_input(workspace, "workdir", snapshot)
    workspace.resources.cache.make_room(snapshot.bytes)

    def copy(old: str, new: str) -> None:
        shutil.copy2(old, new)
        os.chmod(new, os.stat(new).st_mode | 0o200)

    def reserved(folder: str, names: list[str]) -> list[str]:
        return ["input", "output"] if folder == str(source) else []

    shutil.copytree(source, workspace.work, True, reserved, copy, dirs_exist_ok=True)
    for folder, _, _ in os.walk(workspace.work):
        os.chmod(folder, os.stat(folder).st_mode | 0o700)


def _write_script(workspace: Workspace) -> None:
    file = workspace.work / workspace.spec.script.name
    file.parent.mkdir(parents=True, exist_ok=True)
    remove_tree(file)
    file.write_bytes(workspace.spec.script.content)
    file.chmod(0o755)


def _link_inputs(workspace: Workspace) -> None:
    for name, snapshot in workspace.launch.inputs.items():
        place = workspace.work / "input" / name
        if name != WORKDIR and snapshot.id:
            place.symlink_to(_cached_input(workspace, name, snapshot))
        elif name != WORKDIR:
            place.mkdir()


def _use_nodes_python(workspace: Workspace) -> None:
    workspace.environment = workspace.resources.python.lend(workspace.uses)


def _cached_input(workspace: Workspace, name: str, snapshot: Snapshot) -> Path:
    cache, remote = workspace.resources.cache, workspace.remote
    try:
        return inputs.fetch(cache, remote, workspace.scope, snapshot, workspace.uses)
    except DamagedError as damage:
        workspace.damaged.append(snapshot.id)
        raise DamagedError(
            f"its input {name} is damaged in the store ({damage}); submit again"
        ) from None
