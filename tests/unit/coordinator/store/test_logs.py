import asyncio

import pytest
import zstandard

from gpuq_coordinator.store import logs as module
from gpuq_coordinator.store.logs import FLUSHES_A_SECOND, IDLE_SECONDS, LogId, Logs


class Bucket(dict):
    async def run(self, work, *arguments):
        return work(*arguments)

    def put(self, key, data):
        self[key] = data

    def sizes(self, prefix):
        return {key.removeprefix(prefix): len(self[key]) for key in self if key.startswith(prefix)}


@pytest.fixture
def wait(monkeypatch):
    passed = [module.clock.now()]
    monkeypatch.setattr(module.clock, "now", lambda: sum(passed))
    return passed.append


def test_many_growing_logs_are_stored_in_turn_at_a_bounded_rate(wait):
    async def check():
        logs = Logs(bucket := Bucket())
        ids = [LogId(f"job{number}", "1") for number in range(5 * FLUSHES_A_SECOND)]
        for turn in range(5):
            for log_id in ids:
                await logs.append(log_id, turn, b"x", store=False)
            wait(5)
            await logs.store_oldest()
            assert len(bucket) == (turn + 1) * FLUSHES_A_SECOND
        assert all(bucket.sizes(log_id.prefix) for log_id in ids)

    asyncio.run(check())


def test_memory_is_freed_of_logs_that_are_only_read_and_never_of_unstored_bytes(wait, monkeypatch):
    monkeypatch.setattr(module, "KEPT_BYTES", 0)

    async def check():
        logs = Logs(bucket := Bucket())
        ended, unstored, growing = (LogId(name, "1") for name in "abc")
        await logs.append(ended, 0, b"text", store=True)
        await logs.append(unstored, 0, b"text", store=False)
        wait(IDLE_SECONDS + 1)
        await logs.append(growing, 0, b"text", store=True)
        assert await logs.read(ended, 0) == b"text"
        logs.forget_unused()
        bucket.clear()
        in_memory = [await logs.read(log_id, 0) for log_id in (ended, unstored, growing)]
        assert in_memory == [b"", b"text", b"text"]

    asyncio.run(check())


def test_a_log_reads_the_same_from_any_offset_of_its_stored_and_unstored_parts():
    async def check():
        logs, log_id, text = Logs(bucket := Bucket()), LogId("job", "1"), b"step 1\n" * 20_000
        await logs.append(log_id, 0, text, store=True)
        await logs.append(log_id, len(text), b"step 2\n", store=False)
        for offset in (0, 3, len(text) - 1, len(text), len(text) + 2, len(text) + 7):
            assert await logs.read(log_id, offset) == (text + b"step 2\n")[offset:]
        assert [zstandard.decompress(each) for each in bucket.values()] == [text]
        assert len(logs._ends[log_id].packed) < len(text) / 10

    asyncio.run(check())
