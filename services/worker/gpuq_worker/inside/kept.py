"""Keeps failed attempts' folders, and opens one while its user is inside.

A kept folder has no process and no GPU. While it is open, a keeper of its own runs an idle command
there. So the folder is at the path where the job ran, and a shell's processes end as a job's do.
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpuq_sdk.errors import StateError
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.job_pb2 import JobSpec
from gpuq_worker.attempt.runner import Task
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Order
from gpuq_worker.node import pieces
from gpuq_worker.node.cache import disk_use
from gpuq_worker.node.state_folder import KEPT
from gpuq_worker.prepare import image, launch
from gpuq_worker.prepare.workspace import Workspace
from gpuq_worker.resources import Resources
from gpuq_worker.runtime.container import ContainerRuntime
from gpuq_worker.runtime.keeper_client import KeeperClient
from gpuq_worker.runtime.place import Place
from gpuq_worker.runtime.process import Command, ProcessRuntime
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

MAX_KEPT = 16
IDLE_COMMAND = ["/bin/sh", "-c", "while sleep 3600; do :; done"]
Key = tuple[int, int]


@dataclass
class _Folder:
    """One kept folder."""

    workspace: Workspace
    variables: Mapping[str, str]
    size: int = 0
    visitors: int = 0
    place: Place | None = None
    is_removed: bool = False
    opened: AsyncExitStack = field(default_factory=AsyncExitStack)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class KeptFolders:
    """The coordinator says which folders stay. They go earlier if the disk is needed."""

    def __init__(self, resources: Resources, spawn: Callable[[Task], object]) -> None:
        self._resources, self._spawn = resources, spawn
        self._folders: dict[Key, _Folder] = {}
        self._until: dict[Key, float] | None = None
        """When each folder is to go. It is None until the coordinator has said."""
        self._node_kept_for: set[Key] = set()
        for marker in resources.attempts.glob(f"*/{KEPT}"):
            self._load(marker)

    def __contains__(self, key: object) -> bool:
        return key in self._folders

    @property
    def fences(self) -> list[wire.Fence]:
        return [folder.workspace.fence for folder in self._folders.values()]

    @property
    def size(self) -> int:
        return sum(folder.size for folder in self._folders.values())

    @property
    def keeps_node(self) -> bool:
        return not self._node_kept_for.isdisjoint(self._folders)

    @property
    def is_open(self) -> bool:
        return any(folder.visitors or folder.place for folder in self._folders.values())

    def want(self, wanted: Iterable[wire.KeptFolder]) -> None:
        listed = {(each.fence.job_id, each.fence.generation): each for each in wanted}
        self._until = {key: now() + each.seconds for key, each in listed.items()}
        self._node_kept_for = {key for key, each in listed.items() if each.keeps_node}
        self.tidy()

    def is_wanted(self, key: Key) -> bool:
        return self._until is None or self._until.get(key, 0) > now()

    def keep(self, workspace: Workspace, variables: Mapping[str, str]) -> None:
        """`variables` are those of the job's own command, if that was started."""
        folder = _Folder(workspace, variables or launch.variables(workspace))
        # Secrets stay off the disk, so a shell lacks them once the worker has been restarted.
        public = {n: v for n, v in folder.variables.items() if n not in workspace.spec.secrets}
        record = {"variables": public, "image": workspace.spec.image}
        with suppress(OSError):  # On a full disk, tidy() then deletes the folder.
            (workspace.folder / KEPT).touch(0o600)
            (workspace.folder / KEPT).write_text(json.dumps(record))
        self._folders[workspace.fence.job_id, workspace.fence.generation] = folder
        self._spawn(_without_failing(_measure(folder)))
        self.tidy()

    def tidy(self) -> None:
        """Removes the folders that are not to stay. Another worker may have deleted one for its space."""
        too_many = sorted(self._folders, key=self._node_kept_for.__contains__)[:-MAX_KEPT]
        for key, folder in list(self._folders.items()):
            is_there = (folder.workspace.folder / KEPT).exists()
            if key in too_many or not (is_there and self.is_wanted(key)):
                self._spawn(_without_failing(self._remove(self._folders.pop(key))))
                self._resources.report(urgent=False)

    @asynccontextmanager
    async def enter(self, key: Key) -> AsyncIterator[Place]:
        if (folder := self._folders.get(key)) is None:
            raise StateError(f"the folder of job {key[0]} is no longer kept")
        folder.visitors += 1
        try:
            async with folder.turn:
                if folder.is_removed:
                    raise StateError(f"the folder of job {key[0]} is no longer kept")
                place = folder.place = folder.place or await self._open(folder)
            yield place
        finally:
            folder.visitors -= 1
            async with folder.turn:
                if not folder.visitors:
                    folder.place = None
                    await folder.opened.aclose()

    def _load(self, marker: Path) -> None:
        job_id, generation = map(int, marker.parent.name.split("."))
        with suppress(OSError, ValueError):  # It is then cleared away as an attempt that has ended.
            record, fence = (
                json.loads(marker.read_text()),
                wire.Fence(job_id=job_id, generation=generation),
            )
            described = wire.Launch(spec=JobSpec(image=record["image"]))
            workspace = Workspace(self._resources, fence, described, self._resources.remote())
            self._folders[job_id, generation] = _Folder(workspace, record["variables"])

    async def _open(self, folder: _Folder) -> Place:
        workspace, node = folder.workspace, self._resources.node
        workspace.runtime = ProcessRuntime()
        # If its keeper was killed while a user was inside, the job's files are gone.
        workspace.work.mkdir(exist_ok=True)
        if workspace.needs_container:
            await blocking(_remove_container, workspace)
            workspace.remote = self._resources.remote()
            await blocking(image.pull, workspace)
            folder.opened.push_async_callback(blocking, _remove_container, workspace)
            await blocking(image.create_container, workspace, [])

        keeper = KeeperClient(node.root, node.run_dir)
        serving = asyncio.create_task(_without_failing(keeper.serve()))
        folder.opened.push_async_callback(asyncio.wait, [serving])
        folder.opened.callback(keeper.close)
        ready = asyncio.create_task(keeper.ready.wait())
        await asyncio.wait([ready, serving], return_when=asyncio.FIRST_COMPLETED)
        if ready.cancel():
            raise StateError(f"the folder cannot be opened on {self._resources.name}; try again")
        # With rank 0, it gives way to a later attempt of the job that needs the path.
        base = Order(
            secrets=[],
            log=os.devnull,
            prepared=str(workspace.work),
            folder=str(workspace.job_dir),
            locks=[f"job-{workspace.job_dir.name}"],
            rank=0,
            grace=0,
        )
        variables = {**folder.variables, "CUDA_VISIBLE_DEVICES": ""}
        started: asyncio.Future[None] = asyncio.Future()
        order = workspace.runtime.make_order(Command(IDLE_COMMAND, variables), base)
        ended = keeper.run(order, lambda: started.set_result(None))
        await asyncio.wait([started, ended], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if ended.done():
            raise StateError(f"the folder cannot be opened on {self._resources.name}; try again")
        return Place(keeper, workspace.runtime, workspace.job_dir, variables, ended)

    async def _remove(self, folder: _Folder) -> None:
        workspace, resources = folder.workspace, self._resources
        async with folder.turn:
            folder.is_removed = True
            await folder.opened.aclose()
        await blocking(_remove_container, workspace)
        # A retry on this node then need not download what the job has saved.
        if (workspace.folder / pieces.INDEX).exists():
            job_id = workspace.fence.job_id
            await blocking(resources.saves.keep_files, job_id, workspace.folder, workspace.work)
        workspace.layer_use.close()
        resources.folders.discard(workspace.folder)


async def _without_failing(task: Task) -> None:
    """Whatever a failed job has left in its folder must not end the worker."""
    try:
        await task
    except Exception as error:
        log.warning("a kept folder could not be looked after: %s", error)


async def _measure(folder: _Folder) -> None:
    folder.size = await blocking(disk_use, folder.workspace.folder)


def _remove_container(workspace: Workspace) -> None:
    if left := ContainerRuntime.left_in(workspace.folder):
        left.close()
