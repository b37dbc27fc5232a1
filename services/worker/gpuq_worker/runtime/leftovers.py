"""Deletes what jobs have left in podman or docker: the images that gpuq has pulled, and containers."""

import os
import time
from contextlib import suppress

from gpuq_worker.node.state_folder import Node
from gpuq_worker.runtime.tools import PROBE_SECONDS, ContainerTool, Image, ToolError

UNUSED_SECONDS = 14 * 86400
# Another worker may be about to create a container from an image that it has just found.
SPARED_SECONDS = 3600


class Leftovers:
    """Each pulled image has a file in the state folder, whose time is that of its last use."""

    def __init__(self, node: Node, tool: ContainerTool) -> None:
        self._node, self._tool = node, tool
        self._folder = node.root / "images"

    def note_pull(self, image: Image, job_id: int) -> None:
        self._folder.mkdir(exist_ok=True)
        (self._folder / image.id).write_text(str(job_id))

    def was_pulled_for_another(self, image: Image, job_id: int) -> bool:
        with suppress(FileNotFoundError):
            return (self._folder / image.id).read_text() != str(job_id)
        return False

    def note_use(self, image: Image) -> None:
        with suppress(FileNotFoundError):
            os.utime(self._folder / image.id)

    def clear(self, least_free: int) -> None:
        """The tool refuses to delete an image that a container uses."""
        for file in self._node.left_containers.glob("*"):
            with suppress(ToolError, OSError):
                self._tool.run("rm", "--force", "--volumes", "--", file.name, seconds=PROBE_SECONDS)
                file.unlink()
        with suppress(FileNotFoundError):
            for used_at, file in sorted((f.stat().st_mtime, f) for f in self._folder.iterdir()):
                is_short = self._node.disk_free() < least_free
                if time.time() - used_at > (SPARED_SECONDS if is_short else UNUSED_SECONDS):
                    with suppress(ToolError):
                        if self._tool.find_image(file.name):
                            self._tool.run("rmi", "--", file.name)
                        file.unlink()
