"""Keeps the folders of attempts that have failed or were not stored, and opens one for its user.

A kept folder has no process and no GPU. While it is open, a keeper of its own runs an idle command
there. So the folder is at the path where the job ran, and a shell's processes end as a job's do.
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from io import BufferedIOBase
from pathlib import Path

from gpuq_sdk.errors import StateError
from gpuq_sdk.snapshot import direct
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.job_pb2 import OUTCOME_LOST
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_worker.attempt import journal
from gpuq_worker.attempt.runner import Task
from gpuq_worker.keeper.clock import now
from gpuq_worker.node import pieces
from gpuq_worker.node.cache import disk_use
from gpuq_worker.node.state_folder import KEPT, UNSTORED
from gpuq_worker.prepare import image, steps
from gpuq_worker.prepare.site import Site, key_of
from gpuq_worker.prepare.workspace import Setting, Workspace
from gpuq_worker.resources import Resources
from gpuq_worker.runtime import container
from gpuq_worker.runtime.keeper_client import KeeperClient
from gpuq_worker.runtime.place import Place
from gpuq_worker.runtime.process import Command
from gpuq_worker.threads import blocking

log = logging.getLogger(__name__)

MAX_KEPT = 16
IDLE_COMMAND = ["/bin/sh", "-c", "while sleep 3600; do :; done"]
Key = tuple[int, int]


@dataclass(frozen=True)
class _Marker:
    """How the job ran, as the file that marks its folder has it."""

    variables: Mapping[str, str] = field(default_factory=dict)
    image: str = ""
    paths: Sequence[str] = ()
    readable: Sequence[str] = ()
    installs: bool = False
    pinned_image: str = ""
    user: str = ""


@dataclass
class _Folder:
    """One kept folder."""

    site: Site
    marker: _Marker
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
        self._resources = resources
        self._spawn = spawn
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
        return [folder.site.fence for folder in self._folders.values()]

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
        self,
        workspace: Workspace,
        setting: Setting,
        variables: Mapping[str, str],
        ending: EndingRecord,
    ) -> None:
        marker = _Marker(
            variables,
            workspace.spec.image,
            setting.paths if setting.is_moved else [],
            [*map(str, {*workspace.cell.readable, *workspace.cell.writable})],
            steps.has_environment(workspace.launch),
            workspace.launch.pinned_image,
            workspace.launch.user,
        )
        is_only_copy = not ending.stored or ending.ending.has_unstored_files
        folder = _Folder(workspace, marker, ending, is_only_copy)
        # Secrets stay off the disk, so a shell lacks them once the worker has been restarted.
        public = {n: v for n, v in variables.items() if n not in workspace.spec.secrets}
        with suppress(OSError):  # On a full disk, tidy() then deletes a folder that may go.
            _marker(folder).touch(0o600)
            _marker(folder).write_text(json.dumps(asdict(replace(marker, variables=public))))
        self._folders[workspace.fence.job_id, workspace.fence.generation] = folder
        self._spawn(_without_failing(_measure(folder)))
        self.tidy()

    def tidy(self) -> None:
        """Removes the folders that are not to stay. Another worker may have deleted one for its space."""
        for key, folder in self._folders.items():
            if folder.is_only_copy and self._only_copies.get(key) is False:
                with suppress(OSError):
                    _marker(folder).rename(folder.site.folder / KEPT)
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
            folder.site.layer_use.close()

    def files_of(self, key: Key) -> Callable[[BufferedIOBase], None]:
        """Returns a function that serves the folder's result on a stream, and blocks."""
        record = self.record_of(key)
        site = self._folders[key].site
        root = os.fsencode(site.work)
        is_own = site.cell.holds
        return lambda stream: direct.serve(
            stream, root, journal.files_in(record, root, is_own), is_own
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

    def _load(self, file: Path) -> None:
        if (key := key_of(file.parent)) is None:
            return
        resources = self._resources
        with suppress(OSError, ValueError):  # It is then taken for an attempt that has ended.
            marker = _read_marker(file)
            site = Site(resources, wire.Fence(job_id=key[0], generation=key[1]))
            site.cell.readable += map(Path, marker.readable)
            ending = journal.recover(file.parent, resources.node.boot_id, resources.name)
            if file.name == UNSTORED and ending.ending.outcome == OUTCOME_LOST:
                ending.stored = False  # The disk had no room for its record.
            self._folders[key] = _Folder(site, marker, ending, file.name == UNSTORED)

    async def _idle_command(self, folder: _Folder) -> Command:
        site, marker = folder.site, folder.marker
        variables = {**marker.variables, "CUDA_VISIBLE_DEVICES": ""}
        setting = Setting(site.cell.variables(), marker.paths or [str(site.job_dir)])
        if self._resources.needs_container(marker.image):
            await container.remove_from(site.folder, self._resources.node)
            finder = await blocking(image.Finder, site, marker.image, self._resources.remote())
            pulled = await blocking(finder.as_pinned, marker.pinned_image)
            folder.opened.push_async_callback(
                container.remove_from, site.folder, self._resources.node
            )
            create = partial(image.create_container, installs=marker.installs)
            setting = await blocking(create, site, setting, pulled, [])
        elif site.cell.user:
            variables["TMPDIR"] = setting.inherited["TMPDIR"]
        return Command(IDLE_COMMAND, variables, setting.runtime, marker.paths)

    async def _open(self, folder: _Folder) -> Place:
        site, node = folder.site, self._resources.node
        # If its keeper was killed while a user was inside, the job's files are gone.
        site.work.mkdir(exist_ok=True)
        site.cell.furnish(
            folder.opened.enter_context(ExitStack()), folder.marker.user or site.cell.user
        )
        command = await self._idle_command(folder)
        keeper = KeeperClient(node.root, node.run_dir)
        serving = asyncio.create_task(_without_failing(keeper.serve()))
        folder.opened.push_async_callback(asyncio.wait, [serving])
        folder.opened.callback(keeper.close)
        ready = asyncio.create_task(keeper.ready.wait())
        await asyncio.wait([ready, serving], return_when=asyncio.FIRST_COMPLETED)
        if ready.cancel():
            raise StateError(f"the folder cannot be opened on {self._resources.name}; try again")
        # With revision 0, it gives way to a later attempt of the job that needs the path.
        order = replace(site.order(command, revision=0), log=os.devnull)
        started: asyncio.Future[None] = asyncio.Future()
        ended = keeper.run(order, lambda: started.set_result(None))
        await asyncio.wait([started, ended], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if ended.done():
            raise StateError(f"the folder cannot be opened on {self._resources.name}; try again")
        return site.place(keeper, command, ended)

    async def _remove(self, folder: _Folder) -> None:
        site, resources = folder.site, self._resources
        async with folder.turn:
            folder.is_removed = True
            await folder.opened.aclose()
        await container.remove_from(site.folder, self._resources.node)
        if folder.is_only_copy:
            # The cluster knows nothing of it, as after a restored backup. So it is left to the owner.
            aside = resources.node.root / f"unstored-{site.folder.name}-{os.urandom(2).hex()}"
            site.work.rename(aside)
            log.warning(
                "the files of job %d were never stored, and are in %s",
                site.fence.job_id,
                aside,
            )
        # A retry on this node then need not download what the job has saved.
        if (site.folder / pieces.INDEX).exists():
            job_id = site.fence.job_id
            await blocking(resources.saves.keep_files, job_id, site.folder, site.work)
        site.layer_use.close()
        resources.folders.discard(site.folder)


def _read_marker(file: Path) -> _Marker:
    try:
        return _Marker(**json.loads(file.read_text()))
    except ValueError:
        if file.name != UNSTORED:
            raise
        return _Marker()  # The disk had no room for its text, but its name protects the only copy.


def _marker(folder: _Folder) -> Path:
    return folder.site.folder / (UNSTORED if folder.is_only_copy else KEPT)


async def _without_failing(task: Task) -> None:
    """Whatever a failed job has left in its folder must not end the worker."""
    try:
        await task
    except Exception as error:
        log.warning("a kept folder could not be looked after: %s", error)


async def _measure(folder: _Folder) -> None:
    folder.size = await blocking(disk_use, folder.site.folder)
