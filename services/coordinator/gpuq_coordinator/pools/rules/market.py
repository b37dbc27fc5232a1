"""The pools' part of the state: their records, and what this term has learned from their providers."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.records import Settings, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.v1.pool_pb2 import Offer
from gpuq_sdk.v1.records_pb2 import ClusterRecord, JobRecord, PoolRecord, RentalRecord

_ANY_GPU = cuda.Needs()


class Wish(NamedTuple):
    """What some waiting jobs need of an offer. A provider with many offers searches by it."""

    gpus: int = 0
    vram: int = 0
    models: frozenset[str] = frozenset()
    """If any, the class of the GPU's model must be one of these."""
    ram: int = 0
    software: cuda.Needs = _ANY_GPU
    on_demand: bool = False
    """It cannot be interrupted, although the pool's machines usually can."""


class Listed(NamedTuple):
    """A machine in a provider's list. It may be anyone's."""

    id: str
    label: str
    is_stopped: bool
    """It has been stopped, or has failed to start."""
    message: str = ""
    price: float | None = None
    """What it costs an hour now, if the provider says."""
    started_at: float = 0
    """When its bill began by the provider's clock, if the provider says."""


class Failure(Enum):
    """What is known after a create has failed."""

    UNCLEAR = auto()
    """The machine may exist all the same."""
    REFUSED = auto()
    TAKEN = auto()
    """Someone else has rented that offer, which is no fault."""
    NO_CAPACITY = auto()
    """The provider has no such machine now, although it goes on offering one."""


class Step(Enum):
    """A call to a provider. The value completes the words "could not"."""

    DESTROY = "destroy a machine"
    LIST = "list the machines"
    CREATE = "rent a machine"
    OFFERS = "get offers"


@dataclass
class Meter:
    """What this term has seen of one rental."""

    seen_at: float = 0
    """When its machine was last listed or heard from."""
    missed_at: float = 0
    """Since when the lists have lacked it, or 0."""
    doubted_destroy_at: float = 0
    """When a destroy was last asked for that then reported a failure."""
    charged_at: float = 0
    peak_rate: float = 0
    """The most that its traffic has cost in a second."""
    unstored: float = 0
    """The cost of the traffic that etcd does not know of yet."""
    unfit_since: float = 0
    """Since when none of its workers has been fit for a job, or 0."""


@dataclass
class Market:
    """One pool's offers, and the calls that are under way or have failed."""

    known_since: float
    """When this term first knew the pool. An earlier leader's create may have been sent until then."""
    offers: list[Offer] = field(default_factory=list)
    wishes: tuple[Wish, ...] = ()
    """What the offers were searched by."""
    offers_due_at: float = 0
    listed_at: float = 0
    """When the last whole list was asked for."""
    strays: dict[str, Listed] = field(default_factory=dict)
    """By id, the machines that have one of the pool's labels, but belong to no rental."""
    destroyed: dict[str, float] = field(default_factory=dict)
    """When the provider agreed to destroy each machine that may still be listed."""
    failed_destroys: Counter[str] = field(default_factory=Counter)
    undestroyed: dict[str, str] = field(default_factory=dict)
    """Why the last try to destroy each machine failed."""
    creates: dict[str, float] = field(default_factory=dict)
    """When each rental's create came to an end. That is infinity while it is under way."""
    needed_at: dict[str, float] = field(default_factory=dict)
    """When each rental last had a job, or a waiting job that it would fit."""
    avoided: dict[str, float] = field(default_factory=dict)
    """The hosts that have failed, and until when others are preferred."""
    unserved: Counter[Needs] = field(default_factory=Counter)
    """For each lane, how many machines in a row have joined but could not take its jobs."""
    errors: dict[Step, tuple[str, float]] = field(default_factory=dict)
    """The last failure of each step with its time, until that step has worked again."""
    paused_until: float = 0
    full_at: float = 0
    """When the pool last had as many working machines as it may. Waiting behind those is no bad luck."""
    wanted_since: float = 0
    """Since when some job has been ready, and has had no worker."""
    meters: dict[str, Meter] = field(default_factory=dict)
    """By rental."""
    wants_other_keys: bool = False
    """The coordinator's keys are not those of the account that has the pool's machines."""


class PoolState(State):
    """The core's state, with the pools' tables beside it."""

    PLAIN_TABLES = (*State.PLAIN_TABLES, Table.POOLS, Table.RENTALS)

    def __init__(self, settings: Settings, cluster: ClusterRecord) -> None:
        super().__init__(settings, cluster)
        self.pools: dict[str, PoolRecord] = {}
        self.rentals: dict[str, RentalRecord] = {}
        self.markets: dict[str, Market] = {}
        """None of this is stored, so each term asks anew."""
        self.idle_since: dict[str, float] = {}
        """Since when each of the cluster's own workers has been idle."""

    def meter(self, rental: RentalRecord) -> Meter:
        return self.markets[rental.pool].meters.setdefault(rental.node, Meter())

    def rentals_of(self, pool: str) -> list[RentalRecord]:
        return [rental for rental in self.rentals.values() if rental.pool == pool]

    def jobs_on(self, node: str) -> list[JobRecord]:
        """Those that only upload are among them."""
        held = {job_id for worker in self.workers.nodes.get(node, ()) for job_id in worker.holding}
        return [self.jobs[job_id] for job_id in sorted(held)]


def host_of(offer: Offer) -> str:
    return offer.host or offer.id
