"""Where a job's saved files lie: in its folder, and in a snapshot of its output.

A snapshot lists them as a fetch shows them: the contents of output/ at the top, and other saved
paths at their own relative paths. So every release can fetch it, or take it as an input. An entry
from outside output/ also records its `home`, the place in the job's folder that a restore gives it.
"""

import os

from gpuq_sdk.errors import DamagedError
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.snapshot.manifest import ancestors
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FOLDER, Entry, Manifest

OUTPUT = b"output"
INPUT = b"input"
CLASH_PREFIX = b"outside-output."
"""Goes before the name of a saved file whose path is taken by one from output/."""


def home_of(entry: Entry) -> bytes:
    return entry.home or OUTPUT + b"/" + entry.path


def is_in_output(path: bytes) -> bool:
    return path.partition(b"/")[0] == OUTPUT


def arrange(manifest: Manifest) -> None:
    """Turns entries whose paths are relative to the job's folder into a snapshot's."""
    inside = [e for e in manifest.entries if is_in_output(e.path) and e.path != OUTPUT]
    outside = [e for e in manifest.entries if not is_in_output(e.path)]
    for entry in inside:
        entry.path = entry.path.removeprefix(OUTPUT + b"/")
    kinds = {entry.path: entry.kind for entry in inside}
    homes = {entry.path for entry in outside}
    places, placed = {b"": b""}, []
    for entry in outside:
        folder, name = os.path.split(home := entry.path)
        place = os.path.join(places[folder], name)
        if entry.kind == ENTRY_KIND_FOLDER == kinds.get(place):
            # The two folders merge here. A restore recreates this one from its files' homes.
            places[home] = place
            continue
        while place in kinds or (
            name != os.path.basename(home) and os.path.join(folder, name) in homes
        ):
            name = CLASH_PREFIX + name
            place = os.path.join(places[folder], name)
        entry.home, entry.path = home, place
        places[home], kinds[place] = place, entry.kind
        placed.append(entry)
    arranged = Manifest(entries=[*inside, *placed])
    del manifest.entries[:]
    manifest.entries.extend(arranged.entries)


def in_job_folder(manifest: Manifest) -> list[Entry]:
    """A snapshot's entries by their paths in the job's folder, each after its folder.

    It raises unless all of them, and all deleted paths, lie inside that folder and outside input/.
    """
    entries = {OUTPUT: Entry(path=OUTPUT, kind=ENTRY_KIND_FOLDER, mode=0o755)}
    for path in (*manifest.deleted, *(entry.home for entry in manifest.entries if entry.home)):
        if not manifests.is_safe_path(path) or path.partition(b"/")[0] in (INPUT, OUTPUT):
            raise DamagedError(f"its manifest has a bad entry, {os.fsdecode(path)[:80]!r}")
    for entry in manifest.entries:
        home = home_of(entry)
        for folder in ancestors(home):
            if folder not in entries:
                entries[folder] = Entry(path=folder, kind=ENTRY_KIND_FOLDER, mode=0o755)
        entries[home] = Entry()
        entries[home].CopyFrom(entry)
        entries[home].path = home
    manifests.validate(Manifest(entries=entries.values(), chunks=manifest.chunks))
    return list(entries.values())


def is_same(one: Manifest, other: Manifest) -> bool:
    """Whether two snapshots of equal content would also be restored alike."""

    def outline(manifest: Manifest) -> object:
        homes = {(entry.path, entry.home) for entry in manifest.entries if entry.home}
        as_part = manifest.is_part, set(manifest.untouched), set(manifest.removed)
        paths = manifest.job_folder, list(manifest.earlier_folders)
        return homes, set(manifest.deleted), paths, as_part

    return outline(one) == outline(other)
