"""Makes a job's own virtual environment: a few small files over a base that it cannot change."""

import importlib.util
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from uv import find_uv_bin

from gpuq_worker.node.python import hook_code
from gpuq_worker.node.python.interpreter import Interpreter

MAX_SHEBANG = 127
MAX_SCRIPT = 1 << 20
# A layer has its own python and pip. conda is not copied either, since it would take the layer for
# its own installation.
_NOT_COPIED = re.compile(r"python.*|pip[0-9.]*|conda.*|mamba")
# Installers start a script with a #! line, or with three lines of sh where that would be too long.
_SCRIPT_START = re.compile(
    rb"#!(\S*python[\d.]*)[^\n]*\n|#!/bin/sh\n'''exec' ['\"]?(.*python[\d.]*)['\"]? .*\n' '''\n"
)
_PIP_SCRIPT = b"import runpy\nrunpy.run_module('pip', run_name='__main__', alter_sys=True)\n"
# Bash reads this after a login shell's start-up files, which commonly set PATH anew.
_BASH_ENV = """\
gpuq_path=$PATH
if [ -r {inherited} ]; then . {inherited}; fi
if shopt -q login_shell || [ "$PATH" != "$gpuq_path" ]; then PATH={front}:$PATH; fi
unset gpuq_path
"""


@dataclass(frozen=True)
class Environment:
    """What a job's commands need in order to run in an environment."""

    path: Sequence[str] = ()
    """The folders that go first on PATH."""
    variables: dict[str, str] = field(default_factory=dict)


def make(folder: Path, base: Interpreter, base_path: Sequence[str]) -> Environment:
    """`base_path` are the folders that the base itself puts first on PATH."""
    programs, packages = folder / "bin", site_packages(folder, base)
    programs.mkdir(parents=True)
    packages.mkdir(parents=True)
    (folder / "lib64").symlink_to("lib")
    (folder / "pyvenv.cfg").write_text(
        f"home = {os.path.dirname(base.binary)}\ninclude-system-site-packages = false\n"
        f"version = {base.version}\n"
    )
    for name in ("python", "python3", base.name):
        (programs / name).symlink_to(base.binary)

    # pip is offered from a folder of its own, so that the packages beside it are not.
    (tools := folder / "tools").mkdir()
    (tools / "pip").symlink_to(base.pip or own_pip())
    # The file's name sorts last, so what the job installs as editable comes before the base.
    lines = [f"import site; site.addsitedir({each!a})\n" for each in [*base.packages, str(tools)]]
    (packages / "zz-gpuq-base.pth").write_text("".join([*lines, hook_code.PATH_FILE]))

    search_path = os.pathsep.join([*base_path, os.environ.get("PATH", os.defpath)])
    _copy_scripts(base, programs, search_path)
    for name in ("pip", "pip3", base.name.replace("python", "pip")):
        _write_script(programs / name, _PIP_SCRIPT)
    if not (programs / "uv").exists():
        (programs / "uv").symlink_to(shutil.which("uv", path=search_path) or find_uv_bin())

    path = [str(programs), *base_path]
    inherited, front = (
        shlex.quote(os.environ.get("BASH_ENV", "")),
        shlex.quote(os.pathsep.join(path)),
    )
    (folder / "bash_env").write_text(_BASH_ENV.format(inherited=inherited, front=front))
    (programs / "activate").write_text(f"export PATH={front}:$PATH\n")
    variables = {"VIRTUAL_ENV": str(folder), "BASH_ENV": str(folder / "bash_env")}
    return Environment(path, base.variables | variables)


def site_packages(folder: Path, base: Interpreter) -> Path:
    return folder / "lib" / base.name / "site-packages"


def _copy_scripts(base: Interpreter, programs: Path, search_path: str) -> None:
    """Copies the base's scripts into the layer, and makes them start the layer's Python.

    Otherwise `torchrun` would start the base's Python, which lacks what the job installed.
    """
    home = os.path.dirname(base.executable)
    for folder in filter(os.path.isdir, base.scripts):
        for script in Path(folder).iterdir():
            is_used = shutil.which(script.name, path=search_path) == str(script)
            if is_used and not _NOT_COPIED.fullmatch(script.name):
                with suppress(OSError):  # An unreadable script still runs from the base.
                    content = script.read_bytes() if script.stat().st_size < MAX_SCRIPT else b""
                    start = _SCRIPT_START.match(content)
                    if start and os.path.dirname(os.fsdecode(start[1] or start[2])) == home:
                        _write_script(programs / script.name, content[start.end() :])


def _write_script(file: Path, body: bytes) -> None:
    python = os.fsencode(file.with_name("python"))
    start = b"#!%s\n" % python
    if len(start) > MAX_SHEBANG or b" " in python:
        quoted = os.fsencode(shlex.quote(os.fsdecode(python)))
        start = b"#!/bin/sh\n'''exec' %s \"$0\" \"$@\"\n' '''\n" % quoted
    file.write_bytes(start + body)
    file.chmod(0o755)


def own_pip() -> str:
    found = importlib.util.find_spec("pip")
    assert found is not None and found.origin, "pip is one of gpuq's dependencies"
    return os.path.dirname(found.origin)
