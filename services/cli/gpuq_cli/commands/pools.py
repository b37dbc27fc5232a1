"""gpuqctl pool."""

import time
from typing import Any

import click

from gpuq_cli import completion
from gpuq_cli.session import connect
from gpuq_cli.views import output
from gpuq_cli.views import pools as pool_views
from gpuq_cli.views.output import Format, formatted, note, say
from gpuq_host.program import DOLLARS, DURATION, SIZE
from gpuq_sdk.contract.units import format_dollars, format_size, plural

POLL_SECONDS = 0.25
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
@option("--budget", type=DOLLARS, help="The most that the pool may ever spend. Default: no limit.")
@option("--gpu", multiple=True, metavar="MODEL", help="Rent only this model; may be repeated.")
@option("--on-demand", is_flag=True, help="Rent machines that cannot be interrupted.")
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
    if not all("=" in pair for pair in pairs):
        raise click.UsageError("write each --option as KEY=VALUE")
    options = dict(pair.split("=", 1) for pair in pairs)
    with connect() as client:
        budgets = [each.budget for each in client.pools() if each.name == name.lower()]
        made = client.add_pool(name, options=options, **settings)
    if any(budgets) and not made.budget:
        note("this has removed the pool's budget; to keep one, run it again with --budget")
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
    """Shows what the pool would rent now, the cheapest GPU-hour first. It rents nothing."""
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
            )
            for each in found[:OFFERS_SHOWN]
        )
        output.table(("OFFER", "GPUS", "VRAM", "A GPU-HOUR", "AN HOUR"), rows)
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
    name, told = name.lower(), ""
    with connect() as client:
        client.remove_pool(name, now=now)
        while wait and (left := [each for each in client.pools() if each.name == name]):
            if told != (told := pool_views.awaited(left)) and told:
                note(told)
            time.sleep(POLL_SECONDS)
    message = (
        f"Removed {name}" if wait else f"Removing {name}; `gpuqctl pool list` shows what is left"
    )
    format.show({"name": name, "removed": wait}, [name], lambda: say(message))
