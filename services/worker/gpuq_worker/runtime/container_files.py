"""Lists and copies what has been written in a container, outside the folders that it shares."""

import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from gpuq_worker.runtime.tools import ContainerTool


@dataclass(frozen=True)
class ContainerFiles:
    """Its methods block, and need the container to be stopped."""

    tool: ContainerTool
    name: str
    job_link: Path
    """The link through which the container mounts the job's folder."""

    def changes(self) -> dict[str, bool]:
        """The paths that were added or changed, each with whether it is new."""
        lines = self.tool.run("diff", self.name).splitlines()
        return {line[2:]: line[0] == "A" for line in lines if line.startswith(("A /", "C /"))}

    def point_at(self, job_folder: Path) -> None:
        """The tool follows the link at each start, and docker also does for each copy."""
        self.job_link.unlink(missing_ok=True)
        self.job_link.symlink_to(job_folder)

    def copy(self, path: str, folder: Path, *, is_new: bool) -> bool:
        """Copies a file, or a new folder's files, into `folder`. Returns whether there were any."""
        command = [self.tool.program, "cp", f"{self.name}:{path}", "-"]
        has_files = False
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as copier:
            try:
                with tarfile.open(fileobj=copier.stdout, mode="r|") as archive:
                    for member in archive:
                        if member.isdir() and not is_new:
                            break
                        if member.isreg() and member.size:
                            archive.extract(member, folder, filter="data")
                            has_files = True
            finally:
                copier.kill()
        return has_files
