"""gpuqctl secret."""

import sys

import click

from gpuq_cli.session import connect
from gpuq_cli.views import output
from gpuq_cli.views.output import Format, formatted, say
from gpuq_sdk.contract.limits import MAX_SECRET
from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import LimitError


@click.group()
def secret() -> None:
    """Stores your secrets, so that `submit --secret NAME` finds them from any machine."""


@secret.command("set")
@click.argument("name")
@click.argument("misplaced", nargs=-1, metavar="")
@formatted
def set_secret(format: Format, name: str, misplaced: tuple[str, ...]) -> None:
    """Stores a secret, which it reads from stdin or a prompt."""
    if misplaced or "=" in name:
        raise click.UsageError(
            "give only the name, so that the value stays out of your shell's history; it is then "
            "read from stdin or a prompt"
        )
    value = click.prompt(name, hide_input=True, err=True) if sys.stdin.isatty() else _from_stdin()
    with connect() as client:
        client.set_secret(name, value)
    format.show({"name": name}, [name], lambda: say(f"Stored {name}; submit with --secret {name}"))


@secret.command("list")
@formatted
def list_secrets(format: Format) -> None:
    """Lists your secrets, without their values."""
    with connect() as client:
        found = client.secrets()
    rows = [
        (e.name, output.date(e.set_at), "its key is missing" if e.locked else "") for e in found
    ]
    nothing = "You have no stored secret; `gpuqctl secret set NAME` stores one."
    format.listing(found, ("NAME", "SET", "NOTE"), rows, nothing)


@secret.command()
@click.argument("name")
@formatted
def rm(format: Format, name: str) -> None:
    """Deletes a secret. Jobs that were submitted with it keep their copy."""
    with connect() as client:
        client.remove_secret(name)
    format.show({"name": name}, [name], lambda: say(f"Removed {name}"))


def _from_stdin() -> str:
    """Drops the line end that `echo` or an editor has added."""
    if len(data := sys.stdin.buffer.read(MAX_SECRET + 3)) > MAX_SECRET + 2:
        raise LimitError(
            f"a secret can have {format_size(MAX_SECRET)}; send a larger file with --input"
        )
    return data.decode("utf-8-sig", "surrogateescape").removesuffix("\n").removesuffix("\r")
