"""The last lines of a log are those that a terminal would show."""

import asyncio

import pytest

from gpuq_coordinator.store.logs import LogId, Logs
from gpuq_sdk.contract.limits import LOG_BLOCK
from tests.unit.coordinator.store.test_logs import Bucket

NESTED = b"".join(
    b"\repoch %d" % epoch + b"".join(b"\n\rbatch %4d\x1b[A" % i for i in range(9000))
    for epoch in range(9)
)
RICH = b"top\nbottom" + b"".join(
    b"\r\x1b[2K\x1b[1A\x1b[2Ktop %d\nbottom %d" % (i, i) for i in range(30_000)
)


def tail(data, count):
    async def read():
        logs, log_id = Logs(Bucket()), LogId("job", "1")
        for start in range(0, len(data), LOG_BLOCK):
            await logs.append(log_id, start, data[start : start + LOG_BLOCK], store=False)
        return await logs.tail(log_id, len(data), count)

    return asyncio.run(read())


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        (b"a\tb \xff\r\n\nc", b"a\tb \xff\r\n\nc"),
        (NESTED, b"epoch 8\nbatch 8999"),
        (RICH + b"\n", b"top 29999\nbottom 29999\n"),
        (b"50%\r99%\r\x1b[0m\n", b"99%\n"),
        (b"1/9\b\b\b2/9\b\b\b3/9\n", b"3/9\n"),
        (b"\x1b[1mbold\x1b(B\x1b[m plain\n", b"bold plain\n"),
        (b"\x1b]8;;https://example.org\x1b\\link\x1b]8;;\x1b\\ after\n", b"link after\n"),
        ("\r長い線\r短い\x1b[K\n".encode(), "短い\n".encode()),
        ("\rjoin\u200der \x9b1m\n".encode(), "join\u200der 1m\n".encode()),
        (b"odd \x1b[1;2;3A\x1b[?5;1K\x1b[9Jcodes\n", b"odd codes\n"),
    ],
    ids=range(10),
)
def test_redraws_and_codes_push_no_line_out_and_leave_no_junk(printed, shown):
    found = tail(b"first\n" + printed, 5)
    assert b"".join(found.lines) == b"first\n" + shown and not found.is_cut


def test_the_cursor_is_put_back_for_the_output_that_follows():
    found = tail(b"a\nb\nc\n" + NESTED, 3)
    assert found == ([b"c\n", b"epoch 8\n", b"batch 8999"], b"\x1b[1A\x1b[11G", True)


def test_one_line_of_a_nested_bar_is_the_lowest():
    assert tail(b"a\n" + NESTED + b"\r" + b"x" * 10, 1).lines == [b"batch 8999"]


def test_many_lines_across_blocks_come_whole():
    lines = [b"\x1b[32mline\x1b[0m %d\n" % i for i in range(100_000)]
    assert tail(b"".join(lines), 60_000).lines == [b"line %d\n" % i for i in range(40_000, 100_000)]


@pytest.mark.parametrize("start", [b"\x1b[H\x1b[2J", b"\x1b[2K\x1b[1G"])
def test_a_screen_that_is_redrawn_too_often_to_emulate_still_shows_its_last_frame(start):
    found = tail(
        b"".join(start + b"step %d" % i + b"\n" * (b"H" in start) for i in range(100_000)), 9
    )
    assert found.lines[-1].strip() == b"step 99999" and len(found.lines) <= 2
