"""Tells from a file's format whether its writer got to the end. Nothing is unpickled or loaded.

A writer that has died leaves its file closed and still, just as one that has finished does.
"""

import json
import math
import os
import re
from typing import IO

from gpuq_sdk.contract.units import KIB, MIB
from gpuq_sdk.snapshot import cuts
from gpuq_sdk.snapshot.tree import open_file

MAX_PARSED = 4 * MIB
_NPY_MAGIC, _HDF5_MAGIC = b"\x93NUMPY", b"\x89HDF\r\n\x1a\n"
_NPY_FIELDS = re.compile(rb"'descr': '[<>|=][biufc](\d{1,2})'.*'shape': \(([\d, ]{0,400})\)")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
# torch.save's first format is several pickles followed by raw bytes, and starts with this number.
_OLD_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46"


def is_cut_short(path: bytes) -> bool:
    """Whether the file is truncated. False if its format cannot show that, or if it is gone."""
    try:
        with open_file(path) as file:
            return _is_cut_short(path, file, os.fstat(file.fileno()).st_size)
    except OSError:
        return False


def is_sure(path: bytes) -> bool:
    """Whether a file of this name that looks truncated is sure to be so.

    Programs also use JSON's and pickle's extensions for streams, which never look whole.
    """
    return not path.endswith((b".json", b".pkl", b".pickle"))


def least_telling(path: bytes) -> int:
    """Returns the smallest size at which the format of a file of this name can be recognised."""
    if path.endswith(b".json"):
        return 0
    return 9 if is_sure(path) else 2


def _is_cut_short(path: bytes, file: IO[bytes], size: int) -> bool:
    if path.endswith(b".json"):
        return size <= MAX_PARSED and not _is_json(file.read(MAX_PARSED))
    head = file.read(4 * KIB)
    if head.startswith(_NPY_MAGIC):
        return size < _size_of_npy(head)
    if head.startswith(_HDF5_MAGIC):
        return size < _size_of_hdf5(head)
    if not is_sure(path) and _PICKLE_START.match(head) and _OLD_TORCH not in head[:32]:
        return os.pread(file.fileno(), 1, size - 1) != b"."
    return cuts.is_cut_short(file, size)


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except json.JSONDecodeError as error:
        # A whole value with more after it is a stream, with one value on each line.
        return error.msg == "Extra data"
    except ValueError:
        return False
    except RecursionError:
        return True
    return True


def _size_of_npy(head: bytes) -> int:
    """Returns the smallest file size that the .npy header allows."""
    start = 10 if head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(head[8:start], "little")
    if fields := _NPY_FIELDS.search(head[start:end]):
        shape = map(int, fields[2].replace(b",", b" ").split())
        return end + int(fields[1]) * math.prod(shape)
    return end


def _size_of_hdf5(head: bytes) -> int:
    """Returns the file size that the HDF5 superblock records as its third address."""
    if len(head) < 48:
        return 48
    width_at, first_address = {0: (13, 24), 1: (13, 28)}.get(head[8], (9, 12))
    width = head[width_at]
    at = first_address + 2 * width
    return int.from_bytes(head[at : at + width], "little")
