"""gpuqctl token."""

import json
import shlex
from contextlib import suppress
from datetime import datetime
from importlib import metadata

import click

from gpuq_cli import completion
from gpuq_cli.session import connect
from gpuq_cli.views import output
from gpuq_cli.views.output import Format, formatted, note, say
from gpuq_host.program import DURATION
from gpuq_sdk import join as joins
from gpuq_sdk.contract.limits import DISTRIBUTION, ROLES, version
from gpuq_sdk.errors import StateError

VENV = "~/.gpuq-venv"


@click.group()
def token() -> None:
    """Makes, lists and revokes the tokens of users and nodes."""


@token.command()
@click.option("--role", required=True, type=click.Choice(ROLES), help="What it may do.")
@click.option("--name", required=True, metavar="N", help="Its name; for a person, their user name.")
@click.option(
    "--expires", type=DURATION, default="0", help="Its life, such as 7d. Default: no end."
)
@formatted
def create(format: Format, role: str, name: str, expires: float) -> None:
    """Makes a token, and prints what to paste on the machine that will use it."""
    with connect() as client:
        text = client.create_token(name, role, expires=expires)
        line = None
        if role == "worker":
            with suppress(StateError):  # The coordinator serves no HTTP.
                line = client.install_line(text)
    join = joins.decode(text)
    details = {
        "name": name,
        "role": role,
        "join": text,
        "addresses": list(join.addresses),
        "ca": joins.ca_pem(join),
        "token": join.token,
        "server_name": join.server_name or None,
        "install": line,
    }

    def tell() -> None:
        if line:
            note(
                "paste this line on the node, with any worker flags at its end; it is safe to run twice"
            )
            say(line)
        else:
            _tell_pip_lines(role, text)
        if join.addresses[0].startswith(("127.", "localhost:")):
            note(
                "this cluster is on loopback; for other machines, first run `gpuqctl up --advertise HOST`"
            )

    format.show(details, [text], tell)


@token.command("list")
@formatted
def list_tokens(format: Format) -> None:
    """Lists the tokens, without their secrets."""
    with connect() as client:
        tokens = client.tokens()
    rows = [
        (each.name, each.role, _date(each.created_at), _date(each.expires_at)) for each in tokens
    ]
    format.listing(tokens, ("NAME", "ROLE", "CREATED", "EXPIRES"), rows, "No tokens.")


@token.command()
@click.argument("name", shell_complete=completion.tokens)
@click.option("--force", is_flag=True, help="Also while its workers run jobs, which are requeued.")
@formatted
def revoke(format: Format, name: str, force: bool) -> None:
    """Deletes a token, and disconnects whoever uses it."""
    with connect() as client:
        client.revoke_token(name, force=force)
    format.show({"name": name}, [name], lambda: say(f"Revoked {name}"))


def _date(moment: datetime | None) -> str:
    return output.date(moment) if moment else "never"


def _tell_pip_lines(role: str, join: str) -> None:
    requirement = _requirement()
    note("paste these two lines on the other machine; they are safe to run twice")
    # gpuq gets its own virtual environment, so that it changes no training library's version.
    say(f"python3 -m venv {VENV} && {VENV}/bin/pip install --quiet {shlex.quote(requirement)}")
    if role == "worker":
        say(f"GPUQ_JOIN={join} {VENV}/bin/gpuq-worker --detach")
    else:
        say(f"echo {join} | {VENV}/bin/gpuqctl login")
    if requirement.removeprefix("git+").startswith("file:"):
        note(
            "gpuqctl was installed from a local path; copy that over first, or put its git URL in the line"
        )


def _requirement() -> str:
    """The pip requirement for this installation."""
    origin = json.loads(metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "{}")
    if not origin:
        return f"{DISTRIBUTION}=={version()}"
    git = origin.get("vcs_info")
    return f"git+{origin['url']}@{git['commit_id']}" if git else str(origin["url"])
