"""Which files of a workdir or an input travel, and what the submit says about the rest."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpuq_sdk.client import submission
from gpuq_sdk.client import upload as inputs
from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.project.workdir import Workdir
from tests.rig.projects import git, make_files

FILES = [
    "a.py",
    "a.key",
    "data/keep.txt",
    "data/x.bin",
    "data/deep/b.py",
    "exp/c.py",
    "exp/data/d.key",
]
LINES = [
    "*",
    "!*/",
    "!*.py",
    "data/**",
    "!data/keep.txt",
    "data/",
    "*.key",
    "/a.*",
    "!a.key",
    "**/deep",
]
PLACES = [".gitignore", "exp/.gitignore", "data/.gitignore", ".git/info/exclude"]


def sent(folder):
    nodes = Workdir(folder, print).tree.nodes
    return {os.fsdecode(path) for path, node in nodes.items() if node.is_file}


def notes_of(folder, command=("true",), scripts=(), **options):
    notes = []
    submission.gather(command, scripts, {"workdir": folder, **options}, notes.append)
    return "\n".join(notes)


@settings(max_examples=60)
@given(
    rules=st.dictionaries(st.sampled_from(PLACES), st.lists(st.sampled_from(LINES), max_size=4)),
    tracked=st.lists(st.sampled_from(FILES), max_size=2),
    inside=st.sampled_from([".", "exp"]),
)
@example(rules={".gitignore": ["*", "!*/", "!*.py"]}, tracked=[], inside=".")
@example(rules={".gitignore": ["data/**", "!data/keep.txt"]}, tracked=[], inside=".")
@example(rules={".git/info/exclude": ["*.key", "data/"]}, tracked=["data/x.bin"], inside=".")
def test_in_a_checkout_the_workdir_is_what_git_lists(rules, tracked, inside):
    with tempfile.TemporaryDirectory() as scratch:
        git(root := Path(scratch), "init")
        make_files(root, dict.fromkeys(FILES, "") | {f: "\n".join(r) for f, r in rules.items()})
        git(root, "add", "--force", "exp/c.py", *tracked)
        listed = git(root / inside, "ls-files", "--cached", "--others", "--exclude-standard")
        assert sent(root / inside) == set(listed.decode().splitlines())


def test_a_submodule_travels_by_its_own_rules_and_global_excludes_count(tmp_path, monkeypatch):
    make_files(
        tmp_path, {"config": f"[core]\nexcludesFile={tmp_path}/excludes", "excludes": "*.key"}
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    library = make_files(tmp_path / "library", {"lib.py": "", ".gitignore": "*.o"})
    project = make_files(tmp_path / "project", {"train.py": "", "my.key": "", "main.o": ""})
    for step in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(library, *step)
    git(project, "init")
    git(project, "submodule", "add", library, "lib")
    make_files(project, {"lib/built.o": "", "lib/their.key": ""})
    assert sent(project) == {".gitmodules", "train.py", "main.o", "lib/lib.py", "lib/.gitignore"}


def test_a_folder_that_an_outer_checkout_ignores_is_a_project_of_its_own(tmp_path):
    git(tmp_path, "init")
    make_files(
        tmp_path, {".gitignore": "*", "p/train.py": "", "p/.gitignore": "*.key", "p/a.key": ""}
    )
    assert sent(tmp_path / "p") == {"train.py", ".gitignore"}


@pytest.mark.parametrize("checkout", [True, False])
@pytest.mark.parametrize(
    ("ignored", "own", "expected"),
    [
        ("*\n!*/\n!*.py", "", {"a.py", "data/deep/b.py", "exp/c.py"}),
        ("data/**\n!data/keep.txt\n*.key", "exp/", {"a.py", "data/keep.txt"}),
        ("data/\n*.key", "!x.bin\nc.py", {"a.py", "data/x.bin"}),
        ("data/\nexp/\na.*", "!/data/\ndeep", {"data/keep.txt", "data/x.bin"}),
        ("", "*\n!*/\n!*.key", {"a.key", "exp/data/d.key"}),
    ],
)
def test_gpuqignore_leaves_more_out_and_brings_files_back(
    tmp_path, checkout, ignored, own, expected
):
    make_files(tmp_path, dict.fromkeys(FILES, "") | {".gitignore": ignored, ".gpuqignore": own})
    if checkout:
        git(tmp_path, "init")
    assert sent(tmp_path) - {".gitignore", ".gpuqignore"} == expected


def test_a_folder_whose_files_are_all_ignored_still_exists_for_the_job(tmp_path):
    git(
        make_files(tmp_path, {".gitignore": "*.pt\nlogs/", "ckpt/old.pt": "", "logs/a": ""}), "init"
    )
    assert set(Workdir(tmp_path, print).tree.nodes) == {b".gitignore", b"ckpt"}


def test_the_submit_names_large_things_that_stay_home_and_an_env_file(tmp_path):
    files = {"data/train.bin": bytes(2 * MIB), "venv/pyvenv.cfg": bytes(3 * MIB), ".env": "A=1"}
    git(make_files(tmp_path, files | {".gitignore": "*.bin\nvenv/"}), "init")
    said = notes_of(tmp_path, ["train", "--data=data/train.bin"])
    assert "not sent: data/train.bin (2 MiB); if the job needs one, name it after a !" in said
    assert "data/train.bin is ignored in the workdir" in said
    assert ".env is left out" in said and "venv" not in said


def test_a_script_that_imports_its_neighbour_is_told_to_bring_it(tmp_path):
    make_files(tmp_path, {"train.py": "import os\nfrom model import GPT", "model.py": ""})
    assert "imports model" in notes_of(None, (), [tmp_path / "train.py"])
    assert not notes_of(tmp_path, (), [tmp_path / "train.py"])


def test_a_checkout_that_git_refuses_to_read_is_not_sent(tmp_path):
    git(tmp_path, "init")
    (tmp_path / ".git/config").write_text("[broken")
    with pytest.raises(InvalidArgumentError, match="make `git status` work"):
        Workdir(tmp_path, print)


def test_an_inputs_relative_links_that_lead_outside_travel_as_contents(tmp_path):
    make_files(tmp_path, {"blobs/1": "weights", "shared/vocab": "words", "model/own": "own"})
    links = {"w": "../blobs/1", "tok": "../shared", "inner": "own", "up": "..", "dead": "../no"}
    for name, target in links.items():
        (tmp_path / "model" / name).symlink_to(target)
    tree = inputs.scan("model", tmp_path / "model", (notes := []).append).tree
    assert {path for path, node in tree.nodes.items() if node.is_file} == {
        b"own",
        b"w",
        b"tok/vocab",
    }
    assert {path for path, node in tree.nodes.items() if node.target} == {b"inner", b"up", b"dead"}
    assert Path(os.fsdecode(tree.sources[b"tok/vocab"])).read_text() == "words"
    assert "travel as what they point to: tok and 1 more" in notes[0]


def test_an_env_file_travels_only_if_git_tracks_it_or_it_is_asked_for(tmp_path):
    names = [".env", "sub/.env.local", ".env.example", "tracked/.env", "asked/.env"]
    make_files(tmp_path, dict.fromkeys(names, "A=dummy") | {".gpuqignore": "!asked/.env"})
    git(tmp_path, "init")
    git(tmp_path, "add", "tracked")
    sent = submission.gather(["true"], (), {"workdir": tmp_path}, (notes := []).append)
    files = {path for path in sent.uploads["."].tree.nodes if b".env" in path}
    assert files == {b".env.example", b"tracked/.env", b"asked/.env"}
    assert len(notes) == 2 and all("--env-file" in note for note in notes)
