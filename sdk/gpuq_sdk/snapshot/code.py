"""Reads a job's workdir and script as one snapshot, laid out as the job found them."""

from collections.abc import Sequence
from typing import Any

from blake3 import blake3

from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.snapshot import manifest as manifests
from gpuq_sdk.snapshot.manifest import ancestors
from gpuq_sdk.snapshot.reader import ChunkSource, Reader
from gpuq_sdk.v1.job_pb2 import Job
from gpuq_sdk.v1.manifest_pb2 import CODEC_RAW, ENTRY_KIND_FILE, ENTRY_KIND_FOLDER, Entry, Manifest


class _WithInlineFiles:
    """The workdir's objects, and the files that travel in the spec."""

    def __init__(self, workdir: ChunkSource) -> None:
        self._workdir = workdir
        self.inline: dict[str, bytes] = {}

    def get(self, key: str, most: int, upcoming: Sequence[str] = ()) -> bytes | None:
        if key in self.inline:
            return self.inline[key]
        return self._workdir.get(key, most, [each for each in upcoming if each not in self.inline])


def reader_of(job: Job, workdir: ChunkSource, include: Sequence[str] = ()) -> Reader:
    """`job` must have its spec. `workdir` is only read if the job has one."""
    if job.spec.workdir and not job.workdir.id:
        raise NotFoundError(f"the workdir of job {job.id} has not arrived")
    if not (job.spec.workdir or job.spec.HasField("script")):
        raise NotFoundError(
            f"job {job.id} has neither a workdir nor a script; `gpuqctl status {job.id}` shows its command"
        )
    manifest = Reader(job.workdir, workdir).manifest if job.spec.workdir else Manifest()
    source = _WithInlineFiles(workdir)
    if job.spec.HasField("script"):
        _add_script(manifest, source, job)
    return Reader(manifest, source, include)


def _add_script(manifest: Manifest, source: _WithInlineFiles, job: Job) -> None:
    path, content = job.spec.script.name.encode(), job.spec.script.content
    entries = {entry.path: entry for entry in manifest.entries}
    new: dict[str, Any] = {"mode": 0o755, "mtime_ns": job.submitted_at.ToNanoseconds()}
    for folder in ancestors(path):
        if folder not in entries:
            manifest.entries.append(Entry(path=folder, kind=ENTRY_KIND_FOLDER, **new))
    entry = entries[path] if path in entries else manifest.entries.add(path=path, **new)
    entry.kind, entry.size, entry.target = ENTRY_KIND_FILE, len(content), b""
    del entry.pieces[:]
    digest = blake3(content).digest()
    entry.pieces.add(chunk=len(manifest.chunks), size=len(content), hash=digest)
    chunk = manifest.chunks.add(upload_id="spec", hash=digest, size=len(content), codec=CODEC_RAW)
    source.inline[manifests.key_of(chunk)] = content
