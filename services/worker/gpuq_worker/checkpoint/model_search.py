"""Finds the model files that a job has written in its folder, and the files saved with them.

A workdir can hold many thousands of files, and the search is repeated for as long as the job runs.
So a folder is listed again only when its own time has changed, and of the files that came with the
workdir only those named like a model are looked at.
"""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuq_sdk.snapshot.manifest import ancestors
from gpuq_sdk.snapshot.tree import Node, look_up
from gpuq_sdk.tool_folders import is_tool_folder
from gpuq_sdk.units import MIB
from gpuq_worker.checkpoint import saves
from gpuq_worker.checkpoint.baseline import OWN_FOLDERS, Baseline
from gpuq_worker.checkpoint.capture.kinds import is_event_file

# A larger file beside a model, such as a downloaded archive, must have been written along with it.
SMALL_COMPANION = 64 * MIB
SAME_SAVE_NS = 120 * 10**9
# In a folder with more files of the workdir than this, changes to those are not looked for.
MAX_SHIPPED_COMPANIONS = 200
# A folder without a model that has more files than this holds samples or data, and no part of a save.
MAX_FILES_IN_PART = 1000


@dataclass
class _Listing:
    """What one folder held when it was last listed."""

    stamp: int = 0
    folders: list[bytes] = field(default_factory=list)
    models: list[bytes] = field(default_factory=list)
    companions: list[bytes] = field(default_factory=list)
    event_files: list[bytes] = field(default_factory=list)
    taken_for_data: bytes = b""
    """A new PyTorch file here that counts as no model because of its folder's name."""


class ModelSearch:
    """The search of one job's folder. A *companion* is a file that may belong to a model's save."""

    def __init__(self, root: bytes, baseline: Baseline) -> None:
        self._root, self._baseline = root, baseline
        self._listings: dict[bytes, _Listing] = {}
        self.models: dict[bytes, Node] = {}
        """What the last search found."""
        self.taken_for_data = b""
        self.event_files: list[bytes] = []
        """The TensorBoard files that it came across, which saves a second walk for those."""

    def run(self) -> None:
        listings = dict(self._walk(b""))
        self._listings = listings
        self.taken_for_data = max(each.taken_for_data for each in listings.values())
        self.models = dict(self._written([p for each in listings.values() for p in each.models]))
        self.event_files = [path for each in listings.values() for path in each.event_files]

    def with_companions(self) -> dict[bytes, Node]:
        """The files in the folders where models were found, as they are now.

        Beside a model, in the folders above it and in their other subfolders, trainers keep what
        they need to load it: a configuration, a tokenizer, or a file that names the latest save.
        """
        above = {folder for path in self.models for folder in ancestors(path)}
        listings = {folder: self._list(folder) for folder in above}
        for part in [p for each in listings.values() for p in each.folders if p not in above]:
            if part not in self._baseline and not saves.is_in_data_folder(part + b"/"):
                listings.update(
                    (folder, listing)
                    for folder, listing in self._walk(part)
                    if listing.models or len(listing.companions) <= MAX_FILES_IN_PART
                )
        if any(b"/" not in path for path in self.models):
            listings[b""] = self._list(b"")
        found = dict(self._written([p for each in listings.values() for p in each.models]))
        times = [node.mtime_ns for node in found.values()]
        for path, node in self._written([p for each in listings.values() for p in each.companions]):
            if node.size <= SMALL_COMPANION or any(
                abs(node.mtime_ns - at) < SAME_SAVE_NS for at in times
            ):
                found[path] = node
        return found

    def _written(self, paths: list[bytes]) -> Iterator[tuple[bytes, Node]]:
        for path in paths:
            node = look_up(self._root, path)
            if node and (node.is_file or node.target) and self._baseline.differs(path, node):
                yield path, node

    def _walk(self, top: bytes) -> Iterator[tuple[bytes, _Listing]]:
        folders = [top]
        while folders:
            listing = self._list(folder := folders.pop())
            folders += listing.folders
            yield folder, listing

    def _list(self, folder: bytes) -> _Listing:
        node = look_up(self._root, folder or b".")
        if node is None or not stat.S_ISDIR(node.mode):
            return _Listing()
        known = self._listings.get(folder)
        if known is None or known.stamp != node.stamp:
            known = self._listings[folder] = self._read(folder, _Listing(node.settled_stamp()))
        return known

    def _read(self, folder: bytes, listing: _Listing) -> _Listing:
        whole, shipped = os.path.join(self._root, folder), []
        if folder and is_tool_folder(whole):
            return listing
        try:
            entries = list(os.scandir(whole))
        except OSError:  # The folder has just been deleted, or the job has made it unreadable.
            return listing
        for entry in entries:
            path = os.path.join(folder, entry.name)
            if path in OWN_FOLDERS:
                continue
            if entry.is_dir(follow_symlinks=False):
                listing.folders.append(path)
            elif saves.is_model_file(path):
                listing.models.append(path)
            elif path in self._baseline:
                shipped.append(path)
            elif folder or not entry.name.startswith(b"."):
                # Hidden files at the top are tools' settings.
                listing.companions.append(path)
                if is_event_file(path):
                    listing.event_files.append(path)
                if path.endswith((b".pt", b".pth")):
                    listing.taken_for_data = max(listing.taken_for_data, path)
        if len(shipped) <= MAX_SHIPPED_COMPANIONS:
            listing.companions += shipped
        return listing
