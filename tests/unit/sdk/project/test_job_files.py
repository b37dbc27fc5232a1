"""Job files and env files, as people write and save them."""

import pytest

from gpuq_sdk.client import submission
from gpuq_sdk.contract.options import TABLE, set_in
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.project import job_file
from gpuq_sdk.v1.job_pb2 import JobSpec
from tests.rig.projects import make_files

JOB = """\
# A sweep.
name: lr-{lr}
command: [python, train.py, --seed, {seed}, --lr, '{lr}', --epochs, 010]
workdir: project
env:
  AMP: no
  PYTHON: 3.10
  DEBUG:
param:
  seed: 0..4
  lr: [1e-4, 3.0e-4]
input: {data: data.bin, base: 'job:7'}
save: out
on-resume: --resume {checkpoint}
time-limit: 1h
checkpoint_every: off
preemptible: no
no-overlap: yes
class: [a100, h100]
gpus:
"""
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
}


def gather(file, command=(), notes=None, **options):
    job = job_file.read(file).overridden(command, (), options)
    note = (notes if notes is not None else []).append
    return submission.gather(job.command, job.scripts, job.options, note)


@pytest.fixture
def folder(tmp_path):
    return make_files(tmp_path, {"project/train.py": "pass", "data.bin": "data"})


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_job_file_means_what_it_looks_like(folder, form):
    (folder / "job.yaml").write_bytes(SAVED_AS[form](JOB))
    gathered = gather(folder / "job.yaml")
    spec = gathered.request.spec
    assert spec.command == [
        "python",
        "train.py",
        "--seed",
        "{seed}",
        "--lr",
        "{lr}",
        "--epochs",
        "010",
    ]
    assert set_in(spec) == {
        "name": "lr-{lr}",
        "env": {"AMP": "no", "DEBUG": "", "PYTHON": "3.10"},
        "workdir": True,
        "inputs": {"data": True, "base": "job:7"},
        "classes": ["a100", "h100"],
        "time_limit": 3600,
        "checkpoint_every": 0,
        "no_overlap": True,
        "save": ["out"],
        "on_resume": ["--resume", "{checkpoint}"],
    }
    grid = {param.name: list(param.values) for param in gathered.request.params}
    assert grid == {"seed": ["0", "1", "2", "3", "4"], "lr": ["1e-4", "3.0e-4"]}
    assert list(gathered.uploads["."].tree.nodes) == [b"train.py"]


def test_what_is_given_beside_a_job_file_overrides_it_and_maps_are_merged(folder):
    (folder / "job.yaml").write_text(JOB)
    changes = {"env": {"AMP": "yes"}, "worker": "w1", "save": ["runs"], "no_overlap": False}
    spec = gather(folder / "job.yaml", ["true"], **changes).request.spec
    assert (spec.command, spec.save, spec.no_overlap) == (["true"], ["runs"], False)
    assert (spec.target, spec.classes) == ("w1", [])
    assert (spec.env["AMP"], spec.env["PYTHON"]) == ("yes", "3.10")


def test_a_job_file_can_name_a_script_or_give_its_command_as_one_line(folder):
    (folder / "job.yaml").write_text("script: project/train.py\nargs: --lr 1e-4 --name 'a b'\n")
    request = gather(folder / "job.yaml").request
    assert (request.scripts[0].name, request.spec.command) == (
        "train.py",
        ["--lr", "1e-4", "--name", "a b"],
    )


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("time-limt: 1h", "did you mean time-limit?"),
        ("time-limit: 1:30:00", "write it like 90"),
        ("gpus: two", "not a whole number"),
        ("preemptible: maybe", "neither true nor false"),
        ("workdir: absent", "relative to the job file"),
        ("save: ../out", "not inside the job's folder"),
        ("stop-signal: KILL", "use one of TERM"),
        ("env: [A=1]", "`name: value`"),
        ("env: {A B: 1}", "only letters"),
        ("param: {seed: 4..0}", "rising range"),
        ("secret: {TOKEN: abc}", "only the names"),
        ("name: again", "given twice"),
        ("command: python train.py | tee log", "no shell"),
        ("args: [x]", "belong to a `script`"),
        ("\tgpus: 1", "indent with spaces"),
    ],
)
def test_a_wrong_line_is_refused_with_its_number_and_the_remedy(folder, line, says):
    (folder / "job.yaml").write_text(f"name: first\n\n{line}\n")
    with pytest.raises(InvalidArgumentError, match=r"job\.yaml, line 3: ") as refusal:
        job_file.read(folder / "job.yaml")
    assert says in str(refusal.value)


ENV = """\
# Settings
export A=1
B = "two words"  # a comment
C='a#b'
URL=https://${A}.example.org/${FROM_SHELL}
EMPTY=
HF_TOKEN=hidden-value
WANDB_API_KEY=shown-value
CUDA_VISIBLE_DEVICES=3
"""


@pytest.mark.parametrize("form", SAVED_AS)
def test_an_env_file_is_read_as_dotenv_reads_it(tmp_path, monkeypatch, form):
    monkeypatch.setenv("FROM_SHELL", "x")
    monkeypatch.setenv("HF_TOKEN", "the shell's")
    (tmp_path / ".env").write_bytes(SAVED_AS[form](ENV))
    options, notes = {"env_file": tmp_path / ".env", "secrets": ["HF_TOKEN"], "env": {"C": "c"}}, []
    spec = submission.gather(["true"], (), options, notes.append).request.spec
    assert dict(spec.secrets) == {"HF_TOKEN": "hidden-value"}
    assert dict(spec.env) == {
        "A": "1",
        "B": "two words",
        "C": "c",
        "URL": "https://1.example.org/x",
        "EMPTY": "",
        "WANDB_API_KEY": "shown-value",
    }
    assert "--secret WANDB_API_KEY" in notes[0] and "gpuq sets it" in notes[1]


@pytest.mark.parametrize("line", [b'KEY="hunter2', b"KEY hunter2", b"hunter2", b"KEY=hunter2\xe9"])
def test_a_wrong_line_of_an_env_file_is_named_but_not_quoted(tmp_path, line):
    (tmp_path / ".env").write_bytes(b"A=1\n\n\n" + line + b"\n")
    with pytest.raises(InvalidArgumentError, match=r"\.env, line 4: ") as refusal:
        submission.gather(["true"], (), {"env_file": tmp_path / ".env"}, print)
    assert "hunter2" not in str(refusal.value)


def test_every_field_of_a_spec_is_set_by_an_option_or_an_argument():
    by_options = {option.spec_field for option in TABLE.values()} - {""}
    assert by_options | {"command", "script", "requirements", "git_describe"} == {
        *JobSpec.DESCRIPTOR.fields_by_name
    }
