import io
import os
import random
import struct
import tarfile
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import DamagedError, InvalidArgumentError, StateError
from gpuq_sdk.snapshot import archive, codec, cuts
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.v1 import manifest_pb2 as pb
from tests.unit.sdk.snapshot.snapshots import Bucket, describe, restore, safetensors, torch_zip

NAMES = st.sampled_from(
    [b"a b", b"line\nbreak", b"\xff\xfe", "é".encode(), b"-", b"x" * 200]
) | st.binary(min_size=1, max_size=4).filter(
    lambda name: manifests.is_safe_path(name) and b"/" not in name
)
SIZES = st.sampled_from([0, 1, 511, 512, 70_000, MIB + 1, 4 * MIB]) | st.integers(0, 2000)
FILES = st.tuples(SIZES, st.sampled_from([0o644, 0o755, 0o400]), st.integers(0, 3))
LINKS = st.sampled_from([b"../../etc/passwd", b"/", b"missing", b"\xff"])
TREES = st.dictionaries(
    NAMES,
    st.recursive(
        FILES | LINKS, lambda inner: st.dictionaries(NAMES, inner, max_size=3), max_leaves=6
    ),
    max_size=4,
)


def plant(root, tree):
    os.mkdir(root)
    for name, node in tree.items():
        path = os.path.join(os.fsencode(root), name)
        if isinstance(node, dict):
            plant(path, node)
        elif isinstance(node, bytes):
            os.symlink(node, path)
        else:
            Path(os.fsdecode(path)).write_bytes(random.Random(node[2]).randbytes(node[0]))
            os.chmod(path, node[1])
            os.utime(path, (0, 1_000_000 * node[2]))


@given(TREES)
@settings(max_examples=80)
def test_odd_trees_come_back_as_they_were_also_through_tar(tree):
    with tempfile.TemporaryDirectory() as scratch:
        source, bucket = Path(scratch, "source"), Bucket()
        plant(source, tree)
        stored = bucket.store(source)
        assert describe(bucket.restore(stored, Path(scratch, "restored"))) == describe(source)

        tar = io.BytesIO()
        archive.write_tar([(b"", Reader(stored.snapshot, bucket))], tar, compress=True)
        with bucket.writer() as writer:
            archive.read_tar(io.BytesIO(tar.getvalue()), writer)
            again = writer.finish()
        assert describe(bucket.restore(again, Path(scratch, "untarred"))) == describe(source)


@pytest.mark.parametrize("container", [safetensors, torch_zip])
def test_a_rewritten_file_with_a_longer_header_costs_only_its_changed_tensors(tmp_path, container):
    generator, bucket = random.Random(0), Bucket()
    tensors = {
        f"t{i}": generator.randbytes(1_200_000 if i % 5 == 0 else 100_000) for i in range(50)
    }
    (tmp_path / "model").write_bytes(container(tensors))
    first = bucket.store(tmp_path)
    tensors |= {"t5": generator.randbytes(1_200_000), "t7": generator.randbytes(100_000)}
    (tmp_path / "model").write_bytes(content := container(tensors, note="longer" * 11))
    second = bucket.store(tmp_path, first)
    assert 1_300_000 <= second.snapshot.uploaded_bytes < 1_320_000
    assert (bucket.restore(second, tmp_path / "restored") / "model").read_bytes() == content


def test_an_unchanged_file_is_not_even_read(tmp_path, monkeypatch):
    (tmp_path / "model.pt").write_bytes(os.urandom(2 * MIB))
    time.sleep(2 * trees.CLOCK_TICK_NS / 1e9)  # Until then its times could hide a second write.
    first = (bucket := Bucket()).store(tmp_path)
    before = dict(bucket.objects)
    monkeypatch.delattr(trees, "open_file")
    assert bucket.store(tmp_path, first).snapshot == first.snapshot
    assert bucket.objects == before


def test_small_files_share_a_few_objects(tmp_path):
    for index in range(2000):
        (tmp_path / str(index)).write_text(f"sample {index}\n" * 50)
    stored = (bucket := Bucket()).store(tmp_path)
    assert len(bucket.objects) == 2
    assert stored.snapshot.uploaded_bytes < stored.snapshot.bytes / 10


@pytest.mark.parametrize(("slow", "most", "least"), [(True, 0.72, 0.6), (False, 1, 1)])
def test_bf16_weights_are_split_into_planes_only_on_a_slow_link(tmp_path, slow, most, least):
    floats = np.random.default_rng(0).normal(0, 0.02, 5_000_001).astype(np.float32)
    content = safetensors({"w": (floats.view(np.uint32) >> 16).astype(np.uint16).tobytes()})
    (tmp_path / "model").write_bytes(content)
    link = SimpleNamespace(slow=slow, sending=codec.LinkMeter().sending)
    stored = (bucket := Bucket()).store(tmp_path, link=link)
    assert least - 0.001 <= stored.snapshot.uploaded_bytes / len(content) <= most
    assert (bucket.restore(stored, tmp_path / "restored") / "model").read_bytes() == content


def header(text):
    return struct.pack("<Q", len(text)) + text


HOSTILE = [
    header(b'{"a": {"data_offsets": [0, 99999999999999]}}'),
    header(b'{"a": {"data_offsets": [-50000, 50000]}}'),
    header(b'{"a": {"data_offsets": [0, 90000]}, "b": {"data_offsets": [10, 90010]}}'),
    header(b'{"a": {"data_offsets": [0.5, 90000.5]}}'),
    header(b'{"a": {"data_offsets": ["x", null]}, "b": 7}'),
    header(b'{"a":' + b"[" * 200_000),
    struct.pack("<Q", 1 << 62) + b"{",
    b"PK\3\4",
]


@pytest.mark.parametrize("start", HOSTILE, ids=range(len(HOSTILE)))
def test_a_hostile_header_gives_fixed_cuts(tmp_path, start):
    (file := tmp_path / "model").write_bytes(start.ljust(9 * MIB, b"\1"))
    with file.open("rb") as opened:
        assert list(cuts.pieces(opened, 9 * MIB)) == [8 * MIB, MIB]


@given(
    st.sampled_from([safetensors, torch_zip]),
    st.lists(st.tuples(st.integers(-400, 400), st.integers(0, 255))),
)
def test_cuts_cover_a_file_however_its_header_is_garbled(container, faults):
    content = bytearray(container({"a": bytes(600_000), "b": bytes(600_000)}))
    for place, value in faults:
        content[place] = value
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        lengths = list(cuts.pieces(file, len(content)))
    assert sum(lengths) == len(content) and min(lengths) > 0


@pytest.mark.parametrize("container", [safetensors, torch_zip])
def test_a_half_written_checkpoint_is_known_by_its_header(tmp_path, container):
    content = container({"a": bytes(5000)})
    for size in (20, 3000, len(content)):
        (tmp_path / "model").write_bytes(content[:size])
        with (tmp_path / "model").open("rb") as file:
            assert cuts.is_cut_short(file, size) == (size < len(content))


@pytest.mark.parametrize(
    "harm", [lambda data: None, lambda data: data[:-9], lambda data: data[::-1]]
)
def test_any_damaged_object_is_noticed(tmp_path, harm):
    plant(tmp_path / "source", {b"large": (5 * MIB, 0o644, 0), b"small": (100, 0o644, 1)})
    (tmp_path / "source" / "text").write_text("compressible " * 200_000)
    stored = (bucket := Bucket()).store(tmp_path / "source")
    whole = bucket.objects
    for index, key in enumerate(whole):
        bucket.objects = whole | {key: harm(whole[key])}
        with pytest.raises(DamagedError):
            bucket.restore(stored, tmp_path / str(index))


def test_an_interrupted_restore_fetches_only_what_is_missing(tmp_path):
    plant(tmp_path / "source", {b"a": (20 * MIB, 0o444, 0), b"link": b"a"})
    stored = (bucket := Bucket()).store(tmp_path / "source")
    keys = [manifests.key_of(chunk) for chunk in stored.manifest.chunks]
    last = bucket.objects.pop(keys[-1])
    with pytest.raises(DamagedError):
        bucket.restore(stored, tmp_path / "partial")
    bucket.objects = {key: bucket.objects[key] for key in bucket.objects.keys() - keys} | {
        keys[-1]: last
    }
    restore(Reader(stored.snapshot, bucket), tmp_path / "partial")
    assert describe(tmp_path / "partial") == describe(tmp_path / "source")


KINDS = {"file": pb.ENTRY_KIND_FILE, "folder": pb.ENTRY_KIND_FOLDER, "link": pb.ENTRY_KIND_SYMLINK}
ESCAPES = [
    [("../victim", "file")],
    [("{outside}/victim", "file")],
    [("a", "folder"), ("a/../../victim", "file")],
    [("a", "link"), ("a/victim", "file")],
    [("a", "link"), ("a", "folder"), ("a/victim", "file")],
    [("a", "folder"), ("a", "link"), ("a/victim", "file")],
    [("a", "link"), ("a", "file")],
]


@pytest.mark.parametrize("entries", ESCAPES)
def test_no_manifest_or_archive_can_write_outside_its_folder(tmp_path, entries):
    manifest, bucket, tar = pb.Manifest(version=1), Bucket(), io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as packed:
        for name, kind in entries:
            member = tarfile.TarInfo(name.format(outside=tmp_path))
            member.type = {
                "file": tarfile.REGTYPE,
                "folder": tarfile.DIRTYPE,
                "link": tarfile.SYMTYPE,
            }[kind]
            member.linkname = str(tmp_path) * (kind == "link")
            packed.addfile(member)
            manifest.entries.add(
                path=member.name.encode(), kind=KINDS[kind], target=member.linkname.encode()
            )
    bucket.objects["up/manifest"], snapshot = manifests.encode(manifest, "up")
    with pytest.raises(DamagedError, match="bad entry"):
        bucket.restore(SimpleNamespace(snapshot=snapshot), tmp_path / "inside")
    with pytest.raises(InvalidArgumentError), bucket.writer() as writer:
        archive.read_tar(io.BytesIO(tar.getvalue()), writer)
    assert list(tmp_path.rglob("*")) == [tmp_path / "inside"]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("kept", [0, 100, 700, 5632, 5700])
def test_an_archive_that_is_cut_off_is_refused(mode, kept):
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode=mode, format=tarfile.GNU_FORMAT) as packed:
        for name in "ab":
            member = tarfile.TarInfo(name)
            member.size = 5000
            packed.addfile(member, io.BytesIO(os.urandom(5000)))
    with pytest.raises(InvalidArgumentError, match="not a whole tar"), Bucket().writer() as writer:
        archive.read_tar(io.BytesIO(tar.getvalue()[:kept]), writer)


def test_a_later_format_is_refused_with_the_remedy():
    stored, snapshot = manifests.encode(pb.Manifest(version=2), "up")
    with pytest.raises(StateError, match="upgrade"):
        manifests.decode(stored, snapshot.manifest_hash)


@pytest.mark.parametrize(
    ("include", "paths"),
    [
        (["*.pt"], "a.pt runs runs/1 runs/1/c.pt runs/b.pt"),
        (["runs/*.pt"], "runs runs/b.pt"),
        (["1"], "runs runs/1 runs/1/c.pt runs/1/log"),
        (["empty/", "/a.pt"], "a.pt empty"),
    ],
)
def test_a_reader_takes_what_gitignore_patterns_name_with_the_folders_above(
    tmp_path, include, paths
):
    for folder in ("empty", "runs/1"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("a.pt", "runs/b.pt", "runs/1/c.pt", "runs/1/log"):
        (tmp_path / file).write_text(file)
    bucket = Bucket()
    reader = Reader(bucket.store(tmp_path).snapshot, bucket, include)
    assert sorted(entry.path.decode() for entry in reader.entries) == paths.split()
