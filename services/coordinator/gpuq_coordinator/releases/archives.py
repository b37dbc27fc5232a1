"""Names the archives of this release, builds each when it is first needed, and reads it out."""

import asyncio
import hashlib
import logging
import shlex
import sys
from collections.abc import AsyncIterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpuq_coordinator.releases import base, code
from gpuq_host.commands import run_command
from gpuq_sdk.contract.machines import install
from gpuq_sdk.contract.units import KIB
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.join import cache_folder

log = logging.getLogger(__name__)

BUILD_SECONDS = 900
PART = 256 * KIB


class Names(NamedTuple):
    """The folders that the two archives unpack to."""

    base: str
    code: str


class Archives:
    """The code is read at the start, since the installed files may change while this process runs."""

    def __init__(self) -> None:
        self._files = code.own_files()
        self._versions = base.installed_versions()
        self._script = Path(__file__).with_name("install.sh").read_text()
        self._folder = cache_folder() / "releases"
        self._builds: dict[str, asyncio.Task[str]] = {}
        self._packed: dict[str, bytes] = {}

    def names(self, machine: str) -> Names:
        if machine not in base.PLATFORMS:
            raise InvalidArgumentError(f"gpuq has builds only for {' and '.join(base.PLATFORMS)}")
        recipe = _digest(repr((base.RECIPE, base.PYTHON, machine, self._versions)))
        return Names(f"base-{recipe}", f"code-{_digest(recipe + self._code_digest)}")

    def script(self, url: str, pin: str) -> str:
        """The install script. It fetches the archives from below `url`."""
        settings = {"url": url, "glibc": base.GLIBC}
        for machine in base.PLATFORMS:
            settings[f"base_{machine}"], settings[f"code_{machine}"] = self.names(machine)
        lines = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
        lines.append(f'from_cluster() {{ {shlex.join(install.curl(pin))} "$@"; }}')
        return self._script.replace("# SETTINGS", "\n".join(lines))

    async def prepare(self, machine: str) -> Path:
        """Returns the base's archive. A build goes on if its caller gives up."""
        archive = self._folder / f"{self.names(machine).base}.tar.gz"
        if not archive.exists():
            if machine not in self._builds or self._builds[machine].done():
                self._builds[machine] = asyncio.create_task(self._build(machine, archive))
            if cause := await asyncio.shield(self._builds[machine]):
                raise StateError(
                    f"the coordinator could not build gpuq for {machine} nodes ({cause}); it "
                    f"needs to reach conda-forge and PyPI, and to write in {self._folder}"
                )
        return archive

    async def read(self, machine: str, is_base: bool) -> AsyncIterator[bytes]:
        if is_base:
            with (await self.prepare(machine)).open("rb") as file:
                while data := await asyncio.to_thread(file.read, PART):
                    yield data
            return
        names = self.names(machine)
        if machine not in self._packed:
            packed = await asyncio.to_thread(code.pack, self._files, names.code, names.base)
            self._packed[machine] = packed
        yield self._packed[machine]

    @cached_property
    def _code_digest(self) -> str:
        return _digest(repr(self._files))

    async def _build(self, machine: str, archive: Path) -> str:
        """Returns why it failed, or ""."""
        log.info("building gpuq for %s nodes, in %s", machine, archive)
        command = [sys.executable, "-P", "-m", base.__name__, machine, str(archive)]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            async with asyncio.timeout(BUILD_SECONDS):
                done = await run_command([*command, *self._versions])
        except OSError as error:
            return error.strerror or "it took too long"
        return (done.stdout.strip() or "the build failed") if done.returncode else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
