import asyncio
from types import SimpleNamespace

from gpuq_coordinator.state.renewals import Renewals


class SlowStream:
    """One answer in 50 ms, as a stream gets on a busy coordinator. Each TTL is its lease's id."""

    def __init__(self, requests):
        self._requests = requests

    async def __aiter__(self):
        async for request in self._requests:
            await asyncio.sleep(0.05)
            yield SimpleNamespace(TTL=request.ID)

    def cancel(self):
        pass


def test_a_burst_that_one_stream_could_not_carry_in_time_is_all_renewed():
    async def renew_all():
        renewals = Renewals(SlowStream)
        try:
            return await asyncio.gather(*map(renewals.renew, range(500)))
        finally:
            renewals.close()

    assert asyncio.run(renew_all()) == list(range(500))
