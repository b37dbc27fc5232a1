"""What a built environment holds, as the installers have recorded it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

CONDA = "conda "
"""Starts the line of a conda package in a list of versions."""
CHECKOUT = "checkout "
"""Starts the line of a repository that is installed as editable, in the folder CHECKOUTS."""
CHECKOUTS = "src"
PYTHON = "python "
"""Starts the line with the Python of an environment that is not conda's, such as `python 3.12`."""
_FILE = "gpuq.json"
_PYTHON_FOLDER = re.compile(r"/python(3\.\d+)/site-packages$")


@dataclass
class Contents:
    """The packages of one environment. This is stored inside it, so that it is surveyed only once."""

    versions: list[str] = field(default_factory=list)
    """One line for each package: `numpy==2.1.0`, `kit @ git+URL@COMMIT` or `conda python=3.12.8`."""
    projects: dict[str, str] = field(default_factory=dict)
    """The job's own projects by name, each as a line of a requirements list. They are installed
    for each attempt, since their code changes from job to job."""
    variables: dict[str, str] = field(default_factory=dict)
    """The variables that activating the environment sets."""
    asked: str = ""
    """A hash of the versions that it was built for, or else of where the git branches were."""
    built_with: str = ""
    """If a package was built from source, a hash of the settings that the build saw."""
    build_path: list[str] = field(default_factory=list)
    """The folders that a build had to see beside its own packages, as one that imports torch does."""
    bytecode: list[str] = field(default_factory=list)
    """The folders in the cache of bytecode that its __pycache__ links lead to."""
    notes: list[str] = field(default_factory=list)
    """How it differs from what was asked for."""

    def save(self, prefix: Path) -> None:
        (prefix / _FILE).unlink(missing_ok=True)  # A package could have put a link there.
        (prefix / _FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, prefix: Path) -> "Contents":
        file = prefix / _FILE
        return cls(**json.loads(file.read_text())) if file.exists() else cls()

    def survey(self, prefix: Path, job_folder: Path) -> None:
        """Reads what is installed under `prefix` now."""
        self.versions, self.projects = [], {}
        for record in sorted(prefix.glob("conda-meta/*.json")):
            name, version, _ = record.stem.rsplit("-", 2)
            self.versions.append(f"{CONDA}{name}={version}")
        folders = {str(each.resolve()) for each in prefix.glob("lib/python*/site-packages")}
        if not self.versions:
            pythons = {each for folder in folders for each in _PYTHON_FOLDER.findall(folder)}
            self.versions += (PYTHON + each for each in pythons)
        for package in metadata.distributions(path=sorted(folders)):
            if (package.read_text("INSTALLER") or "").strip() in ("uv", "pip"):
                self._add(package, job_folder)
        for head in prefix.glob(f"{CHECKOUTS}/*/.git/HEAD"):
            self.versions.append(f"{CHECKOUT}{head.parents[1].name} {_commit_at(head)}")
        self.versions.sort()

    def _add(self, package: metadata.Distribution, job_folder: Path) -> None:
        name = canonicalize_name(package.name)
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        place = Path(unquote(urlsplit(origin.get("url", "")).path))
        if not origin:
            self.versions.append(f"{name}=={package.version}")
        elif "vcs_info" in origin:
            self.versions.append(commit_line(name, origin))
        elif "dir_info" in origin and place.is_relative_to(job_folder):
            editable = "-e " if origin["dir_info"].get("editable") else ""
            self.projects[name] = f"{editable}./{quote(place.relative_to(job_folder).as_posix())}"


def commit_line(name: str, origin: Mapping[str, Any]) -> str:
    """`origin` is the direct_url.json of a package that comes from a repository."""
    vcs = origin["vcs_info"]
    inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{inside}"


def at_other_versions(wanted: Iterable[str], installed: Iterable[str]) -> list[str]:
    """The wanted lines whose package is there in another version. Some platforms need fewer packages."""
    lines = {_package_of(line): line for line in installed}
    return [line for line in wanted if lines.get(_package_of(line), line) != line]


def _package_of(line: str) -> str:
    return re.split("=| @ | (?=[^ =]+$)", line)[0]


def _commit_at(head: Path) -> str:
    """A fresh clone has the branch that it has checked out as a file of its own."""
    text = head.read_text().strip()
    return (head.parent / text[5:]).read_text().strip() if text.startswith("ref: ") else text
