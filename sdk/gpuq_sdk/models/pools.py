"""What the client returns about pools and nodes. Money is in dollars."""

from dataclasses import dataclass
from datetime import UTC, datetime

from gpuq_sdk.models.wire import name_of, time_of
from gpuq_sdk.v1 import fleet_pb2, pool_pb2


@dataclass(frozen=True)
class Offer:
    """A machine that a provider has for rent."""

    id: str
    gpu_model: str
    gpus: int
    vram_bytes: int
    price: float
    """For an hour of the whole machine."""
    price_per_gb_out: float = 0
    price_per_gb_in: float = 0
    mbit_out: float | None = None
    mbit_in: float | None = None
    ram_bytes: int | None = None
    cuda_version: str | None = None
    compute_capability: float | None = None
    on_demand: bool = False

    @classmethod
    def of(cls, offer: pool_pb2.Offer) -> "Offer":
        return cls(
            id=offer.id,
            gpu_model=offer.gpu_model,
            gpus=offer.gpus,
            vram_bytes=offer.vram_bytes,
            price=offer.price,
            price_per_gb_out=offer.price_per_gb_out,
            price_per_gb_in=offer.price_per_gb_in,
            mbit_out=offer.mbit_out or None,
            mbit_in=offer.mbit_in or None,
            ram_bytes=offer.ram_bytes or None,
            cuda_version=offer.cuda_version or None,
            compute_capability=offer.compute_capability or None,
            on_demand=offer.on_demand,
        )


@dataclass(frozen=True)
class Machine:
    """One rental of a pool."""

    node: str
    id: str | None
    label: str
    state: str
    message: str
    offer: Offer
    created_at: datetime
    cost: float = 0

    @classmethod
    def of(cls, machine: pool_pb2.Machine) -> "Machine":
        return cls(
            node=machine.node,
            id=machine.id or None,
            label=machine.label,
            state=name_of(pool_pb2.RentalState, machine.state, "RENTAL_STATE_") or "UNSPECIFIED",
            message=machine.message,
            offer=Offer.of(machine.offer),
            created_at=machine.created_at.ToDatetime(UTC),
            cost=machine.cost,
        )


@dataclass(frozen=True)
class Pool:
    """A pool, with the machines that it has now."""

    name: str
    provider: str
    max_nodes: int
    max_price: float
    budget: float | None
    gpu_models: list[str]
    machines: list[Machine]
    rate: float
    """What its machines cost an hour."""
    spent: float
    error: str | None
    removing: bool
    trusted: bool = False
    """Its machines may get jobs that have secrets."""
    stopped: bool = False
    """It rents nothing until `resume_pool`, since its machines did no useful work."""

    @classmethod
    def of(cls, pool: pool_pb2.Pool) -> "Pool":
        spec = pool.spec
        return cls(
            name=spec.name,
            provider=spec.provider,
            max_nodes=spec.max_nodes,
            max_price=spec.max_price,
            budget=spec.budget or None,
            gpu_models=list(spec.gpu_models),
            machines=[Machine.of(machine) for machine in pool.machines],
            rate=pool.rate,
            spent=pool.spent,
            error=pool.error or None,
            removing=pool.removing,
            trusted=spec.trusted,
            stopped=pool.stopped,
        )


@dataclass(frozen=True)
class Node:
    """A machine that is, or was, in the cluster."""

    name: str
    workers: list[str]
    gpu_models: list[str]
    pool: str | None
    cost: float | None
    departed_at: datetime | None
    message: str
    traffic_cost: float = 0
    """The part of `cost` that traffic came to."""
    last_lines: str = ""
    """What a machine that failed to start printed last. Only admins get it."""

    @classmethod
    def of(cls, node: fleet_pb2.Node) -> "Node":
        return cls(
            name=node.name,
            workers=[info.name for info in node.workers],
            gpu_models=[info.gpu.model for info in node.workers if info.HasField("gpu")],
            pool=node.pool or None,
            cost=node.cost if node.pool else None,
            departed_at=time_of(node, "departed_at"),
            message=node.message,
            traffic_cost=node.traffic_cost,
            last_lines=node.last_lines,
        )
