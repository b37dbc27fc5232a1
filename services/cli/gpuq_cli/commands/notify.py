"""gpuqctl notify."""

import sys

import click

from gpuq_cli.session import connect
from gpuq_cli.views.output import Format, formatted, say
from gpuq_sdk.contract.events import EVENTS
from gpuq_sdk.contract.sources import MAX_URL


@click.group()
def notify() -> None:
    """Tells you when jobs end or need you, by chat, mail or push."""


@notify.command()
@click.argument("url")
@click.option(
    "--on", multiple=True, metavar="EVENTS", help=f"Only these, by commas: {', '.join(EVENTS)}."
)
@formatted
def add(format: Format, url: str, on: tuple[str, ...]) -> None:
    """Adds a receiver by its Apprise URL, such as ntfy://TOPIC. With -, it reads the URL from stdin."""
    with connect() as client:
        added = client.add_receiver(sys.stdin.read(MAX_URL + 2) if url == "-" else url, on=on)
    text = f"Added receiver {added.id}, {added.shown}; `gpuqctl notify test` sends it a message"
    format.show(added, [added.id], lambda: say(text))


@notify.command("list")
@formatted
def list_receivers(format: Format) -> None:
    """Lists your receivers, without their URLs."""
    with connect() as client:
        found = client.receivers()
    rows = [
        (e.id, e.shown, ",".join(e.events) or "all", e.waiting or "", e.dropped or "", e.trouble)
        for e in found
    ]
    nothing = "You have no receiver; `gpuqctl notify add URL` adds one."
    format.listing(found, ("ID", "TO", "EVENTS", "WAITING", "MISSED", "TROUBLE"), rows, nothing)


@notify.command()
@click.argument("receiver", metavar="ID|URL")
@formatted
def rm(format: Format, receiver: str) -> None:
    """Deletes a receiver, with the messages that wait for it."""
    with connect() as client:
        client.remove_receiver(receiver)
    format.show({}, [], lambda: say("Removed the receiver"))


@notify.command()
@click.argument("receiver", metavar="[ID|URL]", default="")
@formatted
def test(format: Format, receiver: str) -> int:
    """Sends a message to your receivers now, and exits 1 if one does not take it."""
    with connect() as client:
        tried = client.test_receivers(receiver)
    rows = [(each.id, each.shown, each.trouble or "sent") for each in tried]
    format.listing(tried, ("ID", "TO", "OUTCOME"), rows, "")
    return int(any(each.trouble for each in tried))
