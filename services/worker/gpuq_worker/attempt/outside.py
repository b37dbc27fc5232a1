"""Finds what a job has written outside its folder, and copies it to outside/ in that folder.

A container lists its own changes. On the node itself, gpuq looks at the paths that the job's
command, scripts and settings name. What it cannot tell to be the job's own is only reported.
"""

import os
import re
import shutil
import stat
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from pathlib import Path

from gpuq_sdk.contract.units import plural
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.files import try_lock
from gpuq_sdk.snapshot.tree import CLOCK_TICK_NS, Tree
from gpuq_sdk.tool_folders import is_environment_or_cache
from gpuq_worker.prepare import launch
from gpuq_worker.prepare.steps import has_environment
from gpuq_worker.prepare.workspace import Setting, Workspace
from gpuq_worker.runtime.container_files import ContainerFiles

FOLDER = "outside"
MAX_PATHS = 64
# A folder that was there before the job, such as a shared dataset, is searched only this far.
MAX_SEARCHED = 20_000
_PATH = re.compile(
    rb"""(?:([\w.-]{1,60})["']?[=: ] ?|(>) ?)?["']?"""  # An option, a variable or a redirection.
    rb"(?<![\w/:.)}*<-])((?:~|\.\.|\$HOME|\$\{HOME\})?/[\w.~+@%/-]{1,1000})"
)
_FOR_OUTPUT = re.compile(
    rb"out|save|ckpt|checkpoint|log_?-?dir|project|result|run|work_?-?dir|^-o$|>", re.I
)
_FOR_SCRATCH = re.compile(rb"cache|te?mp|scratch|data|home", re.I)
_IN_PARENT = re.compile(r"[0-9]+|ahead-.*|claim(\.lock)?")
_SYSTEM = re.compile(
    rb"/(dev|proc|sys|run|usr(?!/src/)|etc|var/(lib|log|cache)|s?bin|lib\w*|opt/conda)(/|$)"
)


class Outside:
    """What one attempt writes outside its folder. Its methods block."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.own: dict[bytes, tuple[int, int] | None] = {}
        """The paths that are new or named as outputs, each with its claim and that file's size."""
        self._claimed: dict[bytes, tuple[int, int] | None] = {}
        """Those paths and the folders above them, with None where another job came first."""
        self.is_watching = False
        self._is_moved = False
        self._paths: Sequence[str] = ()
        self._before: set[str] = set()
        """The container's changes when the job's command started."""

    def note_start(self, setting: Setting) -> None:
        workspace = self._workspace
        if workspace.selection.is_only_output:
            return
        self._is_moved = setting.is_moved
        self._paths = setting.paths
        if (files := setting.runtime.own_files()) is not None:
            self.is_watching = True
            if workspace.spec.setup or has_environment(workspace.launch):
                with suppress(GpuqError):
                    self._before = set(files.changes())
            return
        if workspace.cell.user:
            self.is_watching = True
            return
        for path, option in self._named().items():
            self.is_watching = True
            is_new = not (os.path.lexists(path) or _FOR_SCRATCH.search(option))
            was_own = os.path.lexists(self._place_of(os.fsdecode(path)))
            if is_new or was_own or _FOR_OUTPUT.search(option):
                with suppress(OSError):
                    self._claim(path)

    def gather(self, setting: Setting, started_at: float, written: Tree) -> bool:
        """Call once the job has ended. Returns whether anything was copied."""
        workspace = self._workspace
        if workspace.selection.is_only_output:
            return False
        self._paths = setting.paths
        if (files := setting.runtime.own_files()) is not None:
            try:
                copied = self._copy_from_container(files)
            except (GpuqError, OSError, tarfile.TarError) as error:
                workspace.log.notes.append(
                    f"what its container holds outside its folder is not kept: {error}"
                )
                return True
        else:
            links = (os.path.normpath(node.target) for node in written.nodes.values())
            targets = [each for each in links if each.startswith(b"/") and self._is_outside(each)]
            paths = dict.fromkeys([*self.own, *self._named(), *targets[:MAX_PATHS]])
            if workspace.cell.user:
                # That user's other jobs can change what lies in ~/.cache meanwhile.
                copied = workspace.cell.call(lambda: self._copy_from_cell(targets[:MAX_PATHS]))
            else:
                copied = self._copy_from_node(paths, started_at * 1e9 - CLOCK_TICK_NS)
        if copied:
            more = " and elsewhere" if len(copied) > 1 else ""
            workspace.log.notes.append(
                f"what the job wrote to {copied[0]}{more} is in its result under {FOLDER}/; only what "
                "it writes in its own folder is checkpointed while it runs"
            )
        return bool(copied)

    @property
    def _parent(self) -> Path:
        """Where the job's `..` leads."""
        workspace = self._workspace
        is_moved = self._is_moved or workspace.beside.exists()  # An upgrade keeps only the second.
        return workspace.beside if is_moved else workspace.job_dir.parent

    def _named(self) -> dict[bytes, bytes]:
        """The paths that the job names, each with the words in front of it."""
        spec = self._workspace.spec
        found = dict[bytes, bytes]()
        home = os.fsencode(spec.env.get("HOME") or os.path.expanduser("~"))
        texts = launch.program_texts(self._workspace)
        texts += (f"{name}={value}".encode() for name, value in spec.env.items())
        for match in (match for text in texts if b"/" in text for match in _PATH.finditer(text)):
            top, _, rest = match[3].partition(b"/")
            start = {b"": b"/", b"..": os.fsencode(self._parent)}.get(top, home)
            path = os.path.normpath(os.path.join(start, rest.lstrip(b"/")))
            if (
                self._is_outside(path)
                and path != home
                and (len(found) < MAX_PATHS or path in found)
            ):
                found[path] = found.get(path, b"") + (match[1] or match[2] or b"")
        return found

    def _is_outside(self, path: bytes) -> bool:
        """Whether the path is neither the system's nor gpuq's, nor a folder above gpuq's."""
        node = self._workspace.resources.node
        place = Path(os.fsdecode(path))
        if place.parent.is_relative_to(self._parent):  # The job has written to ../runs, say.
            return not _IN_PARENT.fullmatch(place.relative_to(self._parent).parts[0])
        own = (node.root, node.run_dir, *map(Path, self._paths))
        is_own = any(place.is_relative_to(each) or each.is_relative_to(place) for each in own)
        return not (is_own or _SYSTEM.match(path))

    def _claim(self, path: bytes) -> None:
        """Each job on the node that writes to a path adds a byte to one file, and holds it open."""
        (claims := self._workspace.resources.node.root / "outside").mkdir(exist_ok=True)
        # A job that has claimed a folder above this path must not take this job's files for its own.
        for place in (path, *map(os.fsencode, Path(os.fsdecode(path)).parents[:-1])):
            file = claims / sha256(place).hexdigest()[:32]
            if place not in self._claimed:
                self._claimed[place] = self._add_byte(file)
        if self._claimed[path] is not None:
            self.own[path] = self._claimed[path]

    def _add_byte(self, file: Path) -> tuple[int, int] | None:
        if (alone := try_lock(file)) is not None:
            os.close(alone)
        if (claim := try_lock(file, shared=True)) is None:
            return None
        self._workspace.uses.callback(_release, claim, file)
        os.lseek(claim, 0, os.SEEK_END)
        os.write(claim, b".")
        return None if alone is None else (claim, os.fstat(claim).st_size)

    def _copy_from_node(self, paths: Iterable[bytes], since_ns: float) -> list[str]:
        copied = []
        seen = set[bytes]()
        for path in paths:
            claim = self.own.get(path)
            is_own = path in self.own and (claim is None or os.fstat(claim[0]).st_size == claim[1])
            found = islice(_files_in(path), None if is_own else MAX_SEARCHED)
            files = [
                f
                for f, info in found
                if info.st_size and info.st_mtime_ns >= since_ns and f not in seen
            ]
            seen.update(files)
            if not files:
                continue
            why = "gpuq cannot tell that they are this job's"
            try:
                for file in files if is_own else ():
                    self._copy_file(file, os.fsdecode(file))
            except OSError as error:
                is_own = False
                why = f"they could not be copied ({error.strerror})"
            if is_own:
                copied.append(os.fsdecode(path).replace(str(self._parent), "..", 1))
            else:
                self._workspace.log.notes.append(
                    f"{plural(len(files), 'file')} at {os.fsdecode(path)} changed while the job ran, and "
                    f"stayed on {self._workspace.resources.name}: {why}; have it write in its own folder"
                )
        return copied

    def _copy_from_cell(self, linked: list[bytes]) -> list[str]:
        """A confined job can write only to its home and its /tmp, and all that is there is its own."""
        cell = self._workspace.cell
        copied = []
        places = {}
        with suppress(OSError):
            places = {
                f"home/{e.name}": e for e in cell.home.iterdir() if not e.name.startswith(".")
            }
        named = (p for p, option in self._named().items() if not _FOR_SCRATCH.search(option))
        for path in map(os.fsdecode, (*named, *linked)):
            if cell.has_own_tmp and path.startswith("/tmp/"):
                places[path] = cell.tmp / path.removeprefix("/tmp/")
        for name, top in places.items():
            shown = name if name.startswith("/") else "~" + name.removeprefix("home")
            try:
                files = [file for file, _ in _files_in(os.fsencode(top))] if cell.holds(top) else []
                for file in files:
                    self._copy_file(file, name + os.fsdecode(file).removeprefix(str(top)))
            except OSError as error:
                self._workspace.log.notes.append(f"{shown} could not be kept ({error.strerror})")
            else:
                copied += [shown] if files else []
        return copied

    def _copy_file(self, file: bytes, name: str) -> None:
        (copy := self._place_of(name)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, os.fsencode(copy))

    def _copy_from_container(self, files: ContainerFiles) -> list[str]:
        files.point_at(self._workspace.work)
        changes = files.changes()
        parents = set(map(os.path.dirname, changes))
        copied: list[str] = []
        for path in sorted(changes.keys() - self._before, key=lambda path: path.split("/")):
            is_inside_copy = bool(copied) and path.startswith(copied[-1] + "/")
            names = os.fsencode(path).split(b"/")
            if is_inside_copy or any(is_environment_or_cache(b"/proc/" + name) for name in names):
                continue
            is_new = changes[path]
            is_wanted = (is_new or path not in parents) and self._is_outside(os.fsencode(path))
            if is_wanted and files.copy(path, self._place_of(path).parent, is_new=is_new):
                copied.append(path)
        return copied

    def _place_of(self, path: str) -> Path:
        if Path(path).is_relative_to(self._parent):
            path = f"parent/{Path(path).relative_to(self._parent)}"
        return self._workspace.inside(Path(FOLDER, path.lstrip("/")))


def _files_in(top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    paths = [top]
    for path in paths:
        with suppress(OSError):
            info = os.stat(path, follow_symlinks=path == top)
            if stat.S_ISREG(info.st_mode):
                yield path, info
            elif stat.S_ISDIR(info.st_mode) and not is_environment_or_cache(path):
                paths += (os.path.join(path, name) for name in os.listdir(path))


def _release(claim: int, file: Path) -> None:
    os.close(claim)
    with suppress(OSError):
        if (alone := try_lock(file)) is not None:
            file.unlink()
            os.close(alone)
