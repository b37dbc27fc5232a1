"""What this node lets the job of a user who is no admin read, and which variables it inherits.

Such a job reads the system and the data disks, and the programs that the node's Python and its PATH
consist of. All of the owner's home, and all of gpuq's folders, are hidden. The job has the owner's
user id, so what the owner keeps from other accounts elsewhere is searched for, and hidden too.
"""

import configparser
import errno
import glob
import os
import re
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from gpuq_sdk import join as joins
from gpuq_sdk.contract.limits import CLUSTER_HOME_FILE, looks_secret
from gpuq_worker.keeper import landlock
from gpuq_worker.node.state_folder import Node

SURVEY_SECONDS, FIRST_SURVEY_SECONDS = 60, 5
# On a data disk, the search goes only this deep, and passes over the folders that are larger.
DATA_DEPTH, MAX_SEARCHED = 3, 100
_SYSTEM = ("/etc", "/usr", "/sys", "/nix", "/snap")
_HARMLESS = re.compile(
    r"PATH|LANG(UAGE)?|TZ|TERM|SHELL|USER|LOGNAME|LD_LIBRARY_PATH|(LIBRARY_|C)PATH|PYTHON\w+"
    r"|(LC|CUDA|CUDNN|NVIDIA|NCCL|GLOO|OMP|MKL|OPENBLAS|PIP|SSL_CERT|HF_HUB)_\w+|HF_ENDPOINT"
    r"|\w+_CA_BUNDLE|GIT_SSL_CAINFO|UV_(\w*INDEX\w*|NATIVE_TLS|HTTP_TIMEOUT)|CONDA_PREFIX|PYENV_ROOT"
    r"|(?i:(https?|no|all)_proxy)"
)
# Such a variable names a folder of the owner's that the job could not write to.
_OWNERS_CACHE = re.compile(r"CACHE")
_LOGIN = re.compile(r"://[^/\s]*@")
_NAMES_FILES = re.compile(r"PATH$|CERT|_CA|FIND_LINKS|CONSTRAINT|_(HOME|PREFIX|ROOT)$")
_PIP_SOURCES = (
    "INDEX_URL",
    "EXTRA_INDEX_URL",
    "NO_INDEX",
    "FIND_LINKS",
    "TRUSTED_HOST",
    "CERT",
    "PROXY",
)
_HIDDEN = ("/tmp", "/var", "/run", "/dev", "/proc")
_DEVICES = (
    *("/dev/null", "/dev/zero", "/dev/full", "/dev/*random", "/dev/tty", "/dev/ptmx", "/dev/pts"),
    *("/dev/nvidia*", "/dev/dri", "/dev/kfd", "/dev/dxg", "/dev/infiniband", "/dev/gdrdrv"),
    *("/run/nvidia-*/socket", "/run/nscd/socket", "/run/systemd/resolve/io.systemd.Resolve"),
    "/var/lib/sss/pipes/nss",
)


class Guests:
    """The node's side of confinement. prepare/cell.py adds what belongs to one job."""

    def __init__(
        self, node: Node, *, trusts_users: bool, pass_env: Sequence[str], mounts: Sequence[str]
    ) -> None:
        self.trusts_users, self.mounts = trusts_users, list(mounts)
        self.passed = {name: os.environ[name] for name in pass_env if name in os.environ}
        """The variables that every job inherits."""
        self.enforced = [] if trusts_users else landlock.enforced()
        own = [node.root, node.run_dir, joins.home(), joins.cache_folder()]
        marker = node.root / CLUSTER_HOME_FILE
        own += [Path(os.fsdecode(marker.read_bytes()))] if marker.exists() else []
        self.admins_only = marker.exists() and not (trusts_users or self.enforced)
        self._own = set(map(os.path.realpath, own))
        self._pip_settings = _owners_pip_settings()
        self.devices: list[str] = []
        self._given: list[str] = []
        self._readable, self._is_surveyed = list[str](), threading.Event()

    def variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        # A private index stays named without its login. So an install fails, and does not take a public
        # package of the same name.
        given = self._pip_settings | {name: value for name, value in inherited.items() if value}
        harmless = {
            name: _LOGIN.sub("://", value)
            for name, value in given.items()
            if _HARMLESS.fullmatch(name) and not (_OWNERS_CACHE.search(name) or looks_secret(name))
        }
        if os.geteuid() == 0:  # tar would take the job for root, and fail to give files away.
            harmless["TAR_OPTIONS"] = "--no-same-owner"
        return harmless | self.passed

    def give(self, paths: Iterable[str], inherited: Mapping[str, str]) -> None:
        """Lets jobs read these paths, gpuq's own program, and the files that their variables name."""
        variables = self.variables(inherited).items()
        named = (
            re.split(r"[:\s]", value) for name, value in variables if _NAMES_FILES.search(name)
        )
        given = [*paths, *(path for each in named for path in each), *self.mounts]
        given += [sys.prefix, sys.base_prefix, *sys.path]
        given += [os.path.dirname(os.path.realpath("/etc/resolv.conf")), "/run/nvidia/driver"]
        self._given = sorted({os.path.realpath(path) for path in given if path.startswith("/")})
        if self.enforced:  # It takes a thread, since a network's file system may hang.
            threading.Thread(target=self._keep_surveying, daemon=True).start()

    @property
    def needs_nodes_tmp(self) -> bool:
        """Whether a /tmp of the job's own would cover something that it needs."""
        return any(path.startswith("/tmp/") for path in (*self._own, *self._given))

    def readable(self) -> list[str]:
        if not self._is_surveyed.wait(FIRST_SURVEY_SECONDS):
            raise OSError(errno.EIO, "a file system of the node does not answer")
        return self._readable

    def _keep_surveying(self) -> None:
        while True:
            places = (*_HIDDEN, os.path.expanduser("~"), tempfile.gettempdir())
            hidden = {*map(os.path.realpath, places)} - {"/", *self.mounts}
            disks = (path for path, _ in _entries("/") if path not in (*hidden, *_SYSTEM))
            keys = [key for disk in disks for key in owners_keys(disk, DATA_DEPTH, MAX_SEARCHED)]
            hidden |= {key for key in keys if not any(map(Path(key).is_relative_to, self.mounts))}
            hidden -= set(keys).intersection(self._given)
            hidden |= {*self._own, *owners_keys("/etc", depth=8)}
            found = (path for top in ("/", *self._given) for path in _around(top, hidden))
            self._readable = list(dict.fromkeys(found))
            self.devices = reachable_devices()
            self._is_surveyed.set()
            time.sleep(SURVEY_SECONDS)


def reachable_devices() -> list[str]:
    """Root owns the disks' devices too, so /dev is not given whole."""
    return [path for pattern in _DEVICES for path in glob.glob(pattern)]


def _owners_pip_settings() -> dict[str, str]:
    """Where the owner's own pip.conf has packages come from, as variables. A job cannot read that file."""
    folders = ("~/.pip", (os.environ.get("XDG_CONFIG_HOME") or "~/.config") + "/pip")
    files = [os.path.expanduser(f"{folder}/pip.conf") for folder in folders]
    parser = configparser.RawConfigParser()
    with suppress(configparser.Error, ValueError):
        parser.read([*files, os.environ.get("PIP_CONFIG_FILE", "")])
    sections = filter(parser.has_section, ("global", "install"))
    found = {
        name.replace("-", "_").upper(): v for each in sections for name, v in parser.items(each)
    }
    return {f"PIP_{name}": value for name, value in found.items() if name in _PIP_SOURCES}


def _around(top: str, hidden: set[str]) -> Iterator[str]:
    """Landlock only allows, so a folder that holds a hidden path is allowed entry by entry."""
    if top in hidden:
        return
    inside = top.rstrip("/") + "/"
    if not any(path.startswith(inside) for path in hidden):
        yield top
        return
    for path, info in _entries(top):
        if info.st_mode & stat.S_IROTH or info.st_uid != os.geteuid():
            yield from _around(path, hidden)


def owners_keys(folder: str, depth: int, most: int | None = None) -> Iterator[str]:
    """What the worker's user owns there, and keeps from other accounts. For root, /etc/shadow is one."""
    entries = _entries(folder, most) if depth else []
    for path, info in entries if len(entries) != most else ():
        if info.st_uid == os.geteuid() and not info.st_mode & stat.S_IROTH:
            yield path
        elif stat.S_ISDIR(info.st_mode):
            yield from owners_keys(path, depth - 1, most)


def _entries(folder: str, most: int | None = None) -> list[tuple[str, os.stat_result]]:
    """Links are left out, since only what they lead to counts."""
    found = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in islice((each for each in entries if not each.is_symlink()), most):
            with suppress(OSError):
                found.append((entry.path, entry.stat()))
    return found
