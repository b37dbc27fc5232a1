import asyncio
from functools import partial
from types import SimpleNamespace

from gpuq_coordinator.etcd import renewals as module
from gpuq_coordinator.etcd.renewals import MAX_STREAMS, Renewals


class Stream:
    """It notes how many renewals it carries. Each TTL is its lease's id."""

    def __init__(self, streams, requests):
        self._requests, self.carried = requests, 0
        streams.append(self)

    async def __aiter__(self):
        async for request in self._requests:
            await asyncio.sleep(0)
            self.carried += 1
            yield SimpleNamespace(TTL=request.ID)

    def cancel(self):
        pass


def test_a_burst_of_renewals_is_spread_evenly_over_many_streams(monkeypatch):
    monkeypatch.setattr(module, "STALL_SECONDS", 3600)
    streams, count = [], 8 * MAX_STREAMS

    async def renew_all():
        renewals = Renewals(partial(Stream, streams))
        try:
            return await asyncio.gather(*map(renewals.renew, range(count)))
        finally:
            renewals.close()

    assert asyncio.run(renew_all()) == list(range(count))
    assert len(streams) > 10 and {stream.carried for stream in streams} == {8}
