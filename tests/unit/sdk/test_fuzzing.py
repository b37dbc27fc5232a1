"""The parsers that gpuq has of its own must survive any bytes."""

import tempfile
import tracemalloc
from contextlib import suppress

import zstandard
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from gpuq_sdk import join as joins
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import DamagedError, InvalidArgumentError, StateError
from gpuq_sdk.snapshot import cuts, layout
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.v1.fleet_pb2 import Join
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FILE, ENTRY_KIND_FOLDER, Manifest
from tests.unit.worker.checkpoint.test_wholeness import as_safetensors, as_zip

DAMAGE = st.lists(st.tuples(st.integers(-150, 150), st.binary(min_size=1, max_size=8)), max_size=4)


def damaged(content, damage):
    changed = bytearray(content)
    for at, data in damage:
        at %= len(content)
        changed[at : at + len(data)] = data
    return bytes(changed)


@given(st.sampled_from([as_zip, as_safetensors]), DAMAGE)
def test_a_damaged_tensor_file_is_cut_into_pieces_that_add_up_in_bounded_memory(kind, damage):
    content = damaged(kind(bytes(MIB + 1)), damage)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        tracemalloc.start()
        try:
            lengths = list(cuts.pieces(file, len(content)))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert sum(lengths) == len(content) and min(lengths) > 0 and peak < 64 * MIB


@given(DAMAGE)
def test_a_damaged_manifest_is_refused_or_names_only_safe_paths(damage):
    manifest = Manifest(version=manifests.VERSION, chunks=[{"size": 9}], deleted=[b"gone"])
    manifest.entries.add(path=b"out", home=b"out", kind=ENTRY_KIND_FOLDER)
    piece = {"size": 9}
    manifest.entries.add(path=b"out/a", home=b"out/a", kind=ENTRY_KIND_FILE, size=9, pieces=[piece])
    plain = damaged(manifest.SerializeToString(), damage)
    try:
        read = manifests.decode(zstandard.compress(plain), blake3(plain).digest())
        manifests.validate(read)
        paths = [entry.path for entry in layout.in_job_folder(read)] + [*read.deleted]
    except (DamagedError, StateError):
        assert damage
    else:
        assert all(map(manifests.is_safe_path, paths))


@given(DAMAGE)
def test_a_damaged_join_string_is_refused_or_has_all_its_parts(damage):
    text = joins.encode(Join(addresses=["127.0.0.1:7440"], ca=bytes(40), token="secret"))
    with suppress(InvalidArgumentError):
        join = joins.decode(damaged(text.encode(), damage).decode(errors="surrogateescape"))
        assert join.addresses and join.ca and join.token
