import asyncio
import grpc

from gpuq_coordinator.state.etcd import Etcd


def test_a_burst_of_renewals_all_succeed_among_many_other_calls(servers):
    async def keep_busy(etcd):
        while True:
            await etcd.range(b"nothing")

    async def renew_all():
        files = (servers.cluster.ca, servers.cluster.key, servers.cluster.certificate)
        credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
        etcd = Etcd([f"127.0.0.1:{servers.config.etcd_port}"], credentials)
        lease = await etcd.grant(60)
        load = asyncio.gather(*(keep_busy(etcd) for _ in range(60)))
        try:
            return await asyncio.gather(*(etcd.renew(each) for each in [lease] * 250 + [1]))
        finally:
            load.cancel()
            await asyncio.gather(load, return_exceptions=True)
            await etcd.close()

    assert asyncio.run(renew_all()) == [True] * 250 + [False]
