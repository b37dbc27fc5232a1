"""The steps that prepare an attempt. Each is left out for a job that does not need it.

The slow steps fill the node's cache, and run side by side. The last steps then put the job's folder
together from what they fetched. Warming takes only the slow steps.
"""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpuq_sdk.contract.limits import WORKDIR
from gpuq_sdk.errors import DamagedError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.project.formats import Format, format_of
from gpuq_sdk.v1.worker_service_pb2 import Launch
from gpuq_worker.prepare import image, inputs, restore
from gpuq_worker.prepare.environments import in_image, project
from gpuq_worker.prepare.workspace import CONFINED_USER, RANK, RunCommand, Workspace

Step = Callable[[Workspace], object]


def is_slow(launch: Launch) -> bool:
    """Whether a step may wait for the network or the disk, so that the steps must run in threads."""
    spec = launch.spec
    return bool(
        launch.checkpoints
        or launch.inputs
        or has_environment(launch)
        or spec.disk_bytes
        or spec.image
    )


def has_environment(launch: Launch) -> bool:
    return bool(launch.spec.requirements or launch.spec.requirements_file)


def builds_environment(launch: Launch) -> bool:
    """Whether the requirements get an environment of their own, and do not go into an image's Python."""
    file = launch.spec.requirements_file
    is_conda = bool(file) and format_of(file) is Format.CONDA
    return has_environment(launch) and (is_conda or not launch.spec.image)


def downloads(workspace: Workspace) -> list[Step]:
    """The steps that fetch the image, the checkpoint and the inputs. They leave the job's folder alone."""
    launch = workspace.launch
    found: list[Step] = [image.pull] if workspace.needs_container else []
    found += [restore.fetch_checkpoint] if launch.checkpoints else []
    names = (name for name, snapshot in launch.inputs.items() if snapshot.id and name != WORKDIR)
    return found + [partial(fetch_input, name=name) for name in names]


def code_and_dependencies(launch: Launch, run: RunCommand) -> list[Step]:
    """The steps that run one after another, beside the downloads."""
    needed: list[tuple[Step, bool]] = [
        (_copy_workdir, WORKDIR in launch.inputs),
        (_write_script, launch.spec.HasField("script")),
        (partial(_build_base, run=run), builds_environment(launch)),
    ]
    return [step for step, is_needed in needed if is_needed]


def last_steps(workspace: Workspace, run: RunCommand) -> list[Step]:
    launch, in_container = workspace.launch, workspace.needs_container
    is_built = builds_environment(launch)
    adds_to_image = has_environment(launch) and not is_built
    needed: list[tuple[Step, bool]] = [
        (restore.restore_named, bool(launch.checkpoints)),
        (_link_inputs, bool(launch.inputs)),
        (partial(project.install, run=run), is_built),
        (_use_nodes_python, not (is_built or in_container)),
        (partial(in_image.export_lock, run=run), adds_to_image),
        (partial(image.create_container, gpus=launch.gpus), in_container),
        (partial(in_image.install, run=run), adds_to_image),
        (_free_disk, bool(launch.spec.disk_bytes)),
    ]
    return [step for step, is_needed in needed if is_needed]


def make_folder(workspace: Workspace) -> None:
    for folder in (
        workspace.folder,
        workspace.work,
        workspace.work / "input",
        workspace.work / "output",
    ):
        folder.mkdir(parents=True)
    for file in (workspace.log, workspace.save_lock):
        os.close(os.open(file, os.O_CREAT | os.O_WRONLY, 0o600))
    if workspace.cell.user:
        (workspace.folder / CONFINED_USER).write_text(workspace.cell.user)
    workspace.cell.furnish(workspace.uses)
    if workspace.fence.rank:
        (workspace.folder / RANK).write_text(str(workspace.fence.rank))


def _copy_workdir(workspace: Workspace) -> None:
    snapshot = workspace.launch.inputs[WORKDIR]
    source = fetch_input(workspace, WORKDIR)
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
    name = Path(workspace.spec.script.name)
    file = workspace.inside(name.parent) / name.name
    file.parent.mkdir(parents=True, exist_ok=True)
    remove_tree(file)
    file.write_bytes(workspace.spec.script.content)
    file.chmod(0o755)


def _build_base(workspace: Workspace, run: RunCommand) -> None:
    if project.may_read_inputs(workspace):
        _link_inputs(workspace)
    project.build_base(workspace, run)


def _link_inputs(workspace: Workspace) -> None:
    for name, snapshot in workspace.launch.inputs.items():
        place = workspace.inside("input") / name
        if name == WORKDIR or os.path.lexists(place):
            continue
        if snapshot.id:
            place.symlink_to(workspace.inputs.get(name) or fetch_input(workspace, name))
        else:
            place.mkdir()


def _use_nodes_python(workspace: Workspace) -> None:
    workspace.environment = workspace.resources.python.lend(
        workspace.layer_use, workspace.cell.user
    )
    if layer := workspace.environment.variables.get("VIRTUAL_ENV"):
        workspace.cell.writable.append(Path(layer))


def _free_disk(workspace: Workspace) -> None:
    """The scheduler has counted cached checkpoints and results as free space for --disk."""
    workspace.resources.cache.give_way(workspace.spec.disk_bytes)


def fetch_input(workspace: Workspace, name: str) -> Path:
    snapshot = workspace.launch.inputs[name]
    try:
        workspace.inputs[name] = inputs.fetch(workspace, snapshot)
    except DamagedError as damage:
        workspace.damaged.append(snapshot.id)
        what = "workdir" if name == WORKDIR else name
        raise DamagedError(
            f"its input {what} is damaged in the store ({damage}); submit again"
        ) from None
    if name != WORKDIR:
        workspace.cell.readable.append(workspace.inputs[name])
    return workspace.inputs[name]
