"""The steps that prepare an attempt. Each is left out for a job that does not need it.

The slow steps fill the node's cache, and run side by side. assemble() then puts the job's folder
together from what they have returned. Warming takes only the slow steps.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from gpuq_hook import names
from gpuq_sdk.contract.limits import WORKDIR
from gpuq_sdk.errors import DamagedError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.project.formats import Format, format_of
from gpuq_sdk.v1.worker_service_pb2 import Launch
from gpuq_worker.prepare import caches, earlier_paths, git_archive, image, inputs, restore
from gpuq_worker.prepare.environments import in_image, project
from gpuq_worker.prepare.site import CONFINED_USER
from gpuq_worker.prepare.workspace import Restored, RunCommand, Setting, Workspace
from gpuq_worker.runtime.tools import Image

T = TypeVar("T")
Step = Callable[[], object]
LANES = 4


@dataclass(frozen=True)
class Input:
    """An input in the node's cache."""

    name: str
    path: Path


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


def downloads(workspace: Workspace) -> list[list[Step]]:
    """The steps that fetch the image, the checkpoint and the inputs. They leave the job's folder alone.

    They are dealt out to a few sequences, so that a job with many inputs needs few threads.
    """
    launch = workspace.launch
    found: list[Step] = []
    if workspace.resources.needs_container(launch.spec.image):
        found.append(partial(image.pull, workspace))
    if launch.checkpoints:
        found.append(partial(restore.fetch_checkpoint, workspace))
    wanted = (name for name, snapshot in launch.inputs.items() if snapshot.id and name != WORKDIR)
    found += [partial(fetch_input, workspace, name) for name in wanted]
    return [found[first::LANES] for first in range(min(len(found), LANES))]


def code_and_dependencies(workspace: Workspace, setting: Setting, run: RunCommand) -> list[Step]:
    """The steps that run one after another, beside the downloads."""
    launch = workspace.launch
    needed: list[tuple[Step, bool]] = [
        (partial(_copy_workdir, workspace), WORKDIR in launch.inputs),
        (partial(_write_script, workspace), launch.spec.HasField("script")),
        (partial(_build_base, workspace, setting, run), builds_environment(launch)),
    ]
    return [step for step, is_needed in needed if is_needed]


def assemble(
    workspace: Workspace, setting: Setting, results: Sequence[object], run: RunCommand
) -> Iterator[Setting]:
    """`results` are what the slow steps have returned.

    It yields the setting before each install too, since a folder that is kept after a failure needs it.
    """

    def result(kind: type[T]) -> T | None:
        return next((each for each in results if isinstance(each, kind)), None)

    launch = workspace.launch
    base = result(project.Base)
    pulled = result(Image)
    adds_to_image = has_environment(launch) and base is None
    if restored := result(Restored):
        setting = earlier_paths.lead_here(workspace, setting, restored.stored.manifest)
        setting = replace(setting, restored=restore.restore_named(workspace, restored))
    setting = replace(setting, caches=_caches_on_node(workspace, setting))
    _link_inputs(workspace, {each.name: each.path for each in results if isinstance(each, Input)})
    yield setting
    if base is not None:
        setting = project.install(workspace, setting, base, run)
    elif pulled is None:
        setting = _use_nodes_python(workspace, setting)
    if adds_to_image:
        in_image.export_lock(workspace, setting, run)
    if pulled is not None:
        workspace.remote.check()
        setting = image.create_container(
            workspace, setting, pulled, launch.gpus, installs=has_environment(launch)
        )
    if adds_to_image:
        yield setting
        setting = in_image.install(workspace, setting, run)
    if launch.spec.disk_bytes:
        # The scheduler has counted cached checkpoints and results as free space for --disk.
        workspace.resources.cache.give_way(launch.spec.disk_bytes)
    yield setting


def make_folder(workspace: Workspace) -> None:
    workspace.folder.mkdir(parents=True)
    for name in ("input", "output"):
        (workspace.work / name).mkdir(parents=True)
    (workspace.folder / names.WRITABLE).mkdir()
    for file in (workspace.log.path, workspace.save_lock):
        os.close(os.open(file, os.O_CREAT | os.O_WRONLY, 0o600))
    if workspace.cell.user:
        (workspace.folder / CONFINED_USER).write_text(workspace.cell.user)
    workspace.cell.furnish(workspace.uses, workspace.launch.user or workspace.cell.user)


def _copy_workdir(workspace: Workspace) -> None:
    snapshot = workspace.launch.inputs[WORKDIR]
    source = fetch_input(workspace, WORKDIR).path
    workspace.resources.cache.make_room(snapshot.bytes)

    def copy(old: str, new: str) -> None:
        shutil.copy2(old, new)
        os.chmod(new, os.stat(new).st_mode | 0o200)

    def reserved(folder: str, entries: list[str]) -> list[str]:
        return ["input", "output"] if folder == str(source) else []

    shutil.copytree(source, workspace.work, True, reserved, copy, dirs_exist_ok=True)
    for folder, _, _ in os.walk(workspace.work):
        os.chmod(folder, os.stat(folder).st_mode | 0o700)
    git_archive.describe(workspace.work, workspace.spec.git_describe)


def _write_script(workspace: Workspace) -> None:
    name = Path(workspace.spec.script.name)
    file = workspace.inside(name.parent) / name.name
    file.parent.mkdir(parents=True, exist_ok=True)
    remove_tree(file)
    file.write_bytes(workspace.spec.script.content)
    file.chmod(0o755)


def _build_base(workspace: Workspace, setting: Setting, run: RunCommand) -> project.Base | None:
    if project.may_read_inputs(workspace):
        _link_inputs(workspace, {})
    return project.build_base(workspace, setting, run)


def _link_inputs(workspace: Workspace, fetched: Mapping[str, Path]) -> None:
    for name, snapshot in workspace.launch.inputs.items():
        place = workspace.inside("input") / name
        if name == WORKDIR or os.path.lexists(place):
            continue
        if snapshot.id:
            place.symlink_to(fetched.get(name) or fetch_input(workspace, name).path)
        else:
            place.mkdir()


def _caches_on_node(workspace: Workspace, setting: Setting) -> dict[str, str]:
    of_node = caches.own_places(setting.inherited, caches.is_filled)
    return caches.managed(workspace.cell.cache, of_node)


def _use_nodes_python(workspace: Workspace, setting: Setting) -> Setting:
    environment = workspace.resources.python.lend(workspace.layer_use, workspace.cell.user)
    if layer := environment.variables.get("VIRTUAL_ENV"):
        workspace.cell.writable.append(Path(layer))
    return replace(setting, environment=environment)


def fetch_input(workspace: Workspace, name: str) -> Input:
    snapshot = workspace.launch.inputs[name]
    try:
        path = inputs.fetch(workspace, snapshot)
    except DamagedError as damage:
        workspace.damaged.append(snapshot.id)
        what = "workdir" if name == WORKDIR else name
        raise DamagedError(
            f"its input {what} is damaged in the store ({damage}); submit again"
        ) from None
    if name != WORKDIR:
        workspace.cell.readable.append(path)
    return Input(name, path)
