"""Finds TensorBoard's event files in a job's folder."""

import os
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from gpuq_sdk.snapshot.layout import OUTPUT
from gpuq_sdk.snapshot.manifest import MAX_ENTRIES
from gpuq_sdk.snapshot.tree import FileStat, IsAllowed
from gpuq_sdk.tool_folders import is_environment_or_cache
from gpuq_worker.checkpoint.kinds import is_event_file
from gpuq_worker.checkpoint.selection import Selection

MAX_FILES = 1000
MAX_FOLDERS = 100_000


class _Listing(NamedTuple):
    stamp: int
    folders: list[bytes]
    files: list[bytes]


class EventFiles:
    """Lists a folder again only when it has changed. It follows no link but output/."""

    def __init__(self, root: bytes, is_own: IsAllowed) -> None:
        self._root = root
        self._is_own = is_own
        self._listings: dict[bytes, _Listing] = {}

    def find(self, selection: Selection) -> list[bytes]:
        """The newest files that the job keeps, in the order of their making, relative to the root."""
        earlier, self._listings = self._listings, {}
        folders = [b""]
        files: list[bytes] = []
        for folder in islice(folders, MAX_FOLDERS):
            with suppress(OSError):  # The job may have deleted it.
                stamp = FileStat.of(self._root + b"/" + folder + b"/.").settled_stamp()
                listing = earlier.get(folder)
                if not (stamp and listing and listing.stamp == stamp):
                    listing = self._list(folder, stamp, selection)
                self._listings[folder] = listing
                folders += (each for each in listing.folders if not selection.excludes(each, True))
                files += (each for each in listing.files if not selection.excludes(each, False))
        # A file's name begins with the time at which it was made.
        return sorted(files, key=os.path.basename)[-MAX_FILES:]

    def _list(self, folder: bytes, stamp: int, selection: Selection) -> _Listing:
        listing = _Listing(stamp, [], [])
        whole = self._root + b"/" + folder
        is_asked_for = selection.is_named(folder) or selection.excludes(folder, True) is False
        if folder and not is_asked_for and is_environment_or_cache(whole):
            return listing
        with os.scandir(whole) as entries:
            for entry in islice(entries, MAX_ENTRIES):
                path = os.path.join(folder, entry.name)
                if entry.is_dir(follow_symlinks=path == OUTPUT and self._is_own(entry.path)):
                    listing.folders.append(path)
                elif is_event_file(path) and entry.is_file(follow_symlinks=False):
                    listing.files.append(path)
        return listing
