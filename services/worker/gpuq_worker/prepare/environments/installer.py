"""Runs uv, pip and the conda installer for a job: under the keeper, and with the job's variables."""

import ast
import errno
import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from uv import find_uv_bin

from gpuq_host import in_place
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.errors import GpuqError
from gpuq_worker.keeper.clock import now
from gpuq_worker.prepare import launch
from gpuq_worker.prepare.workspace import RunCommand, Workspace
from gpuq_worker.runtime.process import Command

INDEX_RETRY_SECONDS = 300
MAX_PAUSE = 30
OWN_PYTHON = [*in_place.PYTHON, "-m"]
_INDEX_AWAY = re.compile(
    rb"error sending request|Request failed after|dns error|Could not resolve host"
    rb"|[Cc]onnection (refused|reset|closed)|operation timed out|network timeout|Read timed out"
    rb"|HTTP status server error|429 Too Many|Temporary failure in name resolution"
    # These are the words of podman and docker.
    rb"|i/o timeout|handshake timeout|Client.Timeout|unexpected EOF|server misbehaving|toomanyrequests"
    rb"|network is unreachable|no route to host|50[0-4] \(?(Internal|Bad Gateway|Service|Gateway)"
)
# These are the pip settings that uv ignores, each with uv's own variable and its separator.
_PIP_SETTINGS = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "constraint": ("UV_CONSTRAINT", " "),
    "cert": ("SSL_CERT_FILE", " "),
}


class InstallError(GpuqError):
    """The job's requirements could not be installed."""


class IndexAwayError(InstallError):
    """A package index stayed out of reach. That may be this node's trouble, and not the job's."""


class Installer:
    """Each method returns whether its command succeeded. The command's output goes to the job's log."""

    def __init__(self, workspace: Workspace, run: RunCommand, downloads: Path) -> None:
        self._workspace, self._run, self.downloads = workspace, run, downloads
        self.variables = launch.variables(workspace)
        self.alive: Callable[[], None] = workspace.remote.check
        """Called often while a command runs."""
        self.writable = [downloads]
        self.names_own_index = False
        """The requirements name their index, which then overrides the node's, as it does for pip."""

    def uv(self, *arguments: str | Path, project_environment: Path | None = None) -> bool:
        settings = self._pip_settings
        variables = {
            variable: separator.join(settings[name].split())
            for name, (variable, separator) in _PIP_SETTINGS.items()
            if name in settings and not (name == "index-url" and self.names_own_index)
        }
        if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            arguments += ("--no-index",) if "install" in arguments or "sync" in arguments else ()
        flags = ["--no-progress", "--no-python-downloads", "--color=never"]
        # uv must copy files, since a job that runs as root could alter the cache through a hard
        # link.
        ours = {"UV_CACHE_DIR": str(self.downloads / "uv"), "UV_LINK_MODE": "copy"}
        if project_environment is not None:
            ours["UV_PROJECT_ENVIRONMENT"] = str(project_environment)
        return self.run([find_uv_bin(), *flags, *arguments], variables | self.variables | ours)

    def pip(self, python: str | Path, *arguments: str | Path, folder: str) -> bool:
        """`folder` is where it runs, relative to the job's."""
        flags = [f"--python={python}", f"--cache-dir={self.downloads}/pip", "--no-input"]
        command: list[str | Path] = ["env", "-C", folder, *OWN_PYTHON, "pip", *flags, *arguments]
        return self.run(command, self.variables | {"PIP_DISABLE_PIP_VERSION_CHECK": "1"})

    def run(self, arguments: Sequence[str | Path], variables: Mapping[str, str]) -> bool:
        """Whether the command succeeded. While it fails for want of an index, it is run again."""
        variables = {**variables, "TMPDIR": str(self.scratch)}
        command = Command([str(each) for each in arguments], variables, writable=self.writable)
        return until_reachable(
            self._workspace, "a package index", lambda: self._run(command, self.alive), self.alive
        )

    @cached_property
    def scratch(self) -> Path:
        """The installers' TMPDIR. It is in the attempt's folder, since /tmp may be too small."""
        (folder := self._workspace.cell.tmp).mkdir(exist_ok=True)
        return folder

    @cached_property
    def _pip_settings(self) -> dict[str, str]:
        """What pip would use here, from its configuration files and PIP_ variables."""
        command = [*OWN_PYTHON, "pip", "config", "list"]
        try:
            listed = os.fsdecode(self._workspace.cell.run(command, self.variables))
        except subprocess.SubprocessError:
            return {}
        entries = dict(line.split("=", 1) for line in listed.splitlines() if "=" in line)
        return {
            name.removeprefix(section): ast.literal_eval(value)
            for section in ("global.", "install.", ":env:.")
            for name, value in entries.items()
            if name.startswith(section)
        }


def until_reachable(
    workspace: Workspace, server: str, download: Callable[[], bool], alive: Callable[[], None]
) -> bool:
    """Returns whether a download succeeded. It is repeated while its log says that `server` is away."""
    pause, give_up_at = 1, None
    while True:
        start = workspace.log.stat().st_size
        if download():
            return True
        printed = workspace.end_of_log(start)
        if b"no space left on device" in printed.lower():
            raise OSError(errno.ENOSPC, "its environment does not fit")
        if not _INDEX_AWAY.search(printed) or b"certificate" in printed:
            return False
        give_up_at = give_up_at or now() + INDEX_RETRY_SECONDS
        if now() > give_up_at:
            raise IndexAwayError(
                f"{server} could not be reached for {format_duration(INDEX_RETRY_SECONDS)}; "
                "the log has the installer's output"
            )
        workspace.say(f"{server} cannot be reached; trying again in {pause}s")
        for _ in range(pause):
            workspace.remote.stop.wait(1)
            alive()
        pause = min(2 * pause, MAX_PAUSE)
