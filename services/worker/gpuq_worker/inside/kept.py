"""Keeps the folders of attempts that have failed or were not stored, and opens one for its user.

A kept folder has no process and no GPU. While it is open, a keeper of its own runs an idle command
there. So the folder is at the path where the job ran, and a shell's processes end as a job's do.
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from gpuq_sdk.errors import StateError
from gpuq_sdk.snapshot import direct
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.job_pb2 import OUTCOME_LOST, JobSpec
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_worker.attempt import journal
from gpuq_worker.attempt.runner import Task
from gpuq_worker.attempt.saving import recorded_files
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Order
from gpuq_worker.node import pieces
from gpuq_worker.node.cache import disk_use
from gpuq_worker.node.state_folder import KEPT, UNSTORED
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
    record: EndingRecord
    is_only_copy: bool
    """It has files that are nowhere else. Then only the coordinator's word lets it go."""
    size: int = 0
    visitors: int = 0
    place: Place | None = None
    is_removed: bool = False
    opened: AsyncExitStack = field(default_factory=AsyncExitStack)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class KeptFolders:
    """The coordinator says which folders stay. They go earlier if the disk is needed, unless they are
    the only copy.
    """

    def __init__(self, resources: Resources, spawn: Callable[[Task], object]) -> None:
        self._resources, self._spawn = resources, spawn
        self._folders: dict[Key, _Folder] = {}
        self._until: dict[Key, float] | None = None
        """When each folder is to go. It is None until the coordinator has said."""
        self._node_kept_for: set[Key] = set()
        self._only_copies: dict[Key, bool] = {}
        """For each folder that the coordinator lists, whether it is the only copy."""
        for name in (KEPT, UNSTORED):
            for marker in resources.attempts.glob(f"*/{name}"):
                self._load(marker)

    def __contains__(self, key: object) -> bool:
        return key in self._folders

    @property
    def fences(self) -> list[wire.Fence]:
        return [folder.workspace.fence for folder in self._folders.values()]

    @property
    def size(self) -> int:
        return sum(folder.size for folder in self._folders.values() if not folder.is_only_copy)

    @property
    def keeps_node(self) -> bool:
        has_only_copy = any(folder.is_only_copy for folder in self._folders.values())
        return has_only_copy or not self._node_kept_for.isdisjoint(self._folders)

    @property
    def is_open(self) -> bool:
        return any(folder.visitors or folder.place for folder in self._folders.values())

    def want(self, wanted: Iterable[wire.KeptFolder]) -> None:
        listed = {(each.fence.job_id, each.fence.generation): each for each in wanted}
        self._until = {key: now() + each.seconds for key, each in listed.items()}
        self._node_kept_for = {key for key, each in listed.items() if each.keeps_node}
        self._only_copies = {key: each.is_only_copy for key, each in listed.items()}
        self.tidy()

    def is_wanted(self, key: Key) -> bool:
        return self._until is None or self._until.get(key, 0) > now()

    def keep(
        self, workspace: Workspace, variables: Mapping[str, str], ending: EndingRecord
    ) -> None:
        """`variables` are those of the job's own command, if that was started."""
        is_only_copy = not ending.stored or ending.ending.has_unstored_files
        folder = _Folder(workspace, variables or launch.variables(workspace), ending, is_only_copy)
        # Secrets stay off the disk, so a shell lacks them once the worker has been restarted.
        public = {n: v for n, v in folder.variables.items() if n not in workspace.spec.secrets}
        paths = workspace.paths if workspace.is_moved else []
        record = {"variables": public, "image": workspace.spec.image, "paths": paths}
        record["readable"] = [*map(str, {*workspace.cell.readable, *workspace.cell.writable})]
        with suppress(OSError):  # On a full disk, tidy() then deletes a folder that may go.
            _marker(folder).touch(0o600)
            _marker(folder).write_text(json.dumps(record))
        self._folders[workspace.fence.job_id, workspace.fence.generation] = folder
        self._spawn(_without_failing(_measure(folder)))
        self.tidy()

    def tidy(self) -> None:
        """Removes the folders that are not to stay. Another worker may have deleted one for its space."""
        for key, folder in self._folders.items():
            if folder.is_only_copy and self._only_copies.get(key) is False:
                with suppress(OSError):
                    _marker(folder).rename(folder.workspace.folder / KEPT)
                folder.is_only_copy = False
        may_go = (key for key, folder in self._folders.items() if not folder.is_only_copy)
        too_many = sorted(may_go, key=self._node_kept_for.__contains__)[:-MAX_KEPT]
        for key, folder in list(self._folders.items()):
            is_there = folder.is_only_copy or _marker(folder).exists()
            if key in too_many or not (is_there and self.is_wanted(key)):
                self._spawn(_without_failing(self._remove(self._folders.pop(key))))
                self._resources.report(urgent=False)

    def record_of(self, key: Key) -> EndingRecord:
        if (folder := self._folders.get(key)) is None:
            raise StateError(f"the folder of job {key[0]} is no longer kept")
        return folder.record

    async def give_back(self, key: Key) -> None:
        """Lets an attempt have its folder again, to store it."""
        if (folder := self._folders.pop(key, None)) is not None:
            async with folder.turn:
                folder.is_removed = True
                await folder.opened.aclose()
            _marker(folder).unlink(missing_ok=True)
            folder.workspace.layer_use.close()

    def files_of(self, key: Key) -> Callable[[BufferedIOBase], None]:
        """Returns a function that serves the folder's result on a stream, and blocks."""
        record = self.record_of(key)
        workspace = self._folders[key].workspace
        root, is_own = os.fsencode(workspace.work), workspace.cell.holds
        return lambda stream: direct.serve(
            stream, root, recorded_files(root, record, is_own), is_own
        )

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
        node = self._resources.node
        with suppress(OSError, ValueError):  # It is then taken for an attempt that has ended.
            record = _read_marker(marker)
            fence = wire.Fence(job_id=job_id, generation=generation)
            described = wire.Launch(spec=JobSpec(image=record["image"]))
            workspace = Workspace(self._resources, fence, described, self._resources.remote())
            workspace.cell.readable += map(Path, record.get("readable", ()))
            if record.get("paths"):
                workspace.paths, workspace.is_moved = record["paths"], True
            ending = journal.recover(marker.parent, node.boot_id, self._resources.name)
            if marker.name == UNSTORED and ending.ending.outcome == OUTCOME_LOST:
                ending.stored = False  # The disk had no room for its record.
            folder = _Folder(workspace, record["variables"], ending, marker.name == UNSTORED)
            self._folders[job_id, generation] = folder

    async def _open(self, folder: _Folder) -> Place:
        workspace, node = folder.workspace, self._resources.node
        workspace.runtime = ProcessRuntime()
        # If its keeper was killed while a user was inside, the job's files are gone.
        workspace.work.mkdir(exist_ok=True)
        workspace.cell.furnish(folder.opened.enter_context(ExitStack()))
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
            beside=str(workspace.beside),
            locks=[f"job-{workspace.job_dir.name}"],
            rank=0,
            grace=0,
        )
        variables = {**folder.variables, "CUDA_VISIBLE_DEVICES": ""}
        if workspace.cell.user and not workspace.needs_container:
            variables["TMPDIR"] = workspace.cell.variables()["TMPDIR"]
        started: asyncio.Future[None] = asyncio.Future()
        paths = workspace.paths if workspace.is_moved else []
        order = workspace.make_order(Command(IDLE_COMMAND, variables, paths), base)
        ended = keeper.run(order, lambda: started.set_result(None))
        await asyncio.wait([started, ended], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if ended.done():
            raise StateError(f"the folder cannot be opened on {self._resources.name}; try again")
        return workspace.place(keeper, variables, ended)

    async def _remove(self, folder: _Folder) -> None:
        workspace, resources = folder.workspace, self._resources
        async with folder.turn:
            folder.is_removed = True
            await folder.opened.aclose()
        await blocking(_remove_container, workspace)
        if folder.is_only_copy:
            # The cluster knows nothing of it, as after a restored backup. So it is left to the owner.
            aside = resources.node.root / f"unstored-{workspace.folder.name}-{os.urandom(2).hex()}"
            workspace.work.rename(aside)
            log.warning(
                "the files of job %d were never stored, and are in %s",
                workspace.fence.job_id,
                aside,
            )
        # A retry on this node then need not download what the job has saved.
        if (workspace.folder / pieces.INDEX).exists():
            job_id = workspace.fence.job_id
            await blocking(resources.saves.keep_files, job_id, workspace.folder, workspace.work)
        workspace.layer_use.close()
        resources.folders.discard(workspace.folder)


def _read_marker(marker: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(marker.read_text()))
    except ValueError:
        if marker.name != UNSTORED:
            raise
        # The disk had no room for its text, but its name still protects the only copy.
        return {"variables": {}, "image": ""}


def _marker(folder: _Folder) -> Path:
    return folder.workspace.folder / (UNSTORED if folder.is_only_copy else KEPT)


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
