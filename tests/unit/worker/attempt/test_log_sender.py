import asyncio

from gpuq_sdk.v1.worker_service_pb2 import AppendLogResponse, Fence
from gpuq_worker.attempt.hooks import log as log_sender


class Coordinator(list):
    def call(self, method, request):
        self.append(request.data)
        return AppendLogResponse(next_offset=request.offset + len(request.data), pause_seconds=20)


def test_a_log_that_nobody_follows_is_sent_at_the_pace_that_the_coordinator_asks_for(
    tmp_path, monkeypatch
):
    clock, spool, sent = [0], tmp_path / "spool", Coordinator()
    monkeypatch.setattr(log_sender, "now", lambda: clock[0])
    monkeypatch.setattr(log_sender, "FIRST_STORE_SECONDS", 0)

    async def at_once(work, *arguments):
        work(*arguments)

    async def check():
        sender = log_sender.LogSender(spool, Fence(), sent)
        sending = asyncio.create_task(sender.run())
        for clock[0], text in ((0, "a"), (6, "ab"), (19, "abc"), (21, "abcd")):
            spool.write_text(text)
            for _ in range(10):
                await asyncio.sleep(0)
        sending.cancel()

    monkeypatch.setattr(asyncio, "to_thread", at_once)
    asyncio.run(check())
    assert sent == [b"a", b"bcd"]
