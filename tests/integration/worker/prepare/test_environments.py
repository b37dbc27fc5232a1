"""Projects' own environments, installed from an index on loopback."""

import subprocess
import sys
from contextlib import closing

import pytest
from uv import find_uv_bin

from tests.rig import is_alive, until
from tests.rig.projects import Index, conda_package, make_files, src_project, wheel


def run(rig, script, **options):
    """The job's log, once it has completed."""
    job = rig.sh(script, **options)
    assert rig.wait(job).state == "COMPLETED", rig.output(job)
    return rig.output(job)


@pytest.mark.parametrize("file", ["requirements.txt", "pyproject.toml", "uv.lock"])
def test_a_src_layout_installs_and_changed_code_needs_no_new_environment(node, index, file):
    project = src_project(node.folder / "project")
    make_files(
        project, {"requirements.txt": "-r more/base.txt\n-e .[plots]", "more/base.txt": "linter"}
    )
    index.lock(project)
    extras = [] if file.endswith(".txt") else ["plots", "lint"]
    options = {"workdir": project, "requirements": project / file, "extras": extras}
    script = "python -c 'import plotter, linter' && lab-train"
    assert run(node, script, **options).endswith("first 1\n")
    index.downloads.clear()
    src_project(project, says="second")
    log = run(node, script, **options)
    assert log.endswith("second 1\n") and "kit==1" not in log and not index.downloads
    if extras:
        assert run(node, "uv run lab-train", **options).endswith("second 1\n")


def test_changing_one_dependency_downloads_only_that(node, index):
    make_files(
        node.folder, {"one.txt": "kit==1\nplotter\nlinter", "two.txt": "kit==2\nplotter\nlinter"}
    )
    run(node, "true", requirements=node.folder / "one.txt")
    index.publish("kit", "2")
    index.downloads.clear()
    run(
        node,
        "python -c 'import plotter, kit; assert kit.VERSION == \"2\"'",
        requirements=node.folder / "two.txt",
    )
    assert set(index.downloads) == {"kit-2"}


def test_local_wheels_and_a_project_that_is_not_editable_install(node):
    project = src_project(node.folder / "project", dependencies=())
    make_files(
        project, {"r.txt": "--no-index\n-f wheels\nkit\nvendor/plotter-7-py3-none-any.whl\n."}
    )
    wheel(project / "wheels", "kit", "5")
    for answer in ("old", "new"):  # The same name with other content is another environment.
        wheel(project / "vendor", "plotter", "7", code=f"print({answer!r})")
        log = run(
            node,
            "rm -r src; lab-train; python -m plotter",
            workdir=project,
            requirements=project / "r.txt",
        )
        assert log.endswith(f"first 5\n{answer}\n")


SHOW = "python -c 'import kit; print(\"has\", kit.VERSION)'"


def test_a_later_attempt_gets_the_first_ones_versions(node, index):
    listing = make_files(node.folder, {"r.txt": "kit"}) / "r.txt"
    job = node.sh(f"{SHOW}; [ $GPUQ_ATTEMPT = 2 ] || sleep 600", requirements=listing)
    until(lambda: "has 1" in node.output(job))
    index.publish("kit", "2")
    node.add_worker("b", env=index.env)
    assert run(node, SHOW, requirements=listing).endswith("has 2\n")
    node.client.drain("a", now=True)
    assert not node.wait(job).notes and node.output(job, attempt=2).endswith("has 1\n")


def test_a_node_that_cannot_have_the_first_versions_never_runs_the_job(node, index):
    listing = make_files(node.folder, {"r.txt": "kit"}) / "r.txt"
    first = node.sh(f"{SHOW}; [ $GPUQ_JOB_ID != 1 ] || {node.gate()}", requirements=listing)
    until(lambda: "has 1" in node.output(first))
    index.publish("kit", "2")
    next((index.folder / "kit").glob("kit-1-*")).unlink()
    node.add_worker("b", env=index.env)
    (moved,) = node.client.rerun(first)
    until(lambda: node.outcomes(moved.id) == ["FAILED"])
    node.flag("go").touch()
    assert node.wait(moved.id).attempts[-1].worker == "a"
    assert node.output(moved.id).endswith("has 1\n")

    (pinned,) = node.client.rerun(first, worker="b")
    assert f"`gpuqctl rerun {pinned.id}` with --requirements" in node.wait(pinned.id).message
    (anew,) = node.client.rerun(pinned.id, requirements=listing)
    assert node.output(node.wait(anew.id).id).endswith("has 2\n")


@pytest.mark.parametrize("with_requirements", [True, False])
@pytest.mark.parametrize("installer", ["pip", "python -m pip", "uv pip"])
def test_what_a_job_installs_reaches_that_job_only(rig, index, with_requirements, installer):
    """`launch` stands for torchrun: it came with the base, and must see what the job installs."""
    index.publish(
        "launcher", code="def main(): import kit; print('has', kit.VERSION)", script="launch"
    )
    base, uv = rig.folder / "venv", [find_uv_bin(), "--no-cache", "--no-config"]
    subprocess.run([*uv, "venv", "-q", "--python", sys.executable, base], check=True)
    install = ["pip", "install", "-q", "--index-url", index.url, "--python", base]
    subprocess.run([*uv, *install, "launcher", "kit"], check=True)
    rig.add_worker(
        "a",
        env=index.env
        | {"GPUQ_PYTHON": f"{base}/bin/python", "UV_INDEX_URL": index.url, "UV_NO_CACHE": "1"},
    )
    index.publish("kit", "2")
    listing = make_files(rig.folder, {"r.txt": "launcher\nkit==1"}) / "r.txt"
    options = {"requirements": listing if with_requirements else None}
    assert run(rig, "launch", setup=f"{installer} install -q kit==2", **options).endswith("has 2\n")
    assert run(rig, "launch", **options).endswith("has 1\n")
    assert subprocess.check_output([base / "bin/launch"]) == b"has 1\n"


def test_a_login_shell_does_not_undo_the_environment(node):
    home = make_files(node.folder / "me", {".bash_profile": "PATH=/usr/bin:/bin", "r.txt": "kit"})
    run(
        node,
        "bash -lc 'python3 -c \"import kit\"'",
        requirements=home / "r.txt",
        env={"HOME": home},
    )


def test_a_list_that_pip_installs_installs(node, index):
    with closing(Index(node.folder / "second")) as second:
        second.publish("kit", "0.5")  # uv alone would look no further than this index.
        lists = {"two.txt": f"--extra-index-url {second.url}\nkit>=1"}
        make_files(node.folder, lists)
        assert "trying pip" not in run(node, "python -m kit", requirements=node.folder / "two.txt")
    renamed = wheel(node.folder, "odd", "1").rename(node.folder / "odd-2-py3-none-any.whl")
    (node.folder / "odd.txt").write_text(str(renamed))
    assert "trying pip" in run(node, "python -m odd", requirements=node.folder / "odd.txt")


def test_the_installer_gets_the_jobs_secrets_masked_and_they_keep_the_cache_apart(node, index):
    (index.folder / "private-token").mkdir()
    wheel(index.folder / "private-token/mine", "mine")
    listing = make_files(node.folder, {"r.txt": f"-i {index.url}/${{TOKEN}}\nmine"}) / "r.txt"
    log = run(node, "python -m mine", requirements=listing, secrets={"TOKEN": "private-token"})
    stranger = node.wait(node.sh("true", requirements=listing, secrets={"TOKEN": "wrong-token"}))
    assert stranger.reason == "START_FAILED"
    assert "-token" not in log + node.output(stranger.id) and "***" in node.output(stranger.id)


def test_an_index_that_is_away_is_waited_for_and_the_wait_can_be_cancelled(node, index):
    index.away = True
    options = {"requirements": make_files(node.folder, {"r.txt": "kit"}) / "r.txt"}
    jobs = [node.sh("python -m kit", env={"UV_HTTP_RETRIES": "0"}, **options) for _ in range(2)]
    until(lambda: "trying again" in node.output(jobs[0]))
    node.client.cancel(jobs[0])
    until(lambda: "trying again" in node.output(jobs[1]))
    index.away = False
    assert [node.wait(job).state for job in jobs] == ["CANCELLED", "COMPLETED"]
    assert node.outcomes(jobs[1]) == ["COMPLETED"]


def test_an_installer_does_not_outlive_its_worker(node):
    project = src_project(node.folder / "project")
    hang = f"import os, time\nopen('{node.flag('pid')}', 'w').write(f'{{os.getpid()}}\\n')\ntime.sleep(600)"
    (project / "backend.py").write_text(hang)
    node.sh("true", workdir=project, requirements=project / "pyproject.toml")
    pid = int(node.read_flag("pid"))
    node.kill("a")
    until(lambda: not is_alive(pid))


def test_a_conda_environment_is_installed_activated_and_kept_at_its_versions(node):
    def publish(version):
        files = {"bin/tool": f"#!/bin/sh\necho tool {version} $FROM_PACKAGE $FROM_FILE\n"}
        files["etc/conda/activate.d/tool.sh"] = "export FROM_PACKAGE=activated"
        conda_package(node.folder / "channel", "tool", version, files)

    publish("1")
    text = f"channels: [file://{node.folder}/channel, nodefaults]\r\n"
    text += "dependencies:\r\n  - tool\r\nvariables:\r\n  FROM_FILE: no\r\n"
    (file := node.folder / "environment.yml").write_text(text, encoding="utf-8-sig")
    job = node.sh("tool; [ $GPUQ_ATTEMPT = 2 ] || sleep 600", requirements=file)
    until(lambda: "tool 1 activated no" in node.output(job))
    publish("2")
    node.add_worker("b")
    node.client.drain("a", now=True)
    assert node.wait(job).state == "COMPLETED"
    assert node.output(job, attempt=2).endswith("tool 1 activated no\n")
