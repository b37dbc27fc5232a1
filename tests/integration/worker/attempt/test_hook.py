"""The hook reaches every Python of a job, and changes nothing else. tests/frameworks has what it does."""

import subprocess
import sys
from pathlib import Path

import pytest

from gpuq_sdk.errors import InvalidArgumentError
from tests.rig import until
from tests.rig.projects import make_files

IS_LOADED = "import sys; print('gpuq_hook.imports' in sys.modules)"
OTHER_PYTHON = Path(sys.executable).resolve()


@pytest.mark.parametrize("user", ["admin", "ann"])
def test_it_is_loaded_in_any_python_of_the_job_but_not_in_a_users_own(rig, user):
    rig.add_worker("w")
    client = (
        rig.client if user == "admin" else rig.client_for(rig.client.create_token(user, "user"))
    )
    script = f"""python -c "$0"; PYTHONPATH=. python -c "$0"; {OTHER_PYTHON} -c "$0"
        echo '{{}}' >> $GPUQ_HOOK/hook/events && echo heard; sleep 600"""
    job = client.submit(["bash", "-c", script, IS_LOADED], setup=f'python -c "{IS_LOADED}"').id
    until(lambda: "heard" in rig.output(job))
    assert rig.output(job).split() == ["False", "True", "True", "True", "heard"]
    assert rig.ctl("exec", job, "--", "python", "-c", IS_LOADED).stdout == "False\n"
    client.cancel(job)
    assert rig.output(rig.wait(rig.py(IS_LOADED, no_hook=True)).id) == "False\n"


@pytest.mark.parametrize(
    "line",
    [
        "",
        "PYTHONPATH=$PYTHONPATH:lib",
        "PYTHONPATH=lib:$PYTHONPATH",
        "PYTHONPATH=${PYTHONPATH:-lib}",
    ],
)
def test_a_program_has_the_path_and_the_sitecustomize_that_it_has_without_it(cluster, line):
    program = "import os, sys; print([os.path.relpath(p) for p in sys.path if '/jobs/' in p or 'hook-' in p])"
    files = {"src/show.py": program, "lib/sitecustomize.py": "print('own')"}
    make_files(cluster.folder / "code", files)
    printed = []
    for no_hook in (True, False):
        job = cluster.sh(
            f"{line} python src/show.py", workdir=cluster.folder / "code", no_hook=no_hook
        )
        assert cluster.wait(job).state == "COMPLETED"
        printed.append(cluster.output(job))
    assert printed[0] == printed[1] and printed[0].startswith("own") == bool(line)


def test_a_framework_that_it_does_not_know_runs_as_it_is_and_is_unchecked(cluster):
    program = """
import os, time, torch
if os.path.exists("model.pt"):
    print(open("model.pt").read(), torch.VERSION)
else:
    open("model.pt", "w").write("saved"); time.sleep(600)"""
    make_files(cluster.folder / "code", {"torch.py": "VERSION = 9", "train.py": program})
    options = {"workdir": cluster.folder / "code", "checkpoint_every": 1, "rehearse": True}
    job = cluster.wait(cluster.client.submit(["python", "train.py"], **options).id)
    assert job.state == "COMPLETED" and cluster.output(job.id) == "saved 9\n"
    resume = job.attempts[1].resume
    assert resume.verdict == "unchecked" and "cannot follow this version of torch" in resume.how


def test_step_is_the_number_of_the_save(cluster):
    script = '[ -z "$1" ] || exec echo "$1"; echo x > model_00700.pt; sleep 600'
    options = {"on_resume": "{step}", "checkpoint_every": 1, "rehearse": True}
    job = cluster.client.submit(["bash", "-c", script, "bash"], **options).id
    cluster.wait(job)
    assert "\n700\n" in cluster.output(job)


def test_a_launcher_that_cannot_form_one_group_is_refused(cluster):
    with pytest.raises(InvalidArgumentError, match="with --standalone, torchrun would not form"):
        cluster.client.submit(["torchrun", "--standalone", "train.py"], nodes=2)


@pytest.mark.frameworks
def test_all_of_it_runs_on_the_oldest_python(cluster, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "gpuq_cli.local.programs", "python=3.8", tmp_path / "old"],
        check=True,
    )
    program = """
import importlib, pkgutil, sys, gpuq_hook
names = [each.name for each in pkgutil.walk_packages(gpuq_hook.__path__, "gpuq_hook.")]
for name in names:
    importlib.import_module(name)
print(sys.version_info[:2], len(names) > 20, gpuq_hook.program.current().entry)"""
    job = cluster.client.submit([str(tmp_path / "old/bin/python"), "-c", program]).id
    cluster.wait(job)
    assert cluster.output(job) == "(3, 8) True -c\n"
