"""gpuqctl pool."""

import math
from typing import Any

import click

from gpuq_cli import completion
from gpuq_cli.nodes import first_try, waiting
from gpuq_cli.session import connect
from gpuq_cli.views import output
from gpuq_cli.views import pools as pool_views
from gpuq_cli.views.output import Format, formatted, note, say
from gpuq_host.program import DOLLARS, DURATION, REFUSED, SIZE, Parsed
from gpuq_sdk.contract.units import format_dollars, format_size, parse_dollars, plural

OFFERS_SHOWN = 20
option = click.option
NAME = click.argument("name", shell_complete=completion.pools)


@click.group()
def pool() -> None:
    """Rents machines while jobs wait, and releases them when they are idle."""


@pool.command()
@NAME
@option("--provider", required=True, metavar="P", help="vast, ec2, or NAME for gpuq-provider-NAME.")
@option("--max-nodes", required=True, type=int, metavar="N", help="The most machines at one time.")
@option("--max-price", required=True, type=DOLLARS, help="The most for each GPU-hour.")
@option(
    "--budget",
    type=Parsed("dollars", lambda text: math.inf if text == "none" else parse_dollars(text)),
    help="The most that the pool may ever spend, or none. Default: what it had.",
)
@option("--gpu", multiple=True, metavar="MODEL", help="Rent only this model; may be repeated.")
@option("--on-demand", is_flag=True, help="Rent machines that cannot be interrupted.")
@option(
    "--on-demand-after",
    type=DURATION,
    default="0",
    help="Rent such a one for a job that has waited so long, or keeps losing machines.",
)
@option("--shared-network", is_flag=True, help="Its machines reach each other, as --nodes needs.")
@option(
    "--trusted/--no-trusted",
    default=None,
    help="Its machines may get jobs that have secrets. Default: only on ec2.",
)
@option("--idle", type=DURATION, default="5m", help="Release a machine after this long idle (5m).")
@option(
    "--join-timeout", type=DURATION, default="10m", help="Or if it has not joined by then (10m)."
)
@option("--disk", type=SIZE, default="0", help="Each machine's disk. Default: the provider's.")
@option("--image", default="", metavar="I", help="The machines' image. Default: the provider's.")
@option("--option", "pairs", multiple=True, metavar="K=V", help="A setting of the provider.")
@formatted
def add(format: Format, name: str, pairs: tuple[str, ...], **settings: Any) -> None:
    """Makes a pool, or replaces the settings of the one with this name. Money is in dollars."""
    with connect() as client:
        made = client.add_pool(name, options=_options(pairs), **settings)
    if made.error:
        note(f"the pool {made.error}")

    def tell() -> None:
        budget = f"{format_dollars(made.budget)} in all" if made.budget else "with no --budget"
        say(
            f"While jobs wait, the pool {made.name} rents up to {plural(made.max_nodes, 'machine')} "
            f"at up to {format_dollars(made.max_price)} a GPU-hour, {budget}."
        )
        if not made.trusted:
            say(f"A job with secrets goes there only with --class {made.name}.")

    format.show(made, [made.name], tell)


@pool.command("try")
@option("--provider", required=True, metavar="P", help="vast, ec2, or NAME for gpuq-provider-NAME.")
@option("--max-price", required=True, type=DOLLARS, help="The most for each GPU-hour.")
@option("--budget", type=DOLLARS, default="1", help="The most that the try may cost ($1).")
@option("--gpu", multiple=True, metavar="MODEL", help="Rent only this model; may be repeated.")
@option("--disk", type=SIZE, default="0", help="The machine's disk. Default: the provider's.")
@option("--image", default="", metavar="I", help="The machine's image. Default: the provider's.")
@option("--option", "pairs", multiple=True, metavar="K=V", help="A setting of the provider.")
@option("--no-torch", is_flag=True, help="Install nothing, and train in plain Python.")
def try_pool(pairs: tuple[str, ...], no_torch: bool, **settings: Any) -> int:
    """Rents one machine, tests it, trains through a forced loss, releases it, and prints the cost."""
    with connect() as client:
        is_good = first_try.run(
            client, {"options": _options(pairs), **settings}, with_torch=not no_torch
        )
    return 0 if is_good else REFUSED


def _options(pairs: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.UsageError("write each --option as KEY=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


@pool.command()
@NAME
@formatted
def resume(format: Format, name: str) -> None:
    """Lets a pool rent again that has stopped, since its machines did no useful work."""
    with connect() as client:
        resumed = client.resume_pool(name)
    format.show(resumed, [resumed.name], lambda: say(f"The pool {resumed.name} rents again."))


@pool.command("list")
@formatted
def list_pools(format: Format) -> None:
    """Shows each pool's machines, what they cost, and the provider's last error."""
    with connect() as client:
        pools = client.pools()
    format.show(pools, (each.name for each in pools), lambda: pool_views.tables(pools))


@pool.command()
@NAME
@formatted
def offers(format: Format, name: str) -> None:
    """Shows what the pool would rent now, the best for a usual job first. It rents nothing."""
    with connect() as client:
        found = client.offers(name)

    def tell() -> None:
        if not found:
            say("No offer is within the pool's --gpu and --max-price.")
            return
        rows = (
            (
                each.id,
                f"{each.gpus} x {each.gpu_model}" if each.gpus else "none",
                format_size(each.vram_bytes) if each.vram_bytes else "",
                format_dollars(each.price / max(each.gpus, 1)),
                format_dollars(each.price),
                format_dollars(each.price_per_gb_out) if each.price_per_gb_out else "",
                f"{each.mbit_out:,.0f}" if each.mbit_out else "",
                each.cuda_version,
            )
            for each in found[:OFFERS_SHOWN]
        )
        header = (
            "OFFER",
            "GPUS",
            "VRAM",
            "A GPU-HOUR",
            "AN HOUR",
            "A GB OUT",
            "MBIT/S OUT",
            "CUDA",
        )
        output.table(header, rows)
        if found[OFFERS_SHOWN:]:
            say(f"... and {len(found) - OFFERS_SHOWN} more; --json lists all")

    format.show(found, (each.id for each in found), tell)


@pool.command()
@NAME
@option("--now", is_flag=True, help="Checkpoint and move the running jobs.")
@option("--wait", is_flag=True, help="Return when the provider lists none of its machines.")
@formatted
def rm(format: Format, name: str, now: bool, wait: bool) -> None:
    """Stops renting, lets the running jobs finish, destroys the machines and deletes the pool."""
    name = name.lower()
    with connect() as client:
        client.remove_pool(name, now=now)
        if wait:
            waiting.remove_pool(client, name)
    message = (
        f"Removed {name}" if wait else f"Removing {name}; `gpuqctl pool list` shows what is left"
    )
    format.show({"name": name, "removed": wait}, [name], lambda: say(message))
