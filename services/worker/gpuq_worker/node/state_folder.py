"""The state folder, which a node's workers share."""

import fcntl
import glob
import os
import secrets
import shutil
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import psutil

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import StateError
from gpuq_sdk.files import remove_tree, try_lock, write_private

FORMAT = "1"
DISK_RESERVE = 16 * MIB
"""With less than this free, the disk counts as full."""
KEPT = "kept"
"""The file that marks a failed attempt's folder as kept."""
UNSTORED = "unstored"
"""That file's name while the folder has files that are nowhere else, so that it is never evicted."""


class Node:
    """The state folder of this machine. Several workers may open it at once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.cache, self.trash = root / "cache", root / "trash"
        self.left_containers = root / "left-containers"
        """Names the containers that could not be removed, since their daemon was down."""
        self.run_dir = root
        """Holds the folders of the jobs that run, and the keepers' locks."""
        self.locks: list[int] = []
        """The descriptors of the locks that this process holds for the rest of its life."""
        root.mkdir(parents=True, exist_ok=True, mode=0o700)
        if (found := self._create_once("format", FORMAT)) != FORMAT:
            raise StateError(
                f"{root} has format {found}, and this release reads format {FORMAT}; upgrade "
                "gpuqctl, or give another --state-dir"
            )
        for folder in (self.jobs, self.cache, self.trash, root / "locks", root / "workers"):
            folder.mkdir(exist_ok=True)
        self.id = self._create_once("id", secrets.token_hex(8))
        self.boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    @property
    def jobs(self) -> Path:
        return self.run_dir / "jobs"

    def run_jobs_in(self, home: Path, cluster: bytes) -> None:
        """Runs jobs under `home` if the state folder lies there, so their paths lack the node's
        name.

        Trainers record absolute paths, which then hold on every node with the same home. Workers
        can share `home` only if their keepers can signal each other and they serve one cluster. So
        the first worker claims it for its machine and cluster, until all such workers have exited.
        Any other worker, as with a home mounted over the network, uses its state folder.
        """
        if not self.root.is_relative_to(home) or self.root.stat().st_dev != home.stat().st_dev:
            return
        claim = f"{self.boot_id} {os.readlink('/proc/self/ns/pid')} {sha256(cluster).hexdigest()}"
        for folder in (home / "jobs", home / "locks"):
            folder.mkdir(exist_ok=True, mode=0o700)
        file = home / "jobs" / "claim"
        with (home / "jobs" / "claim.lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if (unclaimed := try_lock(file)) is not None:
                os.close(unclaimed)
                file.write_text(claim)
            if file.read_text() == claim and (lock := try_lock(file, shared=True)) is not None:
                self.locks.append(lock)
                self.run_dir = home

    @property
    def dismissal(self) -> Path:
        """A file that tells the supervisor that an admin has removed the node."""
        return self.root / "dismissed"

    def worker_dir(self, name: str) -> Path:
        return self.root / "workers" / name

    def disk_free(self) -> int:
        return shutil.disk_usage(self.root).free

    def empty_trash(self) -> None:
        for path in self.trash.iterdir():
            # Another worker may be deleting it too; the next round retries.
            with suppress(OSError):
                remove_tree(path)

    def delete_kept_folders(self, free: int) -> None:
        """Deletes the files that any worker keeps of failed jobs, until so many bytes are free."""
        markers = glob.glob(f"workers/*/attempts/*/{KEPT}", root_dir=self.root)
        for marker in (self.root / name for name in markers):
            if self.disk_free() < free:
                with suppress(
                    OSError
                ):  # Its worker notices that the marker has gone, and does the rest.
                    marker.unlink()
                    remove_tree(marker.with_name("work"))

    def _create_once(self, name: str, proposal: str) -> str:
        """Returns a file's content. If the file is missing, the first worker's `proposal` fills it."""
        file = self.root / name
        if not file.exists():
            draft = self.root / f".{name}-{secrets.token_hex(4)}"
            write_private(draft, proposal)
            with suppress(FileExistsError):
                os.link(draft, file)
            draft.unlink()
        return file.read_text().strip()


def ram_bytes() -> int:
    """The machine's memory, or its container's limit."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            base, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            if controllers in ("", "memory"):
                for group in (Path(path), *Path(path).parents):
                    with suppress(OSError, ValueError):
                        limits.append(
                            int(Path(f"/sys/fs/cgroup/{base}/{group}/{name}").read_text())
                        )
    return min(limits)
