"""Which Python an environment is built on. Installing another one takes conda-forge, so that is left out."""

from types import SimpleNamespace

import pytest

from gpuq_sdk.project.formats import Format
from gpuq_sdk.project.requirements.model import Requirements
from gpuq_worker.prepare.environments.contents import Contents
from gpuq_worker.prepare.environments.project import _other_python


def to_install(folder, *, node_has, allowed="", first=()):
    python = SimpleNamespace(interpreter=SimpleNamespace(version=node_has))
    workspace = SimpleNamespace(
        work=folder,
        resources=SimpleNamespace(python=python),
        launch=SimpleNamespace(versions="\n".join(first)),
    )
    found = Requirements(Format.PYPROJECT, folder, "pyproject.toml", "", python=allowed)
    return _other_python(workspace, found)


@pytest.mark.parametrize(
    ("allowed", "pinned", "expected"),
    [
        ("", None, ""),
        (">=3.10", "3.13", ""),
        (">=3.12", None, "3.12"),
        (">=3.12", "3.13.1\r\n", "3.13"),
        (">=3.12", "3.9", "3.12"),
    ],
)
def test_a_first_attempt_installs_a_python_only_if_the_nodes_is_not_allowed(
    tmp_path, allowed, pinned, expected
):
    if pinned:
        (tmp_path / ".python-version").write_text(pinned)
    assert to_install(tmp_path, node_has="3.11.7", allowed=allowed) == expected


@pytest.mark.parametrize(
    ("node_has", "expected"), [("3.12.1", ""), ("3.11.7", "3.12"), ("3.13.0", "3.12")]
)
def test_a_later_attempt_gets_the_first_ones_python_although_others_are_allowed(
    tmp_path, node_has, expected
):
    (tmp_path / "first/lib/python3.12/site-packages").mkdir(parents=True)
    contents = Contents()
    contents.survey(tmp_path / "first", tmp_path / "job")
    chosen = to_install(tmp_path, node_has=node_has, allowed=">=3.10", first=contents.versions)
    assert chosen == expected
