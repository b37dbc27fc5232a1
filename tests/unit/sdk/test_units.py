import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuq_sdk.contract.machines.gpu_models import model_class
from gpuq_sdk.contract.units import (
    GIB,
    MIB,
    format_duration,
    format_ids,
    parse_duration,
    parse_size,
)
from gpuq_sdk.contract.values import param_values
from gpuq_sdk.errors import InvalidArgumentError


def test_durations_and_sizes_read_as_documented():
    texts = ["90", "90s", "5m", "1h30m", "2d", "1.5H", "250ms"]
    assert list(map(parse_duration, texts)) == [90, 90, 300, 5400, 172800, 5400, 0.25]
    assert list(map(parse_size, ["512M", "24G", "24gb", "24GiB", "1.5 g"])) == [
        512 * MIB,
        *[24 * GIB] * 3,
        1.5 * GIB,
    ]


@pytest.mark.parametrize("parse", [parse_duration, parse_size])
@pytest.mark.parametrize("text", ["", "soon", "-5", "1h30", "1,5m", "nan", "1e9", "5x", "1:30:00"])
def test_anything_else_is_refused_with_an_example(parse, text):
    with pytest.raises(InvalidArgumentError, match="write it like"):
        parse(text)


@given(st.floats(0, 1e8))
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.06, abs=0.06)


def test_parameter_lists_and_ranges():
    assert param_values("k", "-1..1,7, a") == ["-1", "0", "1", "7", "a"]
    assert param_values("k", "08..10") == ["08", "09", "10"]
    assert param_values("k", "../a,1e-3") == ["../a", "1e-3"]


def test_ids_are_listed_as_ranges():
    assert format_ids([12, 2, 3, 4, 9]) == "jobs 2-4, 9 and 12"


def test_a_gpu_models_class_is_its_short_name():
    models = {
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA A100-SXM4-40GB": "a100",
        "Tesla V100-SXM2-16GB": "v100",
        "NVIDIA GeForce RTX 3080 Ti": "rtx3080ti",
        "NVIDIA RTX A6000": "rtxa6000",
        "NVIDIA GB10": "gb10",
    }
    assert {model: model_class(model) for model in models} == models
