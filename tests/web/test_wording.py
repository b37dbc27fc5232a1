"""The page words times, sizes and amounts as the command line does."""

import pytest

from gpuq_cli.views import jobs as job_views
from gpuq_host.program import printable
from gpuq_sdk.contract import units
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.v1 import job_pb2 as pb

pytestmark = pytest.mark.web

NUMBERS = [digits * 10.0**power for digits in (1, 1.23456, 3.6, 9.99999) for power in range(-7, 14)]
LONG_AGO = {"seconds": 1000}
RAN = {"started_at": LONG_AGO, "finished_at": {"seconds": 1004}}
ENDED = {"attempts": [RAN], "finished_at": LONG_AGO, "state": pb.JOB_STATE_FAILED}
JOBS = [
    Job.of(pb.Job(**fields))
    for fields in (
        ENDED,
        ENDED | {"result": {"bytes": 5000}, "params": {"lr": "0.1", "seed": "2"}},
        ENDED | {"redacted": True},
        ENDED | {"attempts": [RAN, RAN | {"outcome": pb.OUTCOME_REJECTED}, RAN]},
        ENDED | {"attempts": []},
        {"attempts": [RAN], "state": pb.JOB_STATE_PENDING_REVIEW},
    )
]
WORDINGS = {
    "duration": (units.format_duration, [0, *NUMBERS]),
    "size": (units.format_size, [int(each) for each in NUMBERS]),
    "dollars": (units.format_dollars, [0, *NUMBERS]),
    "number": (units.format_number, [*NUMBERS, *(-each for each in NUMBERS)]),
    "printable": (printable, ["plain é", "\x1b[1m\x7f\x9b", "a\u202eb\u2066"]),
    "params": (job_views.params, JOBS),
    "saved": (job_views.saved, JOBS),
    "timeTaken": (job_views.time_taken, JOBS),
}


def test_the_page_and_the_command_line_use_the_same_words(rig, page):
    page.goto(rig.web)
    script = """async ([name, values]) => {
      const format = await import(new URL("format.js", document.querySelector("script[type=module]").src));
      return values.map((value) => format[name](value));
    }"""
    on_page = {
        name: page.evaluate(script, [name, to_json(values)])
        for name, (_, values) in WORDINGS.items()
    }
    assert on_page == {name: list(map(word, values)) for name, (word, values) in WORDINGS.items()}
