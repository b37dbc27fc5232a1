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

    @classmethod
    def of(cls, offer: pool_pb2.Offer) -> "Offer":
        return cls(offer.id, offer.gpu_model, offer.gpus, offer.vram_bytes, offer.price)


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
        )
