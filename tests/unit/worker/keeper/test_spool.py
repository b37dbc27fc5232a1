import errno
import os
import re
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from gpuq_worker.keeper.spool import Spool

TEXT = st.text("ab\n", max_size=6)


@given(st.lists(TEXT.filter(bool), min_size=1, max_size=3), st.lists(TEXT, max_size=10))
def test_masking_does_not_depend_on_how_the_output_is_split(secrets, writes):
    with tempfile.NamedTemporaryFile() as file:
        spool = Spool(file.name, secrets)
        for text in writes:
            spool.write(text.encode())
        spool.close()
        longest_first = "|".join(sorted(secrets, key=len, reverse=True))
        assert Path(file.name).read_text() == re.sub(longest_first, "***", "".join(writes))


def test_a_log_past_its_limit_keeps_its_start_and_its_end(tmp_path):
    spool, whole = Spool(str(tmp_path / "log"), [], most=1000, end=200), b""
    for number in range(5000):
        spool.write(line := b"%d\n" % number)
        whole += line
    spool.close()
    note = b"\n[gpuq: %d bytes are left out here]\n" % (len(whole) - 1000)
    assert (tmp_path / "log").read_bytes() == whole[:800] + note + whole[-200:]


def test_the_log_goes_on_after_a_full_disk(tmp_path, monkeypatch):
    def full(descriptor, data):
        raise OSError(errno.ENOSPC, "full")

    spool = Spool(str(tmp_path / "log"), [])
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        spool.write(b"during\n")
    assert spool.disk_was_full
    spool.write(b"after\n")
    assert ((tmp_path / "log").read_bytes(), spool.disk_was_full) == (b"during\nafter\n", False)
    spool.close()


def test_the_end_of_a_log_takes_the_place_of_the_reserve_on_a_full_disk(tmp_path, monkeypatch):
    reserve, write = tmp_path / "reserve", os.write
    spool = Spool(str(tmp_path / "log"), [], reserve=str(reserve))

    def write_if_room(file, data):
        if reserve.exists():
            raise OSError(errno.ENOSPC, "full")
        return write(file, data)

    monkeypatch.setattr(os, "write", write_if_room)
    spool.write(b"accuracy=0.93\n")
    spool.close()
    assert (tmp_path / "log").read_bytes() == b"accuracy=0.93\n" and spool.disk_was_full
