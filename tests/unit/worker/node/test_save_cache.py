"""The node's cache of saved files, on a store that is a dictionary."""

import os
import random
import threading
from contextlib import ExitStack

import pytest

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.snapshot import local
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.remote import StoppedError
from gpuq_sdk.snapshot.restore import Restore
from gpuq_worker.node import pieces
from gpuq_worker.node.cache import MAX_SAVED_ENTRIES, Cache
from gpuq_worker.node.downloads import Downloads
from gpuq_worker.node.save_cache import SaveCache
from gpuq_worker.node.state_folder import Node
from tests.unit.sdk.snapshot.snapshots import Bucket, describe, safetensors

TENSOR = 4 * MIB


class Bench:
    """A job's folder, a store and a node."""

    def __init__(self, folder, limit=0):
        self.folder, self.work, self.bucket = folder, folder / "job", Bucket()
        self.work.mkdir()
        self.node = Node(folder / "node")
        self.cache = Cache(self.node, limit)
        self.saves = SaveCache(self.node, self.cache)
        self.noise = random.Random(1).randbytes
        self.tensors = {f"t{number}": self.noise(TENSOR) for number in range(5)}

    def store(self, note=""):
        (self.work / "model.safetensors").write_bytes(safetensors(self.tensors, note))
        return self.bucket.store(self.work)

    def fetch(self, stored, job=1, ahead=False, run=Restore.run):
        """Returns the bytes downloaded. What an attempt got is compared with the job's folder."""
        reader, restores = Reader(stored.snapshot, self.bucket), []

        def note_and_run(restore):
            restores.append(restore)
            run(restore)

        with ExitStack() as uses:
            arguments = reader, reader.entries, note_and_run, lambda: None
            folder = self.saves.fetch(
                job, stored.snapshot.digest, *arguments, None if ahead else uses
            )
            assert describe(folder) == describe(self.work)
        return restores[0].downloaded

    def cached_files(self):
        return sorted(self.node.cache.glob("saved-*/data/*"))


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of the pieces that were read from local files."""
    sizes, blake3 = [], local.blake3
    monkeypatch.setattr(local, "blake3", lambda data: sizes.append(len(data)) or blake3(data))
    return sizes


def test_a_file_that_was_fetched_ahead_is_patched_in_place_without_being_read(bench, hashed):
    assert bench.fetch(bench.store(), ahead=True) > 5 * TENSOR
    bench.tensors["t2"] = bench.noise(TENSOR)
    assert bench.fetch(bench.store()) == TENSOR
    assert sum(hashed) == TENSOR and not bench.cached_files()


def test_pieces_are_found_when_a_longer_header_has_moved_them(bench):
    bench.fetch(bench.store(), ahead=True)
    assert bench.fetch(bench.store("a longer header")) < MIB


@pytest.mark.parametrize("damage", ["byte", "cut", "fifo", "link", "index"])
def test_what_was_altered_in_the_cache_is_downloaded_again(bench, damage):
    bench.fetch(stored := bench.store(), ahead=True)
    (file,) = bench.cached_files()
    before, outside = file.stat(), bench.folder / "outside"
    outside.write_bytes(b"not the job's")
    if damage == "byte":
        with file.open("r+b") as opened:
            opened.seek(TENSOR + 1000)
            opened.write(b"altered")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif damage == "cut":
        # A restore fills the file up with zeros, so a cut of nothing but zeros would be no damage.
        os.truncate(file, before.st_size - 100)
    elif damage == "index":
        (file.parents[1] / pieces.INDEX).write_bytes(b"\xff" * 100)
    else:
        file.unlink()
        os.mkfifo(file) if damage == "fifo" else file.symlink_to(outside)
    downloaded = bench.fetch(stored)
    if damage in ("byte", "cut"):
        assert downloaded == TENSOR
    else:
        assert downloaded > 5 * TENSOR
    assert outside.read_bytes() == b"not the job's"


@pytest.mark.parametrize("ahead", [True, False])
def test_a_download_that_broke_off_is_taken_up_by_another_process(bench, ahead):
    stored, turns = bench.store(), iter([True] * 3)

    def break_off(restore):
        def turn():
            if not next(turns, False):
                raise StoppedError
            return ExitStack()

        restore.turn = turn
        restore.run()

    with pytest.raises(StoppedError):
        bench.fetch(stored, ahead=ahead, run=break_off)
    assert not bench.cache.digests()
    bench.saves = SaveCache(bench.node, bench.cache)
    assert 2 * TENSOR <= bench.fetch(stored) < 3 * TENSOR + MIB


def test_a_warming_that_ends_before_it_has_checked_anything_loses_no_pieces(bench):
    keep(bench, 1, stored := bench.store())

    def hand_over(restore):
        raise StoppedError

    with pytest.raises(StoppedError):
        bench.fetch(stored, ahead=True, run=hand_over)
    assert bench.fetch(bench.store()) == 0


def test_another_jobs_files_are_copied_from_and_stay_in_the_cache(bench):
    bench.fetch(stored := bench.store(), job=1, ahead=True)
    assert bench.fetch(stored, job=2) == 0
    assert bench.fetch(stored, job=1) == 0


def keep(bench, job, stored):
    pieces.write_index(bench.folder, stored.snapshot.digest, stored.manifest.entries)
    bench.saves.keep_files(job, bench.folder, bench.work)


def test_only_the_jobs_own_files_are_taken_from_its_folder(bench):
    for name in ("linked/file", "hard"):
        (bench.work / name).parent.mkdir(exist_ok=True)
        (bench.work / name).write_text("saved")
    stored = bench.store()
    (bench.work / "linked").rename(outside := bench.folder / "outside")
    (bench.work / "linked").symlink_to(outside)
    os.link(bench.work / "hard", outside / "hard")
    keep(bench, 1, stored)
    assert [file.name for file in bench.cached_files()] == ["model.safetensors"]
    assert (outside / "file").exists() and bench.cache.digests() == [stored.snapshot.digest]


def test_the_cache_stays_within_its_size_and_keeps_the_newest(tmp_path):
    bench = Bench(tmp_path, limit=12 * TENSOR)
    for job in (1, 2, 3):
        keep(bench, job, bench.store(str(job)))
    assert [file.parts[-3][:7] for file in bench.cached_files()] == ["saved-2", "saved-3"]
    bench.tensors |= {f"more{number}": bytes(TENSOR) for number in range(8)}
    keep(bench, 4, bench.store())
    assert len(bench.cached_files()) == 2


def test_the_results_of_many_jobs_make_a_bounded_number_of_entries(bench):
    bench.tensors = {"small": bytes(MIB)}
    for job in range(MAX_SAVED_ENTRIES + 5):
        keep(bench, job, bench.store())
    assert len(bench.cache.entries()) == MAX_SAVED_ENTRIES


def test_a_search_reads_no_index_that_is_far_larger_than_its_own(bench, monkeypatch):
    stored, read = bench.store(), []
    for name, size in (("huge", 5 * MIB), ("small", 100)):
        (bench.folder / name).mkdir()
        (bench.folder / name / pieces.INDEX).write_bytes(bytes(size))
    monkeypatch.setattr(pieces, "read_index", lambda f: read.append(f.name) or pieces.PieceIndex())
    places = (pieces.Indexed.in_cache(bench.folder / name) for name in ("huge", "small"))
    pieces.search(stored.manifest.entries, places)
    assert read == ["small"]


def test_fetching_ahead_pauses_while_an_attempt_on_the_node_downloads(bench):
    stored, paused, order = bench.store(), threading.Event(), []

    def restore_into(name, advance):
        (folder := bench.folder / name).mkdir()
        reader = Reader(stored.snapshot, bench.bucket)
        return Restore(reader, folder, reader.entries, advance)

    ahead = restore_into("ahead", lambda count: order.append("ahead") if count else paused.set())
    thread = threading.Thread(target=Downloads(bench.node).run_ahead, args=(ahead, lambda: None))

    def advance(count):
        if not order:
            thread.start()
            assert paused.wait(30)
        order.append("attempt")

    Downloads(bench.node).run(restore_into("attempt", advance), lambda: None)
    thread.join()
    assert order == sorted(order, reverse=True) and order[-1] == "ahead"
