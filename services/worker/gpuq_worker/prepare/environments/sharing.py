"""Lets environments share their files and their bytecode, so that a new one costs only what is new.

uv makes an environment of hard links into its cache. Each linked file gets one fixed time, the *stamp*.
A job that runs as root can write through such a link, which takes the stamp away. So a later build
checks every unstamped file that it has not just unpacked against its package's RECORD.

Nothing is compiled ahead. Each __pycache__ is a link to a folder that is named for the content of the
modules beside it, where Python puts what it imports, and finds it again from any environment.
"""

import base64
import csv
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

STAMP_NS = 10**18


def site_folders(prefix: Path) -> list[str]:
    found = {os.path.realpath(each) for each in prefix.glob("lib/python*/site-packages")}
    return sorted(each for each in found if Path(each).is_relative_to(prefix.resolve()))


def has_altered_files(prefix: Path, build_began_ns: int) -> bool:
    for site in site_folders(prefix):
        for path, expected in _recorded_hashes(site):
            with suppress(OSError):
                found = os.lstat(path)
                is_fresh = found.st_mtime_ns >= build_began_ns and found.st_nlink == 2
                is_trusted = found.st_nlink == 1 or is_fresh or found.st_mtime_ns == STAMP_NS
                if not is_trusted and _hash_as_recorded(path) != expected:
                    return True
    return False


def share(prefix: Path, bytecode: Path) -> list[str]:
    """Stamps the files, and links each folder's __pycache__. Returns the names that those lead to."""
    names = []
    folders = site_folders(prefix)
    while folders:
        with os.scandir(folder := folders.pop()) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        folders += (e.path for e in entries if e.is_dir(follow_symlinks=False))
        files = [entry for entry in entries if entry.is_file(follow_symlinks=False)]
        is_compiled = any(entry.name == "__pycache__" for entry in entries)
        modules = [] if is_compiled else [file for file in files if file.name.endswith(".py")]
        for file in files:
            found = file.stat()
            is_shared = found.st_nlink > 1 or (modules and file.name.endswith(".py"))
            if is_shared and found.st_mtime_ns != STAMP_NS:
                os.utime(file, ns=(STAMP_NS, STAMP_NS), follow_symlinks=False)
        if modules:
            names.append(_name_for(modules))
            os.symlink(bytecode / names[-1], f"{folder}/__pycache__")
    return sorted(set(names))


def provide_bytecode(prefix: Path, bytecode: Path, names: Sequence[str]) -> None:
    """Makes the folders that an environment's links lead to, which may have been evicted since."""
    if not (mark := bytecode / prefix.parent.name).exists():
        for folder in (*(bytecode / name for name in names), mark):
            with suppress(FileExistsError):
                folder.mkdir()


def _name_for(modules: Sequence[os.DirEntry[str]]) -> str:
    hasher = blake3()
    for module in modules:
        with open(module, "rb", buffering=0) as file:
            content = file.readall()
        hasher.update(b"%s\0%d\0" % (os.fsencode(module.name), len(content)))
        hasher.update(content)
    return hasher.hexdigest(16)


def _recorded_hashes(site: str) -> Iterator[tuple[str, str]]:
    for record in Path(site).glob("*.dist-info/RECORD"):
        for row in csv.reader(record.read_text(errors="replace").splitlines()):
            if len(row) > 1 and not row[0].startswith(".."):
                yield f"{site}/{row[0]}", row[1].rstrip("=")


def _hash_as_recorded(path: str) -> str:
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
