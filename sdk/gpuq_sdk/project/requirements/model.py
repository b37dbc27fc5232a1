"""What a requirements file asks for, whatever its format."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.project.formats import Format

# Only these files are taken to decide a local project's dependencies, so that a change to its code alone
# builds no new environment.
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "uv.toml")
_PROJECT_LISTS = ("*req*.txt", "*dep*.txt", "*req*.in", "req*/*.txt", "req*/*/*.txt")


@dataclass
class Requirements:
    """A parsed requirements file. Its paths are relative to `root`, and none leads outside it."""

    format: Format
    root: Path
    path: str
    text: str
    needed: dict[str, str] = field(default_factory=dict)
    """The files and folders that must be uploaded with it, each with the line that mentions it."""
    inputs: set[str] = field(default_factory=set)
    """The files whose content decides what is installed."""
    lines: list[str] = field(default_factory=list)
    """The lines of a pip file and of the files that it includes, or of a conda file's pip section."""
    listing: str = ""
    """For any file but a pip list: the list that stands for it, with paths relative to its folder."""
    ready_made: list[str] = field(default_factory=list)
    """The requirements that name a package of an index or a wheel, and no folder or repository."""
    pins: list[str] = field(default_factory=list)
    """The constraints that a lock file or a -c line sets."""
    absolute_paths: dict[str, str] = field(default_factory=dict)
    """The packages that are named by such a path, each with the line that does so."""
    index_options: list[str] = field(default_factory=list)
    """The lines that say where packages come from."""
    python: str = ""
    """The Python versions that the project allows, such as ">=3.12"."""
    extras: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    is_package: bool = False
    """The project of a pyproject.toml is itself to be installed."""
    channels: list[str] = field(default_factory=list)
    conda_specs: list[str] = field(default_factory=list)
    is_export: bool = False
    """`conda env export` has written it, so it has the builds and system libraries of one machine."""
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path) or "."

    def refer_to(self, start: str, reference: str, where: str) -> str:
        """Notes a local file or folder that is named at `where`, relative to the folder `start`."""
        path = posixpath.normpath(posixpath.join(start, reference))
        if not (self.root / path).resolve().is_relative_to(self.root.resolve()):
            raise InvalidArgumentError(
                f"{where}: {reference} is outside the workdir, and would not travel; give a "
                "--workdir that holds it"
            )
        if not (self.root / path).exists():
            raise InvalidArgumentError(
                f"{where}: there is no {reference} in {(self.root / start).resolve()}; check the "
                "path, and that --workdir is the folder that you install from"
            )
        self.needed.setdefault(path, where)
        if (self.root / path).is_file():
            self.inputs.add(path)
        return path

    def refer_to_project(self, start: str, reference: str, where: str) -> str:
        """Like refer_to(), for a wheel, an archive or a project's folder that is to be installed."""
        path = self.refer_to(start, reference, where)
        if (self.root / path).is_dir():
            if not any(
                (self.root / path / name).is_file() for name in ("pyproject.toml", "setup.py")
            ):
                raise InvalidArgumentError(
                    f"{where}: {reference} has neither a pyproject.toml nor a setup.py, so it "
                    "cannot be installed; remove the line, or check --workdir"
                )
            self.depend_on(path, *_PROJECT_FILES, *_PROJECT_LISTS)
        return path

    def check_lock(self, wanted: Iterable[str], packages: Iterable[Any], command: str) -> None:
        """A lock is installed as it stands, so one that is out of date would install the wrong thing."""
        locked: dict[str, list[str]] = {}
        for package in packages:
            locked.setdefault(canonicalize_name(package["name"]), []).append(package.get("version"))
        for each in map(Requirement, wanted):
            versions = locked.get(canonicalize_name(each.name), [])
            fits = (not v or each.specifier.contains(v, prereleases=True) for v in versions)
            if each.marker is None and not any(fits):
                raise InvalidArgumentError(
                    f"{self.path} lacks {each.name}{each.specifier}, which pyproject.toml asks for; "
                    f"run `{command}`"
                )

    def depend_on(self, folder: str, *patterns: str) -> None:
        for pattern in patterns:
            files = (each for each in (self.root / folder).glob(pattern) if each.is_file())
            self.inputs.update(each.relative_to(self.root).as_posix() for each in files)
