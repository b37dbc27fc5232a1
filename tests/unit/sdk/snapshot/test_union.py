"""The union of the parts that a job's nodes have stored."""

from gpuq_sdk.snapshot import layout, union
from gpuq_sdk.snapshot.manifest import ancestors
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FILE, ENTRY_KIND_FOLDER, Manifest


def part(written=None, untouched=None, removed=()):
    """Each file has one piece, in a chunk that is named after its content."""
    files, manifest, folders = {**(written or {}), **(untouched or {})}, Manifest(is_part=True), {}
    for name, content in files.items():
        for folder in ancestors(name.encode()):
            if folder not in folders:
                folders[folder] = manifest.entries.add(path=folder, kind=ENTRY_KIND_FOLDER)
        piece = {"chunk": len(manifest.chunks), "size": 1, "hash": content.encode()}
        manifest.chunks.add(upload_id=content, size=1)
        manifest.entries.add(path=name.encode(), kind=ENTRY_KIND_FILE, size=1, pieces=[piece])
    old = [name.encode() for name in untouched or ()]
    manifest.untouched.extend({*old, *(folder for path in old for folder in ancestors(path))})
    manifest.removed.extend(name.encode() for name in removed)
    layout.arrange(manifest)
    return manifest


def merged(*parts):
    manifest, clashes = union.merge(parts)
    found = {
        entry.path.decode(): entry.pieces and manifest.chunks[entry.pieces[0].chunk].upload_id
        for entry in layout.in_job_folder(manifest)[1:]
    }
    return {path: content or "folder" for path, content in found.items()}, clashes


def test_a_restored_copy_never_hides_a_peers_newer_file():
    first = part({"output/0.pt": "new0"}, untouched={"output/1.pt": "old1", "runs/base": "base"})
    second = part({"output/1.pt": "new1"}, untouched={"output/0.pt": "old0", "runs/base": "base"})
    expected = {"output/0.pt": "new0", "output/1.pt": "new1", "runs": "folder", "runs/base": "base"}
    assert merged(first, second, Manifest()) == (expected, [])


def test_a_save_that_one_rank_has_rotated_out_does_not_come_back():
    first = part({"step2/0": "a"}, removed=["step1", "step1/0"])
    second = part({"step2/1": "b"}, untouched={"step1/0": "old"})
    assert merged(first, second)[0] == {"step2": "folder", "step2/0": "a", "step2/1": "b"}


def test_where_two_ranks_wrote_different_things_both_are_kept_and_each_gets_its_own_back():
    parts = (
        Manifest(),
        part({"same": "x", "log": "one", "d": "file"}),
        part({"same": "x", "log": "two", "d/f": "y"}),
    )
    found, clashes = merged(*parts)
    aside = {"from-rank-2/log": "two", "from-rank-2/d/f": "y"}
    files = {path: content for path, content in found.items() if content != "folder"}
    assert files == {"same": "x", "log": "one", "d": "file", **aside}
    assert clashes == [union.Clash(path, 1, 2, b"from-rank-2/" + path) for path in (b"d", b"log")]
    for rank, own in ((1, {b"d": b"file", b"log": b"one"}), (2, {b"d/f": b"y", b"log": b"two"})):
        entries = union.as_seen_by(layout.in_job_folder(union.merge(parts)[0]), rank, 3)
        assert {e.path: e.pieces[0].hash for e in entries if e.pieces} == {b"same": b"x", **own}
