"""Pools and their machines, as text for people."""

from collections import Counter
from typing import TYPE_CHECKING

import click

from gpuq_cli.views import output
from gpuq_cli.views.output import age, say
from gpuq_sdk.contract.units import format_dollars, plural

if TYPE_CHECKING:
    from gpuq_sdk.models.pools import Machine, Pool


def summary(pool: "Pool") -> str:
    machines = f"{len(pool.machines)} of {plural(pool.max_nodes, 'machine')}"
    money = f"{format_dollars(pool.rate)}/h, {_spent(pool)} spent"
    return "; ".join(filter(None, [f"pool {pool.name}: {machines}, {money}", _detail(pool)]))


def awaited(pools: "list[Pool]") -> str:
    """What keeps these pools' machines from having gone."""
    states = Counter(machine.state.lower() for pool in pools for machine in pool.machines)
    tally = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
    errors = (f"pool {pool.name} {pool.error}" for pool in pools if pool.error)
    return "; ".join(filter(None, [tally and f"waiting for machines: {tally}", *errors]))


def tables(pools: "list[Pool]") -> None:
    if not pools:
        say("No pools. `gpuqctl pool add --help` says how to make one.")
        return
    output.table(
        ("POOL", "PROVIDER", "MACHINES", "MAX PRICE", "RATE", "SPENT", "DETAIL"), map(_row, pools)
    )
    if machines := [machine for pool in pools for machine in pool.machines]:
        click.echo()
        header = ("NODE", "ID", "STATE", "GPUS", "RATE", "COST", "AGE", "DETAIL")
        output.table(header, map(_machine_row, machines))


def _row(pool: "Pool") -> tuple[str, ...]:
    count, rate = f"{len(pool.machines)}/{pool.max_nodes}", f"{format_dollars(pool.rate)}/h"
    most = format_dollars(pool.max_price)
    return pool.name, pool.provider, count, most, rate, _spent(pool), _detail(pool)


def _machine_row(machine: "Machine") -> tuple[object, ...]:
    offer = machine.offer
    gpus = f"{offer.gpus} x {offer.gpu_model}" if offer.gpus else ""
    rate = f"{format_dollars(offer.price)}/h" if offer.price else ""
    rest = (
        format_dollars(machine.cost) if machine.node else "",
        age(machine.created_at),
        machine.message,
    )
    return (machine.node, machine.id, machine.state, gpus, rate, *rest)


def _spent(pool: "Pool") -> str:
    return format_dollars(pool.spent) + (
        f" of {format_dollars(pool.budget)}" if pool.budget else ""
    )


def _detail(pool: "Pool") -> str:
    return pool.error or ("being removed" if pool.removing else "")
