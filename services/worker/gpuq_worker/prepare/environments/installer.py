"""Runs uv, pip and the conda installer for a job: under the keeper, and with the job's variables."""

import ast
import errno
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from uv import find_uv_bin

from gpuq_host import in_place
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_worker.keeper.clock import now
from gpuq_worker.prepare import launch
from gpuq_worker.prepare.environments import builds
from gpuq_worker.prepare.site import JobLog
from gpuq_worker.prepare.workspace import RunCommand, Setting, Workspace
from gpuq_worker.runtime.process import Command

FAILED = "its requirements could not be installed; the log has the installer's output"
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

    def __init__(
        self,
        workspace: Workspace,
        setting: Setting,
        found: Requirements,
        run: RunCommand,
        downloads: Path,
    ) -> None:
        self._workspace = workspace
        self._setting = setting
        self._found = found
        self._run = run
        self.downloads = downloads
        self.variables = launch.variables(workspace, setting)
        self._alive: Callable[[], None] = workspace.remote.check
        self._writable = [downloads]
        self._link_mode = "copy"
        self._is_cache_trusted = True
        self.settings = builds.settings_hash(workspace, setting.inherited)
        self.build_path: list[str] = []
        """As in Contents."""
        self.printed = b""
        """The end of the last command's output."""

    def building_in(self, prefix: Path, alive: Callable[[], None]) -> Self:
        """An installer that may also write to `prefix`, and calls `alive` often while it runs."""
        builder = copy(self)
        builder._alive = alive
        builder._writable = [self.downloads, prefix]
        builder._link_mode = "hardlink"  # See sharing.py.
        return builder

    def activate(self, prefix: Path, variables: Mapping[str, str]) -> None:
        """Builds then use the environment's own compilers and tools."""
        own = launch.variables(self._workspace, self._setting)
        path = os.pathsep.join([str(prefix / "bin"), own["PATH"]])
        self.variables = {**own, **variables, **self._workspace.spec.env, "PATH": path}

    def distrust_cache(self) -> None:
        self._is_cache_trusted = False
        self._workspace.resources.cache.spoil(self.downloads)

    @cached_property
    def uv_cache(self) -> Path:
        find = partial(builds.uv_cache, self.downloads, self.settings)
        return self._workspace.cell.call(find, [self.downloads])

    def write_list(self, name: str, lines: Iterable[str]) -> Path:
        (file := self._workspace.folder / f"{name}.txt").write_text("\n".join(lines))
        return file

    def at_first_versions(self, install: Callable[[list[str]], bool]) -> None:
        """Installs the versions that the submit's first attempt had, or chooses them if this is that."""
        if not install(self._workspace.launch.versions.splitlines()):
            raise self.failure(FAILED)

    def failure(self, message: str) -> GpuqError:
        """Requirements that have been installed once are valid, so then the node is the cause."""
        if not self._workspace.launch.versions:
            return InstallError(message)
        what = "the versions of the submit's first attempt (the log has the installer's output)"
        return self._workspace.not_as_agreed(what, "--requirements")

    def constraints(self, versions: list[str]) -> list[str | Path]:
        """The arguments that hold pip or uv to these versions."""
        if not (pinned := [line for line in versions if "==" in line and " " not in line]):
            return []
        return ["-c", self.write_list("versions", pinned)]

    @property
    def chosen(self) -> list[str]:
        """The arguments with which uv takes the job's extras and groups from a lock file."""
        found = self._found
        return [*(f"--extra={n}" for n in found.extras), *(f"--group={n}" for n in found.groups)]

    def uv(self, *arguments: str | Path, project_environment: Path | None = None) -> bool:
        settings = self._pip_settings
        # An index that the requirements name overrides the node's, as it does for pip.
        names_index = any(e.startswith(("-i", "--index-url")) for e in self._found.index_options)
        variables = {
            variable: separator.join(settings[name].split())
            for name, (variable, separator) in _PIP_SETTINGS.items()
            if name in settings and not (name == "index-url" and names_index)
        }
        if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            arguments += ("--no-index",) if "install" in arguments or "sync" in arguments else ()
        flags = ["--no-progress", "--no-python-downloads", "--color=never"]
        flags += [] if self._is_cache_trusted else ["--no-cache"]
        ours = {"UV_CACHE_DIR": str(self.uv_cache), "UV_LINK_MODE": self._link_mode}
        if self.build_path:
            ours |= {"PYTHONPATH": os.pathsep.join(self.build_path), "PYTHONDONTWRITEBYTECODE": "1"}
        if project_environment is not None:
            ours["UV_PROJECT_ENVIRONMENT"] = str(project_environment)
        return self.run([find_uv_bin(), *flags, *arguments], variables | self.variables | ours)

    def pip(self, python: str | Path, *arguments: str | Path, folder: str) -> bool:
        """`folder` is where it runs, relative to the job's."""
        flags = [f"--cache-dir={self.downloads}/pip-{self.settings}", "--no-input"]
        # gpuq's own pip may be too new for an old Python, or for what an old list asks.
        script = '"$0" -c "import pip" 2> /dev/null || "$0" -m ensurepip > /dev/null 2>&1'
        has_pip = self.run(["sh", "-c", script, python], self.variables)
        pip = [python, "-m", "pip"] if has_pip else [*OWN_PYTHON, "pip", f"--python={python}"]
        command: list[str | Path] = ["env", "-C", folder, *pip, *flags, *arguments]
        return self.run(command, self.variables | {"PIP_DISABLE_PIP_VERSION_CHECK": "1"})

    def run(self, arguments: Sequence[str | Path], variables: Mapping[str, str]) -> bool:
        """Whether the command succeeded. While it fails for want of an index, it is run again."""
        # The scratch folder is in the attempt's, since /tmp may be too small.
        (scratch := self._workspace.cell.tmp).mkdir(exist_ok=True)
        command = Command(
            [str(each) for each in arguments],
            {**variables, "TMPDIR": str(scratch)},
            self._setting.runtime,
            writable=self._writable,
            may_be_entered=self._setting.may_be_entered,
        )
        install = partial(self._run, command, self._alive)
        log = self._workspace.log
        start = log.path.stat().st_size
        has_succeeded = until_reachable(log, "a package index", install, self._alive)
        self.printed = log.tail(start)
        return has_succeeded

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
    log: JobLog, server: str, download: Callable[[], bool], alive: Callable[[], None]
) -> bool:
    """Returns whether a download succeeded. It is repeated while its log says that `server` is away."""
    pause = 1
    give_up_at = None
    while True:
        start = log.path.stat().st_size
        if download():
            return True
        printed = log.tail(start)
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
        log.say(f"{server} cannot be reached; trying again in {pause}s")
        for _ in range(10 * pause):
            time.sleep(0.1)
            alive()
        pause = min(2 * pause, MAX_PAUSE)
