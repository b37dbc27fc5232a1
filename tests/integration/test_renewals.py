import asyncio
import time

import grpc

from gpuq_coordinator.state.etcd import Etcd


def test_a_burst_of_renewals_all_succeed_on_a_busy_event_loop(servers):
    async def keep_busy():
        while True:
            time.sleep(0.005)
            await asyncio.sleep(0)

    async def renew_all():
        files = (servers.cluster.ca, servers.cluster.key, servers.cluster.certificate)
        credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
        etcd = Etcd([f"127.0.0.1:{servers.config.etcd_port}"], credentials)
        lease = await etcd.grant(60)
        load = asyncio.create_task(keep_busy())
        try:
            return await asyncio.gather(*(etcd.renew(each) for each in [lease] * 1000 + [1]))
        finally:
            load.cancel()
            await etcd.close()

    assert asyncio.run(renew_all()) == [True] * 1000 + [False]
