"""Environments as the projects' own tools would make them, and what they share on a node."""

import json
import shutil
import tarfile

import pytest

from gpuq_sdk.errors import InvalidArgumentError
from tests.rig.projects import BACKEND, conda_package, git, make_files, src_project
from tests.rig.rig import matching, until

REUSED = "[gpuq] its requirements are installed on this node already\n"


def last_line(rig, script, text=None, **options):
    """`text` is a list of requirements."""
    if text is not None:
        folder = options.get("workdir", rig.folder)
        options["requirements"] = make_files(folder, {"r.txt": text}) / "r.txt"
    job = rig.sh(script, **options)
    assert rig.wait(job).state == "COMPLETED", rig.output(job)
    return rig.output(job).splitlines()[-1]


def sdist(index, folder, first_lines):
    """The package `lab`, as source. Its build runs these lines first."""
    project = src_project(folder, dependencies=())
    (project / "backend.py").write_text(first_lines + BACKEND)
    (index.folder / "lab").mkdir()
    with tarfile.open(index.folder / "lab/lab-1.tar.gz", "w:gz") as archive:
        archive.add(project, "lab-1")


def test_a_source_build_sees_the_listed_packages_and_follows_the_jobs_variables(node, index):
    writes = "open('src/lab/__init__.py', 'w').write(f'print({os.environ.get(\"FAST\")!r}, {kit.VERSION})')"
    sdist(index, node.folder / "source", f"import os, kit\n{writes}\n")
    index.publish("kit", "2")
    show = "python -c 'import lab'"
    assert last_line(node, show, "lab\nkit==1") == "None 1"
    index.downloads.clear()
    assert last_line(node, show, "lab\nkit==1", env={"FAST": "on"}) == "on 1"
    assert not index.downloads
    options = {"requirements": node.folder / "r.txt", "env": {"FAST": "on", "SEED": "{seed}"}}
    for job in node.client.submit_many(["sh", "-c", show], params={"seed": "1,2"}, **options):
        node.wait(job.id)
        assert node.output(job.id) == f"{REUSED}on 1\n"


def test_a_build_that_hangs_meets_the_idle_limit(node, index):
    sdist(index, node.folder / "source", "import time; time.sleep(600)\n")
    listing = make_files(node.folder, {"r.txt": "lab"}) / "r.txt"
    job = node.wait(node.sh("true", requirements=listing, idle_limit=2))
    assert (job.reason, job.attempts[0].outcome) == ("IDLE_LIMIT", "TIMED_OUT")


def test_a_folder_of_the_project_whose_build_imports_a_listed_package_installs(node):
    project = node.folder / "project"
    kernel = src_project(project / "kernel", dependencies=())
    (kernel / "backend.py").write_text("import kit\n" + BACKEND)
    assert last_line(node, "lab-train", "./kernel\nkit", workdir=project) == "first 1"


@pytest.mark.parametrize("line", ["lab @ git+file://{}@main", "-e git+file://{}@main#egg=lab"])
def test_a_new_submit_follows_a_branch_and_a_rerun_keeps_its_commit(node, index, line):
    repository = src_project(node.folder / "repository")
    git(repository, "init", "-b", "main")
    for says in ("first", "second"):
        git(src_project(repository, says), "add", ".")
        git(repository, "commit", "-m", says)
        assert last_line(node, "lab-train", line.format(repository)) == f"{says} 1"
    node.add_worker("b", env=index.env)
    (again,) = node.client.rerun(1, worker="b")
    assert not node.wait(again.id).notes and node.output(again.id).endswith("first 1\n")


def test_jobs_of_one_submit_that_start_together_get_the_same_versions(node, index):
    show = "python -c 'import kit; print(kit.VERSION)'"
    assert last_line(node, show, "kit") == "1"
    index.publish("kit", "2")
    node.add_worker("b", env=index.env)
    script = f"echo x > {node.flag('{n}')}; {node.gate()}; {show}"
    jobs = node.client.submit_many(
        ["sh", "-c", script], params={"n": "1,2"}, requirements=node.folder / "r.txt"
    )
    until(lambda: node.flag("1").exists() and node.flag("2").exists())
    node.flag("go").touch()
    assert len({node.output(node.wait(job.id).id).splitlines()[-1] for job in jobs}) == 1


def test_environments_share_bytecode_and_none_gets_a_file_that_a_job_has_altered(node, index):
    where = "python -c 'import kit_parts.m0 as m, os; print(os.stat(m.__cached__).st_ino)'"
    index.publish("kit", modules=1)
    assert last_line(node, where, "kit") == last_line(node, where, "kit\nplotter")
    alter = "import kit, os; os.chmod(kit.__file__, 0o644); open(kit.__file__, 'w').write('VERSION = 9')"
    last_line(node, f'python -c "{alter}"; echo', "kit")
    for text in ("kit\nlinter", "kit\nplotter", "kit"):
        assert last_line(node, "python -c 'import kit; print(kit.VERSION)'", text) == "1"
    for entry in matching(node.state_dir("a-node"), "cache/bytecode*"):
        shutil.rmtree(entry)
    assert last_line(node, where, "kit").isdecimal()


POETRY = """
[tool.poetry]
package-mode = false
[tool.poetry.dependencies]
python = "^3.9"
kit = ">=1"
plotter = { version = "*", optional = true }
[tool.poetry.extras]
plots = ["plotter"]
[tool.poetry.group.dev.dependencies]
linter = "*"
"""


def test_a_pyproject_gives_way_to_the_lock_beside_it(node, index):
    locked = (f'[[package]]\nname = "{n}"\nversion = "1"\n' for n in ("kit", "plotter", "linter"))
    poetry = make_files(
        node.folder / "poetry", {"pyproject.toml": POETRY, "poetry.lock": "".join(locked)}
    )
    uv = src_project(node.folder / "uv")
    index.lock(uv)
    index.publish("kit", "2")
    show = "python -c 'import kit; print(kit.VERSION)'"
    for project, script in (
        (uv, show),
        (poetry, f"python -m linter && ! python -m plotter && {show}"),
    ):
        options = {"workdir": project, "requirements": project / "pyproject.toml"}
        assert last_line(node, script, **options) == "1"
    assert last_line(node, f"python -m plotter && {show}", extras=["plots"], **options) == "1"
    (poetry / "pyproject.toml").write_text(POETRY.replace(">=1", ">=2"))
    with pytest.raises(InvalidArgumentError, match="run `poetry lock`"):
        node.sh("true", **options)
    (poetry / ".gpuqignore").write_text("poetry.lock")
    assert last_line(node, show, **options) == "2"


def test_a_conda_export_of_another_machine_installs_and_says_what_differs(node):
    for version in ("1.2.3", "1.3"):
        conda_package(
            node.folder / "channel", "tool", version, {"bin/tool": f"#!/bin/sh\necho {version}"}
        )
    head = f"channels: [file://{node.folder}/channel, nodefaults]\ndependencies:\n"
    for text in (
        "- tool=1.2.3=0",
        "- tool=1.2.*",
        "- tool=1.2.3=h4f_0\n- libcxx=14=h84_0\nprefix: /x",
    ):
        file = make_files(node.folder, {"environment.yml": head + text}) / "environment.yml"
        assert last_line(node, "tool", requirements=file) == "1.2.3"
    assert not node.job(2).notes and "no libcxx" in node.job(3).notes[0]


def test_a_conda_export_gives_up_only_the_version_that_has_no_solution(node):
    channel = node.folder / "channel"
    for name in ("python", "vision", "images", "arrays"):
        for version in ("1.0", "2.0"):
            conda_package(channel, name, version, {f"bin/{name}-v": f"#!/bin/sh\necho {version}"})
    conda_package(channel, "pip", "1", {"bin/pip-v": ""})
    listing = json.loads((file := channel / "noarch/repodata.json").read_text())
    for each in listing["packages"].values():
        needs = {"vision": ["python", "images <2"], "images": ["python"], "arrays": ["python"]}
        each["depends"] = needs.get(each["name"], [])
    file.write_text(json.dumps(listing))
    specs = "[python=1.0=h_0, vision=1.0=h_0, images=2.0=h_0, arrays=1.0=h_0, python]"
    text = f"channels: [file://{channel}, nodefaults]\ndependencies: {specs}"
    export = make_files(node.folder, {"environment.yml": text}) / "environment.yml"
    show = "echo $(python-v; vision-v; images-v; arrays-v)"
    assert last_line(node, show, requirements=export) == "1.0 1.0 1.0 1.0"
    assert node.job(1).notes[0].endswith("it has images 1.0")


def test_a_build_learns_the_checkouts_tag(cluster):
    project = make_files(cluster.folder / "tagged", {"pyproject.toml": "[tool.setuptools_scm]"})
    for arguments in (["init"], ["add", "."], ["commit", "-m", "1"], ["tag", "v1.2.0"]):
        git(project, *arguments)
    told = last_line(cluster, "cat .git_archival.txt", workdir=project)
    assert told.startswith("describe-name: v1.2.0-0-g")
    assert not cluster.client.jobs()[-1].result


def test_each_user_has_a_cache_that_outlasts_the_job_within_the_cache_size(rig):
    home = make_files(rig.folder / "owner", {".cache/torch/hub/model": ""})
    rig.add_worker(
        "a", "--cache-size", "10M", env={"HOME": str(home), "XDG_CACHE_HOME": "", "HF_HOME": ""}
    )
    script = "mkdir -p $HF_HUB_CACHE; ls $HF_HUB_CACHE | wc -l; touch $HF_HUB_CACHE/$GPUQ_JOB_ID"
    ann = rig.client_for(rig.client.create_token("ann", "user"))
    jobs = [client.submit(["sh", "-c", script]).id for client in (rig.client, ann, ann, rig.client)]
    assert [rig.output(rig.wait(job).id) for job in jobs] == ["0\n", "0\n", "1\n", "1\n"]
    unset = "echo ${TORCH_HOME-own} ${HF_HUB_CACHE-own}"
    assert last_line(rig, unset, env={"HF_HOME": "models"}) == "own own"
    last_line(rig, "head -c 20000000 /dev/zero > $GPUQ_CACHE_DIR/large; echo")
    until(lambda: not matching(rig.state_dir("a-node"), "cache/user*/data/large"))
