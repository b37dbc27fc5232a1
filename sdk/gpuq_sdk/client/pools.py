"""The client's calls about pools, nodes and upgrades."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuq_sdk.contract import install
from gpuq_sdk.contract.limits import MAX_POOL_NODES
from gpuq_sdk.contract.selection import utf8
from gpuq_sdk.contract.units import parse_duration, parse_size
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.models.jobs import Worker
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1 import pool_pb2

if TYPE_CHECKING:
    from gpuq_sdk.models.pools import Node, Offer, Pool


class PoolCalls:
    """The client's calls about pools, nodes and upgrades. Money is in dollars."""

    _connection: Connection
    _note: Callable[[str], None]

    def install_line(self, join: str, flags: Sequence[str] = (), *, web_address: str = "") -> str:
        """The line of sh that joins a bare Linux machine with this worker's join string.

        `web_address` is the HOST:PORT at which that machine reaches the web port, as through a tunnel.
        """
        cluster = self._summary()
        if not cluster.installer.urls:
            raise StateError("the coordinator serves no HTTP; start it without --web-listen off")
        if web_address:
            scheme = "https" if cluster.installer.pin else "http"
            cluster.installer.urls[:] = [f"{scheme}://{web_address}/join"]
        return install.line(cluster.installer, join, flags)

    def upgrade(self, target: str = "") -> None:
        """Asks workers to move to the coordinator's version. `workers` shows how each one fares."""
        request = api.UpgradeWorkersRequest(target=utf8(target), request_id=secrets.token_hex(8))
        self._connection.call(lambda to: to.fleet.UpgradeWorkers, request)

    def nodes(self, *, departed: bool = False) -> "list[Node]":
        from gpuq_sdk.models.pools import Node

        request, found = api.ListNodesRequest(departed=departed), []
        while True:
            page = self._connection.call(lambda to: to.fleet.ListNodes, request)
            found += [Node.of(node) for node in page.nodes]
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def remove_node(self, node: str, *, now: bool = False) -> list[Worker]:
        """Drains a node and stops its workers. Repeat it until it returns no worker."""
        request = api.RemoveNodeRequest(node=utf8(node), now=now)
        response = self._connection.call(lambda to: to.fleet.RemoveNode, request)
        return [Worker.of(worker) for worker in response.workers]

    def add_pool(
        self,
        name: str,
        *,
        provider: str,
        max_nodes: int,
        max_price: float,
        gpu: Sequence[str] = (),
        on_demand: bool = False,
        shared_network: bool = False,
        trusted: bool | None = None,
        idle: str | float = "5m",
        join_timeout: str | float = "10m",
        budget: float | None = None,
        disk: str | int = 0,
        image: str = "",
        options: Mapping[str, str] | None = None,
    ) -> "Pool":
        """Makes a pool, or replaces the limits and filters of the one with this name."""
        if not 1 <= max_nodes <= MAX_POOL_NODES:
            raise InvalidArgumentError(f"--max-nodes must be from 1 to {MAX_POOL_NODES:,}")
        # On the wire, 0 stands for the default, and for no budget.
        if budget == 0 or not (parse_duration(idle) and parse_duration(join_timeout)):
            raise InvalidArgumentError("--budget, --idle and --join-timeout must be more than 0")
        spec = pool_pb2.PoolSpec(
            name=utf8(name),
            provider=utf8(provider),
            max_nodes=max_nodes,
            max_price=max_price,
            gpu_models=map(utf8, [gpu] if isinstance(gpu, str) else gpu),
            on_demand=on_demand,
            shared_network=shared_network,
            trusted=trusted,
            idle_seconds=parse_duration(idle),
            join_timeout_seconds=parse_duration(join_timeout),
            budget=budget or 0,
            disk_bytes=parse_size(disk),
            image=utf8(image),
            options={utf8(key): utf8(value) for key, value in (options or {}).items()},
        )
        response = self._connection.call(lambda to: to.fleet.AddPool, api.AddPoolRequest(spec=spec))
        for warning in response.warnings:
            self._note(warning)
        return _pools([response.pool])[0]

    def pools(self) -> "list[Pool]":
        request = api.ListPoolsRequest()
        return _pools(self._connection.call(lambda to: to.fleet.ListPools, request).pools)

    def offers(self, pool: str) -> "list[Offer]":
        """What the pool would rent now, the cheapest GPU-hour first."""
        from gpuq_sdk.models.pools import Offer

        request = api.ListOffersRequest(pool=utf8(pool))
        response = self._connection.call(lambda to: to.fleet.ListOffers, request)
        return [Offer.of(offer) for offer in response.offers]

    def remove_pool(self, name: str, *, now: bool = False) -> None:
        """Drains and releases its machines. The pool is listed until the provider has none."""
        request = api.RemovePoolRequest(pool=utf8(name), now=now)
        self._connection.call(lambda to: to.fleet.RemovePool, request)

    def release_machines(self) -> "list[Pool]":
        """Moves the jobs off all rented machines and releases those. Renting pauses for a minute."""
        request = api.ReleaseMachinesRequest()
        return _pools(self._connection.call(lambda to: to.fleet.ReleaseMachines, request).pools)

    def _summary(self) -> api.GetClusterResponse:
        return self._connection.call(lambda to: to.fleet.GetCluster, api.GetClusterRequest())


def _pools(found: Sequence[pool_pb2.Pool]) -> "list[Pool]":
    if not found:  # Most clusters have none, and `status` then starts sooner.
        return []
    from gpuq_sdk.models.pools import Pool

    return [Pool.of(pool) for pool in found]
