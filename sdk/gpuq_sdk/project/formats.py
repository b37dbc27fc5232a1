"""The kinds of file that can describe a job's environment. A file's name gives its kind."""

from enum import Enum, auto

from gpuq_sdk.errors import InvalidArgumentError


class Format(Enum):
    """A pip list, a pyproject.toml, a uv.lock, a Poetry project or a conda environment.yml."""

    LIST = auto()
    PYPROJECT = auto()
    UV_LOCK = auto()
    POETRY = auto()
    CONDA = auto()


OF_PROJECTS = (Format.PYPROJECT, Format.UV_LOCK, Format.POETRY)
_NAMED = {
    "pyproject.toml": Format.PYPROJECT,
    "uv.lock": Format.UV_LOCK,
    "poetry.lock": Format.POETRY,
}

_UNSUPPORTED = {
    "pdm.lock": "give its pyproject.toml, or a list from `pdm export`",
    "pipfile": "give a list from `pipenv requirements`",
    "pipfile.lock": "give a list from `pipenv requirements`",
    "pixi.toml": "give a file from `pixi workspace export conda-environment`",
    "pixi.lock": "give a file from `pixi workspace export conda-environment`",
    "setup.py": "use --setup 'pip install -e .', or a list with the line `-e .`",
    "setup.cfg": "use --setup 'pip install -e .', or a list with the line `-e .`",
}


def format_of(path: str) -> Format:
    name = path.rpartition("/")[2].lower()
    if name in _UNSUPPORTED:
        raise InvalidArgumentError(f"gpuq cannot install from {path}; {_UNSUPPORTED[name]}")
    if name.endswith((".yml", ".yaml")):
        return Format.CONDA
    return _NAMED.get(name, Format.LIST)
