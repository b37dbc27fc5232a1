"""What a submit makes of the file given to --requirements."""

import pytest

from gpuq_sdk.client import submission
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.project import requirements
from tests.rig.projects import make_files, src_project, wheel

PLAIN = """\
# Pinned.
--extra-index-url https://${USER}:${TOKEN}@index.example.org/simple
torch==2.5.1+cu121 ; sys_platform == "linux"  # A comment.
numpy>=1.26,<3 \\
    --hash=sha256:0123
kit[all] @ git+https://git.example.org/kit.git@main
-e git+https://git.example.org/other.git#egg=other
"""


def spec_for(folder, file, **options):
    options = {"workdir": folder, "requirements": folder / file, **options}
    return submission.gather(["true"], (), options, print).request.spec


def test_a_list_that_names_no_local_file_travels_as_text(tmp_path):
    (tmp_path / "r.txt").write_bytes(PLAIN.replace("\n", "\r\n").encode("utf-16"))
    spec = spec_for(tmp_path, "r.txt", workdir=None)
    assert (spec.requirements, spec.requirements_file) == (PLAIN, "")


def test_an_environment_depends_on_the_files_that_name_dependencies_and_not_on_code(tmp_path):
    src_project(tmp_path)
    wheel(tmp_path / "wheels", "kit")
    lists = {
        "reqs/train.txt": "-r base.txt\n-c ../pins.txt\n-e .[plots]\nwheels/kit-1-py3-none-any.whl",
        "reqs/base.txt": "numpy\n-r train.txt",
        "pins.txt": "numpy<3",
    }
    found = requirements.read(make_files(tmp_path, lists), "reqs/train.txt")
    assert found.inputs == {*lists, "pyproject.toml", "wheels/kit-1-py3-none-any.whl"}
    assert spec_for(tmp_path, "reqs/train.txt").requirements_file == "reqs/train.txt"


@pytest.mark.parametrize(
    ("file", "content", "says"),
    [
        (
            "r.txt",
            "numpy\ntorch=2.1=py311",
            "r.txt, line 2: 'torch=2.1=py311' is not a requirement; pip needs ==",
        ),
        ("r.txt", "numpy\npip install torch", "line 2: 'pip install torch' is not a requirement"),
        ("r.txt", "--upgrade\n", "line 1: pip has no option --upgrade"),
        ("r.txt", "\n-r absent.txt", "line 2: there is no absent.txt"),
        ("r.txt", "-e ../elsewhere", "line 1: ../elsewhere is outside the workdir"),
        ("r.txt", "-e src", "line 1: src has neither a pyproject.toml nor a setup.py"),
        ("r.txt", "-r hidden.txt", "add the line !hidden.txt to .gpuqignore"),
        (
            "environment.yml",
            "name: x\ndependancies:\n- numpy",
            "line 2: there is no key 'dependancies'",
        ),
        (
            "environment.yml",
            "dependencies:\n- numpy\n- torch>>2",
            "line 3: 'torch>>2' is not a conda",
        ),
        ("environment.yml", "dependencies:\n- pip:\n  - a b", "line 3: 'a b' is not a requirement"),
        ("environment.yml", "dependencies:\n- a\n b: [", "environment.yml, line 3: "),
        ("config.yaml", "lr: 0.1", "has no `dependencies`"),
        ("pyproject.toml", "[project]\nname = 'a", "not valid TOML"),
        (
            "pyproject.toml",
            "[project]\n\ndependencies = ['a b']",
            "line 3: 'a b' is not a requirement",
        ),
        ("pyproject.toml", "[tool.ruff]\n", "has no [project] table"),
        ("pyproject.toml", "project = 3", "in the wrong place"),
        ("uv.lock", "numpy==2", "not valid TOML"),
        (
            "uv.lock",
            "version = 1",
            "uv.lock lacks kit, which pyproject.toml asks for; run `uv lock`",
        ),
        ("pdm.lock", "", "give its pyproject.toml"),
    ],
)
def test_a_wrong_file_is_refused_with_the_place_and_the_remedy(tmp_path, file, content, says):
    files = {file: content, "hidden.txt": "", ".gpuqignore": "hidden.txt"}
    with pytest.raises(InvalidArgumentError) as refusal:
        spec_for(make_files(src_project(tmp_path), files), file)
    assert says in str(refusal.value)


def test_a_list_may_shorten_an_option_as_pip_allows(tmp_path):
    files = {"r.txt": "--extra-index https://a.example/simple\n--require base.txt"}
    with pytest.raises(InvalidArgumentError, match="line 2: pip has no option --require "):
        requirements.read(make_files(tmp_path, files), "r.txt")
    found = requirements.read(tmp_path, "r.txt", text="--extra-index https://a.example/simple")
    assert found.index_options == ["--extra-index-url https://a.example/simple"]


def test_a_conda_package_may_name_a_channel_that_the_file_does_not_list(tmp_path):
    text = "dependencies: [defaults::numpy, 'lab/linux-64::kit=1']"
    found = requirements.read(tmp_path, "environment.yml", text=text)
    assert found.channels == ["conda-forge", "lab"]
    assert found.conda_specs == ["conda-forge::numpy", "lab/linux-64::kit=1"]


def test_poetrys_alternatives_become_one_range(tmp_path):
    project = '[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\nkit = "1.5 || ^3"'
    files = {"pyproject.toml": project, "poetry.lock": '[[package]]\nname = "kit"\nversion = "1.5"'}
    found = requirements.read(make_files(tmp_path, files), "pyproject.toml")
    assert (found.listing, found.pins) == ("kit (>=1.5,<4)", ["kit==1.5"])


def test_setuptools_may_keep_the_dependencies_in_other_files(tmp_path):
    make_files(tmp_path, {"pyproject.toml": "[build-system]", "setup.cfg": "", "needs.list": ""})
    assert requirements.read(tmp_path, "pyproject.toml").is_package
    dynamic = "[build-system]\n[tool.setuptools.dynamic]\ndependencies.file = 'needs.list'"
    make_files(tmp_path, {"pyproject.toml": dynamic})
    assert "needs.list" in requirements.read(tmp_path, "pyproject.toml").inputs


def test_a_projects_file_needs_its_workdir_and_extras_that_exist(tmp_path):
    src_project(tmp_path)
    with pytest.raises(InvalidArgumentError, match="add a --workdir"):
        spec_for(tmp_path, "pyproject.toml", workdir=None)
    with pytest.raises(InvalidArgumentError, match="no extra or group plot; it has: lint, plots"):
        spec_for(tmp_path, "pyproject.toml", extras=["plot"])
    found = requirements.read(tmp_path, "pyproject.toml", ["Plots", "lint"])
    assert (found.extras, found.groups, found.is_package) == (["plots"], ["lint"], True)
