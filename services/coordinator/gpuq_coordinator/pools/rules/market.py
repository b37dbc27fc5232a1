"""The pools' part of the state: their records, and what this term has learned from their providers."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.records import Settings, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.v1.pool_pb2 import Offer
from gpuq_sdk.v1.records_pb2 import ClusterRecord, PoolRecord, RentalRecord


class Wish(NamedTuple):
    """What some waiting jobs need of an offer. A provider with many offers searches by it."""

    gpus: int = 0
    vram: int = 0
    models: frozenset[str] = frozenset()
    """If any, the class of the GPU's model must be one of these."""


class Listed(NamedTuple):
    """A machine in a provider's list. It may be anyone's."""

    id: str
    label: str
    is_stopped: bool


class Failure(Enum):
    """What is known after a create has failed."""

    UNCLEAR = auto()
    """The machine may exist all the same."""
    REFUSED = auto()
    TAKEN = auto()
    """Someone else has rented that offer, which is no fault."""


class Step(Enum):
    """A call to a provider. The value completes the words "could not"."""

    DESTROY = "destroy a machine"
    LIST = "list the machines"
    CREATE = "rent a machine"
    OFFERS = "get offers"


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
    strays: set[str] = field(default_factory=set)
    """The ids of machines that have one of the pool's labels, but belong to no rental."""
    destroyed: dict[str, float] = field(default_factory=dict)
    """When the provider agreed to destroy each machine that may still be listed."""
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


class PoolState(State):
    """The core's state, with the pools' tables beside it."""

    PLAIN_TABLES = (*State.PLAIN_TABLES, Table.POOLS, Table.RENTALS)

    def __init__(self, settings: Settings, cluster: ClusterRecord) -> None:
        super().__init__(settings, cluster)
        self.pools: dict[str, PoolRecord] = {}
        self.rentals: dict[str, RentalRecord] = {}
        self.markets: dict[str, Market] = {}
        """None of this is stored, so each term asks anew."""


def host_of(offer: Offer) -> str:
    return offer.host or offer.id
