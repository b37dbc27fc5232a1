"""The snapshot engine on a dictionary, and files in the formats that it cuts."""

import io
import itertools
import json
import os
import stat
import struct
import zipfile

from gpuq_sdk.snapshot import tree as trees
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.restore import Restore
from gpuq_sdk.snapshot.writer import Writer


def restore(reader, folder, entries=None):
    Restore(reader, folder, reader.entries if entries is None else entries).run()


class Bucket:
    def __init__(self):
        self.objects, self._ids = {}, itertools.count(1)

    def writer(self, *parents, **options):
        self.upload_id = f"{next(self._ids):016x}"
        return Writer(self.upload_id, self, parents, **options)

    def put(self, name, data):
        self.objects[f"{self.upload_id}/{name}"] = data

    def get(self, key, most, upcoming=()):
        return self.objects.get(key)

    def store(self, folder, *parents, **options):
        root = os.fsencode(folder)
        with self.writer(*parents, **options) as writer:
            trees.write(root, trees.scan(root), writer)
            return writer.finish()

    def restore(self, stored, folder):
        folder.mkdir()
        restore(Reader(stored.snapshot, self), folder)
        return folder


def describe(folder):
    """All that a snapshot promises to keep, read without the engine's help."""
    found, root = {}, os.fsencode(folder)
    for parent, folders, files in os.walk(root):
        for path in (os.path.join(parent, name) for name in folders + files):
            about, key = os.lstat(path), os.path.relpath(path, root)
            if stat.S_ISLNK(about.st_mode):
                found[key] = os.readlink(path)
            elif stat.S_ISDIR(about.st_mode):
                found[key] = (about.st_mode, about.st_mtime // 1)
            else:
                with open(path, "rb") as file:
                    found[key] = (about.st_mode, about.st_mtime // 1, file.read())
    return found


def safetensors(tensors, note=""):
    header, offset = {"__metadata__": {"note": note}}, 0
    for name, data in tensors.items():
        header[name] = {
            "dtype": "U8",
            "shape": [len(data)],
            "data_offsets": [offset, offset + len(data)],
        }
        offset += len(data)
    text = json.dumps(header).encode()
    return b"".join([struct.pack("<Q", len(text)), text, *tensors.values()])


def torch_zip(tensors, note=""):
    """The layout of torch.save: a pickle, then each tensor as an uncompressed member."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", f"{list(tensors)}{note}")
        for index, data in enumerate(tensors.values()):
            archive.writestr(f"archive/data/{index}", data)
    return buffer.getvalue()
