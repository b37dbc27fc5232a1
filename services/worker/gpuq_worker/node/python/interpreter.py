"""Asks a Python interpreter where its packages and scripts are."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpuq_host import grpc_defaults
from gpuq_sdk.errors import InvalidArgumentError

PROBE_SECONDS = 60
# This script must run on any Python 3 that a node may have.
_PROBE = """
import importlib.util, json, os, site, sys, sysconfig
user = bool(site.ENABLE_USER_SITE)
pip = importlib.util.find_spec("pip")
print("\\n" + json.dumps({
    "executable": sys.executable,
    "binary": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "version": "%d.%d.%d" % sys.version_info[:3],
    "name": "python%d.%d" % sys.version_info[:2] + ("t" if "t" in sys.abiflags else ""),
    "packages": ([site.getusersitepackages()] if user else []) + site.getsitepackages(),
    "scripts": [sysconfig.get_path("scripts")] + ([site.getuserbase() + "/bin"] if user else []),
    "places": [sys.prefix, sys.base_prefix] + sys.path,
    "pip": os.path.dirname(pip.origin) if pip and pip.origin else "",
    "variables": dict(os.environ),
}))
"""
_SET_BY_ANY_SHELL = ("PATH", "PWD", "OLDPWD", "SHLVL", "_", "LC_CTYPE", "PYENV_DIR")


@dataclass(frozen=True)
class Interpreter:
    """What a Python has said about itself."""

    executable: str
    binary: str
    """The real program, outside any virtual environment."""
    version: str
    name: str
    """The name of its folder under lib/, such as python3.12."""
    packages: list[str]
    scripts: list[str]
    places: list[str]
    """The folders and archives that it consists of, or imports from."""
    pip: str
    """The folder of its pip package, if it has one."""
    variables: dict[str, str]
    """What a wrapper script around it adds to the environment."""


def run_quietly(command: list[str], env: Mapping[str, str]) -> bytes:
    return subprocess.check_output(
        command,
        env=env,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        timeout=PROBE_SECONDS,
    )


def probe(
    python: str,
    env: Mapping[str, str],
    run: Callable[[list[str], Mapping[str, str]], bytes] = run_quietly,
) -> Interpreter | None:
    """Asks an interpreter about itself. Returns None if it is not a working Python 3."""
    try:
        printed = run([python, "-c", _PROBE], env)
        found = json.loads(printed.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
    return Interpreter(**found | {"variables": added_variables(env, found["variables"])})


def added_variables(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    changed = (name for name in after if after[name] != before.get(name))
    return {name: after[name] for name in changed if name not in _SET_BY_ANY_SHELL}


def inherited() -> dict[str, str]:
    """The worker's environment, less gpuq's credentials and settings."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GPUQ_") and grpc_defaults.DEFAULTS.get(name) != value
    }


def own_python() -> str:
    """The Python for the jobs of a node that has none. A downloaded release lends only its base."""
    return os.path.realpath(sys.executable) if sys.flags.isolated else sys.executable


def find_python(given: str) -> str:
    """Returns "" if none is given and the node has none."""
    if not given:
        return shutil.which("python") or shutil.which("python3") or ""
    if found := shutil.which(os.path.expanduser(given)):
        return os.path.abspath(found)
    raise InvalidArgumentError(
        f"--python {given} is not a program; give the path of an interpreter"
    )
