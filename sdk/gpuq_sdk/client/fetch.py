"""Brings jobs' outputs from the store into a folder or an archive."""

import os
import stat
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from gpuq_sdk.client.fetch_record import FetchRecord, remove_old_records
from gpuq_sdk.contract.checkpoints import WHAT_IS_KEPT, find_checkpoint, private_to
from gpuq_sdk.contract.units import format_ids, plural
from gpuq_sdk.errors import (
    AlreadyExistsError,
    DamagedError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
)
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot import archive, code, restore
from gpuq_sdk.snapshot.direct import NodeSource
from gpuq_sdk.snapshot.local import LocalPieces
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.remote import Remote, end_download
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.transport.tunnels import Tunnel
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FOLDER, ENTRY_KIND_SYMLINK, Entry
from gpuq_sdk.v1.snapshot_service_pb2 import Scope

STORE_RETRY_SECONDS = 20
ARCHIVES = (".tar.gz", ".tgz", ".tar")
OTHER_ARCHIVES = (".zip", ".7z", ".tar.xz", ".tar.bz2", ".tar.zst")


@dataclass(frozen=True)
class Choice:
    """What to bring of a job. By default that is its result, or else its newest checkpoint."""

    include: Sequence[str] = ()
    checkpoint: int | None = None
    code: bool = False

    def __post_init__(self) -> None:
        if self.code and self.checkpoint is not None:
            raise InvalidArgumentError("give --code or --checkpoint, not both")

    def candidates(self, job: pb.Job) -> list[pb.Snapshot]:
        """The snapshots that will do, best first."""
        if job.redacted and (self.code or not job.shared):
            raise PermissionDeniedError(private_to(job.id, job.user, is_shared=job.shared))
        if self.code:
            return [job.workdir]
        if self.checkpoint is not None:
            numbered = [*job.checkpoints, *job.spare_results]
            return [find_checkpoint(job.id, numbered, self.checkpoint)]
        if job.HasField("finished_at") and job.HasField("result"):
            return [job.result]
        if job.state == pb.JOB_STATE_COMPLETED:
            return []
        return [checkpoint for checkpoint in job.checkpoints if not checkpoint.damaged]

    def ranks_on_nodes(self, job: pb.Job) -> Sequence[int]:
        """The ranks whose files must come from their nodes, since they could not be stored."""
        is_wanted = job.result_is_unstored and not self.code and self.checkpoint is None
        return job.unstored_ranks if is_wanted else ()

    def has_any(self, job: pb.Job) -> bool:
        return bool(self.candidates(job) or self.ranks_on_nodes(job))


@dataclass
class Fetch:
    """One fetch of one or several jobs. It changes no local file if any is in the way."""

    connection: Connection
    choice: Choice
    force: bool
    note: Callable[[str], None]
    progress: Callable[[str, int, int], None]

    def sizes(self, job_id: int) -> dict[str, int]:
        with ExitStack() as transfers:
            job = self._pin(job_id, transfers)
            if not self.choice.has_any(job):
                raise _nothing_saved([job])
            found = _open_all(self.connection, transfers, {"": job}, self.choice, lambda note: None)
        return {
            os.path.join(folder, os.fsdecode(entry.path)): entry.size
            for folder, output in found.items()
            for entry in output.reader.entries
            if entry.kind != ENTRY_KIND_FOLDER
        }

    def run(self, job_ids: dict[str, int], destination: Path) -> list[int]:
        """The ids are keyed by the subfolder that each job goes to. Returns those brought."""
        with ExitStack() as pins:
            jobs = {folder: self._pin(job_id, pins) for folder, job_id in job_ids.items()}
            return self._run(jobs, destination.expanduser())

    def _pin(self, job_id: int, pins: ExitStack) -> pb.Job:
        """Returns the job. If it is unfinished, its checkpoints stay until `pins` is closed."""
        request = api.GetJobRequest(job_id=job_id, download_id=os.urandom(8).hex())
        job = self.connection.call(lambda to: to.jobs.GetJob, request).job
        if job.checkpoints and not job.HasField("finished_at"):
            pins.callback(end_download, self.connection, request.download_id)
        return job

    def _run(self, jobs: dict[str, pb.Job], destination: Path) -> list[int]:
        if str(destination) == "-" or destination.name.endswith(OTHER_ARCHIVES):
            raise InvalidArgumentError(
                f"cannot write {destination}; give a folder, or a .tar.gz or .tar file"
            )
        private = [job.id for job in jobs.values() if job.redacted and not job.shared]
        if 0 < len(private) < len(jobs):
            self.note(f"passing over {format_ids(private)}, which other users have not shared")
            jobs = {folder: job for folder, job in jobs.items() if job.id not in private}
        saved = {folder: job for folder, job in jobs.items() if self.choice.has_any(job)}
        empty = [job for folder, job in jobs.items() if folder not in saved]
        if not saved:
            raise _nothing_saved(empty)
        if empty:
            self.note(str(_nothing_saved(empty)))
        on_nodes = [job.id for job in saved.values() if self.choice.ranks_on_nodes(job)]
        unfinished = (job.id for job in saved.values() if job.state != pb.JOB_STATE_COMPLETED)
        partial = sorted(set(unfinished).difference(on_nodes))
        if partial and not (self.choice.code or self.choice.checkpoint):
            self.note(
                f"{format_ids(partial)} did not complete, or not yet; this is the last that was saved"
            )
        if on_nodes:
            self.note(
                f"the files of {format_ids(on_nodes)} are not all stored, so they come from the node"
            )
        with ExitStack() as transfers:
            found = _open_all(self.connection, transfers, saved, self.choice, self.note)
            readers = {folder: each.reader for folder, each in found.items() if each.reader.entries}
            if not readers:
                raise NotFoundError(
                    f"no file matches {' or '.join(self.choice.include)}; `gpuqctl fetch --list` names them"
                )
            for reader in readers.values():
                self._note_clashes(reader)
            if destination.name.endswith(ARCHIVES):
                self._into_archive(readers, destination)
            else:
                # Every conflict is found before anything is written.
                plans = {f: self._plan(found[f], destination / f) for f in readers}
                for folder in readers:
                    self._bring(found[folder], plans[folder], destination / folder)
                remove_old_records()
        if on_nodes and not self.choice.include:
            ids = [api.IdRange(first=job_id) for job_id in on_nodes]
            request = api.UpdateJobsRequest(selector=api.Selector(ids=ids), fetched=True)
            self.connection.call(lambda to: to.jobs.UpdateJobs, request)
        return list(dict.fromkeys(found[folder].job.id for folder in readers))

    def _note_clashes(self, reader: Reader) -> None:
        renamed = next((e for e in reader.entries if e.home and e.home != e.path), None)
        if renamed is not None:
            home = os.fsdecode(renamed.home)
            path = os.fsdecode(renamed.path)
            self.note(f"output/ has a {home} too, so the job's own {home} is fetched as {path}")

    def _bring(self, output: "_Output", plan: list[Entry], folder: Path) -> None:
        while True:
            try:
                return self._into_folder(output, plan, folder)
            except DamagedError as damage:
                output.fall_back(damage)
                plan = self._plan(output, folder)

    def _plan(self, output: "_Output", folder: Path) -> list[Entry]:
        """The entries to write: all but the files that are there already.

        A file that differs is replaced only if an earlier fetch of this job wrote it as it is, and
        did not ask for another save.
        """
        if folder.exists() and not folder.is_dir():
            raise AlreadyExistsError(
                f"{folder} is a file; give a folder, or a name like out.tar.gz"
            )
        plan = []
        differing = []
        replaced = set()
        record = FetchRecord(output.job, self.choice.code, folder)
        earlier = record.entries
        if self._of_another_save(output, record, folder) and not self.force:
            held = f"checkpoint {record.checkpoint}" if record.checkpoint else "the latest files"
            raise AlreadyExistsError(
                f"{folder} holds {held} of job {output.job.id}, which may be stored no longer; choose "
                "another -o, or add --force to replace that. Nothing was changed"
            )
        for entry in output.reader.entries:
            path = os.path.join(os.fsencode(folder), entry.path)
            if os.path.dirname(entry.path) in replaced or not os.path.lexists(path):
                replaced.add(entry.path)
            elif not _same(entry, path):
                if not (entry.path in earlier and _same(earlier[entry.path], path)):
                    differing.append(os.fsdecode(path))
                replaced.add(entry.path)
            elif entry.kind != ENTRY_KIND_FOLDER:
                continue
            plan.append(entry)
        if differing and not self.force:
            more = f" (as do {plural(len(differing) - 1, 'other')})" if len(differing) > 1 else ""
            raise AlreadyExistsError(
                f"{differing[0]} exists and differs{more}; add --force to overwrite, or choose "
                "another -o. Nothing was changed"
            )
        return plan

    def _of_another_save(self, output: "_Output", record: FetchRecord, folder: Path) -> list[bytes]:
        """The files that a fetch of another save has left in the folder, and that this one lacks."""
        if record.checkpoint == (self.choice.checkpoint or 0):
            return []
        own = {entry.path: entry for entry in output.reader.manifest.entries}
        return [
            path
            for name, entry in record.entries.items()
            if _same(entry, path := os.path.join(os.fsencode(folder), name))
            and not (name in own and _same(own[name], path))
        ]

    def _into_folder(self, output: "_Output", plan: list[Entry], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        record = FetchRecord(output.job, self.choice.code, folder)
        local = LocalPieces.wanted_by(plan)
        local.add(os.fsencode(folder), record.entries.values())
        advance = self._meter(f"job {output.job.id}", plan)
        with tempfile.TemporaryDirectory(prefix=".gpuq-fetch-", dir=os.fsdecode(folder)) as partial:
            restore.Restore(output.reader, Path(partial), plan, advance, local).run()
            moved = set()
            for entry in plan:
                source = os.path.join(os.fsencode(partial), entry.path)
                target = os.path.join(os.fsencode(folder), entry.path)
                if os.path.dirname(entry.path) in moved:
                    moved.add(entry.path)
                elif not (entry.kind == ENTRY_KIND_FOLDER and _same(entry, target)):
                    if entry.kind == ENTRY_KIND_FOLDER or os.path.isdir(target):
                        remove_tree(target)
                    os.replace(source, target)
                    moved.add(entry.path)
        for path in self._of_another_save(output, record, folder):
            os.unlink(path)
            with suppress(OSError):  # It ends at the first folder that is not empty.
                os.removedirs(os.path.dirname(path))
        record.add(plan, self.choice.checkpoint or 0)

    def _into_archive(self, readers: dict[str, Reader], file: Path) -> None:
        if os.path.lexists(file) and not self.force:
            raise AlreadyExistsError(f"{file} exists; add --force to overwrite it")
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f".{file.name}.{os.getpid()}")
        entries = [entry for reader in readers.values() for entry in reader.entries]
        parts = [(folder.encode(), reader) for folder, reader in readers.items()]
        advance = self._meter(file.name, entries)
        try:
            with partial.open("wb") as stream:
                archive.write_tar(parts, stream, file.suffix != ".tar", advance)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

    def _meter(self, label: str, entries: list[Entry]) -> Callable[[int], None]:
        done = 0
        total = sum(entry.size for entry in entries)

        def advance(count: int) -> None:
            nonlocal done
            self.progress(label, done := done + count, total)

        return advance


def _open_all(
    connection: Connection,
    transfers: ExitStack,
    jobs: dict[str, pb.Job],
    choice: Choice,
    note: Callable[[str], None],
) -> dict[str, "_Output"]:
    """The jobs' outputs, by the subfolder that each goes to."""
    remote = transfers.enter_context(Remote(connection, STORE_RETRY_SECONDS))
    found = {}
    for folder, job in jobs.items():
        ranks = choice.ranks_on_nodes(job)
        has_peers = bool(ranks and job.attempts[-1].peers)
        if choice.candidates(job) and (has_peers or not ranks):
            found[folder] = _Output(remote, job, choice, note)
        for rank in ranks:
            first = api.OpenTunnelRequest(job_id=job.id, rank=rank, files=True)
            tunnel = Tunnel(connection, lambda to: to.jobs.OpenTunnel, first)
            transfers.callback(tunnel.finish)
            tunnel.start()
            stream = transfers.enter_context(tunnel.socket.makefile("rwb"))
            if not stream.peek(1) and tunnel.error:
                raise tunnel.error
            place = os.path.join(folder, f"on-rank-{rank}") if has_peers else folder
            found[place] = _Output(remote, job, choice, note, NodeSource(stream))
    return found


class _Output:
    """Reads a job's best snapshot. If that is a damaged checkpoint, it falls back to the one before."""

    def __init__(
        self,
        remote: Remote,
        job: pb.Job,
        choice: Choice,
        note: Callable[[str], None],
        node: NodeSource | None = None,
    ) -> None:
        """With `node`, it reads what that has instead."""
        self.job = job
        self._remote = remote
        self._note = note
        self._choice = choice
        self._untried = [] if node else choice.candidates(job)
        if node is None:
            self._open_next()
        else:
            self.reader = Reader(node.manifest, node, self._choice.include)

    def fall_back(self, damage: DamagedError) -> None:
        if not self._untried:
            raise DamagedError(f"the output of job {self.job.id} is damaged: {damage}") from None
        self._note(f"a checkpoint of job {self.job.id} is damaged; fetching the one before it")
        self._open_next()

    def _open_next(self) -> None:
        snapshot = self._untried.pop(0)
        source = self._remote.download(Scope(job_id=self.job.id), snapshot.id)
        try:
            if self._choice.code:
                self.reader = code.reader_of(self.job, source, self._choice.include)
            else:
                self.reader = Reader(snapshot, source, self._choice.include)
        except DamagedError as damage:
            self.fall_back(damage)


def _nothing_saved(jobs: list[pb.Job]) -> NotFoundError:
    if not any(job.attempts for job in jobs):
        return NotFoundError(
            f"nothing saved by {format_ids([job.id for job in jobs])}, which never started"
        )
    yet = "" if all(job.HasField("finished_at") for job in jobs) else " yet"
    why = next((text for job in jobs for text in job.notes), WHAT_IS_KEPT)
    return NotFoundError(f"nothing saved{yet} by {format_ids([job.id for job in jobs])}; {why}")


def _same(entry: Entry, path: bytes) -> bool:
    try:
        found = os.lstat(path)
    except FileNotFoundError:
        return False
    if entry.kind == ENTRY_KIND_FOLDER:
        return stat.S_ISDIR(found.st_mode)
    if entry.kind == ENTRY_KIND_SYMLINK:
        return stat.S_ISLNK(found.st_mode) and os.readlink(path) == entry.target
    return stat.S_ISREG(found.st_mode) and restore.has_content(path, entry)
