"""Finds TensorBoard's event files in a job's folder."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpuq_sdk.snapshot.layout import INPUT, OUTPUT
from gpuq_sdk.snapshot.tree import FileStat
from gpuq_sdk.tool_folders import is_environment_or_cache
from gpuq_worker.checkpoint.kinds import is_event_file


class _Listing(NamedTuple):
    stamp: int
    folders: list[bytes]
    files: list[bytes]


class EventFiles:
    """Lists a folder again only when it has changed. It follows no link but output/."""

    def __init__(self, root: bytes, is_own: Callable[[bytes], bool]) -> None:
        self._root = root
        self._is_own = is_own
        self._listings: dict[bytes, _Listing] = {}

    def find(self) -> list[bytes]:
        """The paths are relative to the root."""
        earlier = self._listings
        self._listings = {}
        folders = [b""]
        for folder in folders:
            with suppress(OSError):  # The job may have deleted it.
                whole = self._root + b"/" + folder
                stamp = FileStat.of(whole + b"/.").settled_stamp()
                listing = earlier.get(folder)
                if not (stamp and listing and listing.stamp == stamp):
                    listing = self._list(folder, whole, stamp)
                self._listings[folder] = listing
                folders += listing.folders
        return [path for listing in self._listings.values() for path in listing.files]

    def _list(self, folder: bytes, whole: bytes, stamp: int) -> _Listing:
        listing = _Listing(stamp, [], [])
        if (
            folder == INPUT
            or not self._is_own(whole)
            or (folder and is_environment_or_cache(whole))
        ):
            return listing
        with os.scandir(whole) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=not folder and entry.name == OUTPUT):
                    listing.folders.append(os.path.join(folder, entry.name))
                elif is_event_file(entry.name) and entry.is_file(follow_symlinks=False):
                    listing.files.append(os.path.join(folder, entry.name))
        return listing
