"""How the command line shows the table of options."""

import re

import pytest
from click.testing import CliRunner

from gpuq_cli.main import gpuqctl
from gpuq_cli.views.jobs import show_job
from gpuq_sdk.contract import request
from gpuq_sdk.contract.options import TABLE, Group
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.v1 import job_pb2 as pb


@pytest.mark.parametrize("command", ["submit", "rerun"])
def test_help_lists_each_flag_once_under_its_purpose_with_the_common_ones_first(command):
    text = CliRunner().invoke(gpuqctl, [command, "--help"]).output
    parts = re.split(r"^(\w.*):$", text, flags=re.M)[1:]
    flags = [re.findall(r"^  (--[a-z-]+)", part, re.M) for part in parts[1::2]]
    sections = dict(zip(parts[::2], flags, strict=True))
    assert list(sections) == [group.value for group in Group]
    assert not re.search(r"^  [^- ]", "".join(parts), re.M), "an argument is listed as an option"
    assert flags[0][0] == "--workdir" and "--follow" in flags[0]
    for option in filter(lambda each: each.flag, TABLE.values()):
        assert [title for title in sections if option.flag in sections[title]] == [
            option.group.value
        ]


def test_status_words_the_options_that_a_job_has(capsys):
    options = {
        "gpus": 2,
        "nodes": 3,
        "vram": "80G",
        "classes": "lab",
        "env": {"A": "b c"},
        "grace": 9,
    }
    options |= {"retries": 2, "time_limit": 90, "no_overlap": True, "stop_signal": "USR1"}
    spec = request.build(["true"], options | {"secrets": {"KEY": "hidden"}}).spec
    spec.inputs.extend([pb.Input(name="data"), pb.Input(name="model", job_id=7)])
    show_job(Job.of(pb.Job(id=1, state=pb.JOB_STATE_QUEUED, spec=spec)))
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "env         A='b c' KEY=(secret)",
        "inputs      data, model (job 7)",
        "needs       3 nodes, 2 GPUs on each, 80 GiB GPU memory, class lab",
        "options     2 retries, time limit 1m30s, no overlap, stop signal USR1",
    ]
