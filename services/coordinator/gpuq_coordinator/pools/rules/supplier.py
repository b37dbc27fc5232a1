"""The pools' answers to the core, and what they make of its news."""

import math

from gpuq_coordinator.pools.rules import bills, estimates, homecoming, pool_specs, rentals, views
from gpuq_coordinator.pools.rules.market import Market, PoolState
from gpuq_coordinator.rules.model import requirements
from gpuq_coordinator.rules.model.lanes import Needs
from gpuq_coordinator.rules.model.records import Settings, Table
from gpuq_coordinator.rules.model.supplier import Supplier, Terms
from gpuq_sdk.errors import AlreadyExistsError
from gpuq_sdk.v1.fleet_pb2 import Traffic
from gpuq_sdk.v1.records_pb2 import ClusterRecord, JobRecord, WorkerRecord


def state_with_pools(settings: Settings, cluster: ClusterRecord) -> PoolState:
    state = PoolState(settings, cluster)
    state.supplier = _Pools(state)
    return state


class _Pools(Supplier):
    """A rental's node and its token have the same name."""

    def __init__(self, state: PoolState) -> None:
        self._state = state

    def owns(self, node: str) -> bool:
        return node in self._state.rentals

    def terms(self, token: str) -> Terms:
        if (rental := self._state.rentals.get(token)) is None:
            return Terms()
        return pool_specs.terms(self._state.pools[rental.pool].spec, rental.offer)

    def seconds_left(self, now: float, node: str) -> float | None:
        if (rental := self._state.rentals.get(node)) is None:
            return None
        paid = bills.paid_seconds(self._state, now, self._state.pools[rental.pool])
        return paid - bills.PAID_TO_KEEP if paid < math.inf else None

    def checkpoint_cost(self, job: JobRecord) -> float:
        return bills.checkpoint_cost(self._state, job)

    def checkpoint_seconds(self, job: JobRecord) -> float:
        state = self._state
        if not (state.rentals and (cost := bills.checkpoint_cost(state, job))):
            return 0
        shares = job.attempts[-1].shares
        rented = (state.rentals[each.node] for each in shares if each.node in state.rentals)
        losses = sum(
            1 / estimates.hours_between_losses(state.pools[r.pool], r.offer) for r in rented
        )
        return estimates.interval(cost, sum(each.price for each in shares), 1 / losses)

    def explain(self, now: float, needs: Needs) -> list[str]:
        return views.explain(self._state, now, needs)

    def outlook(self) -> str:
        return ", or a pool rents one" if self._state.pools else ""

    def check_hello(self, token: str, node: str) -> None:
        if token != node and (self.owns(token) or self.owns(node)):
            raise AlreadyExistsError("a rented machine's name and token serve only that machine")

    def note_hello(self, now: float, record: WorkerRecord) -> None:
        if (rental := self._state.rentals.get(record.token)) is None:
            return
        record.info.price = pool_specs.unit_price(rental.offer)
        if rental.state == rentals.STARTING:
            rental.state = rentals.RUNNING
            rental.joined_at = now
            self._state.markets[rental.pool].needed_at[rental.node] = now
            self._state.touch(Table.RENTALS, rental.node)

    def note_start(self, now: float, job: JobRecord, node: str) -> None:
        state = self._state
        if (rental := state.rentals.get(node)) is None:
            return
        market = state.markets[rental.pool]
        market.needed_at[node] = now
        market.unserved.pop(requirements.needs_of(state, job), None)
        if not rental.used:
            rental.used = True
            state.pools[rental.pool].failures = 0
            state.touch(Table.RENTALS, node)
            state.touch(Table.POOLS, rental.pool)

    def note_traffic(self, now: float, node: str, traffic: Traffic) -> None:
        if (rental := self._state.rentals.get(node)) is not None:
            bills.note_traffic(self._state, now, rental, traffic)

    def note_upload(self, now: float, job: JobRecord, rank: int, size: int) -> None:
        node = self._state.runs[job.id].members[rank].lead.node
        if (rental := self._state.rentals.get(node)) is not None:
            bills.note_upload(self._state, now, rental, job, size)

    def note_work(self, node: str, *, is_lost: bool) -> None:
        state = self._state
        if (rental := state.rentals.get(node)) is None:
            return
        if is_lost and not rental.has_failed:
            rental.has_failed = True
            state.touch(Table.RENTALS, node)
        elif not (is_lost or rental.is_useful):
            rental.is_useful = True
            state.pools[rental.pool].wasted = 0
            state.touch(Table.RENTALS, node)
            state.touch(Table.POOLS, rental.pool)

    def begin_term(self, now: float) -> None:
        self._state.markets = {name: Market(now, wanted_since=now) for name in self._state.pools}

    def review(self, now: float) -> None:
        for pool in self._state.pools.values():
            rentals.review(self._state, now, pool)
        homecoming.review(self._state, now)
