"""How results reach the user: as a table, as JSON, or as bare ids."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import wraps
from typing import Any

import click

from gpuq_host.program import printable
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.models.wire import to_json

GAP = "  "
NARROWEST = 14
_WHOLE = ("ID", "STATE")
_DISPENSABLE = (
    *("TEMP", "CLASSES", "BEAT", "SAVED", "USER", "TRY"),
    *("PARAMS", "MEMORY", "GPU", "TIME", "WORKER"),
)
_COLOURS = {
    **dict.fromkeys(("COMPLETED", "IDLE", "ok"), "green"),
    **dict.fromkeys(("RUNNING", "BUSY"), "cyan"),
    **dict.fromkeys(("PENDING_REVIEW", "OCCUPIED", "DRAINING", "DRAINED", "INTERRUPTED"), "yellow"),
    **dict.fromkeys(("FAILED", "LOST", "UNHEALTHY", "TIMED_OUT"), "red"),
}


@dataclass(frozen=True)
class Format:
    """The output that the user has asked for: JSON, bare ids, or by default text for people."""

    json: bool
    quiet: bool

    def show(self, value: Any, bare: Iterable[object], for_people: Callable[[], None]) -> None:
        if self.json:
            click.echo(json.dumps(to_json(value), indent=2 if sys.stdout.isatty() else None))
        elif self.quiet:
            click.echo("".join(f"{each}\n" for each in bare), nl=False)
        else:
            for_people()

    def listing(
        self, value: Any, header: Sequence[str], rows: Sequence[Sequence[object]], nothing: str
    ) -> None:
        """A table whose first column has the bare names."""
        self.show(
            value, (row[0] for row in rows), lambda: table(header, rows) if rows else say(nothing)
        )

    def jobs(self, jobs: list[Job], for_people: Callable[[], None]) -> None:
        self.show(jobs, (job.id for job in jobs), for_people)


def formatted(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --json and -q, and passes them to the command as its first argument."""

    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @click.option("-q", "--quiet", is_flag=True, help="Print bare ids or names, one a line.")
    @wraps(command)
    def wrapper(as_json: bool, quiet: bool, **arguments: Any) -> Any:
        early = click.get_current_context().find_root().params
        wanted = Format(as_json or early.get("as_json", False), quiet or early.get("quiet", False))
        return command(wanted, **arguments)

    return wrapper


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    """gpuq's own remarks go to stderr, so that stdout can be piped."""
    click.echo(f"gpuq: {printable(text)}", err=True)


def date(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def age(moment: datetime | None, until: datetime | None = None) -> str:
    if moment is None:
        return ""
    return format_duration(((until or datetime.now(UTC)) - moment).total_seconds())


def table(header: Sequence[str], rows: Iterable[Sequence[object]], spare: int = 0) -> None:
    """On a terminal the widest columns are cut to fit, and the last `spare` may be left out.

    In a pipe nothing is.
    """
    cells = [[printable("" if each is None else str(each)) for each in row] for row in rows]
    shown = [i for i in range(len(header)) if any(row[i] for row in cells)]
    cells = [list(map(printable, header)), *cells]
    terminal = sys.stdout.isatty()
    full = {i: max(_width(row[i]) for row in cells) for i in shown}
    fitted = _fit(header, full, shutil.get_terminal_size().columns, spare) if terminal else full
    cells = [[row[i] for i in fitted] for row in cells]
    widths = list(fitted.values())
    colour = terminal and not os.environ.get("NO_COLOR")
    lines = []
    for row in cells:
        parts = (_cell(text, width, colour) for text, width in zip(row, widths, strict=True))
        lines.append(GAP.join(parts).rstrip())
    click.echo("\n".join(lines))


def _fit(header: Sequence[str], widths: dict[int, int], room: int, spare: int) -> dict[int, int]:
    """Leaves out the least needed columns rather than cut the rest to nothing."""
    widths = dict(widths)
    least = {i: w if header[i] in _WHOLE else min(w, NARROWEST) for i, w in widths.items()}

    def excess(of: dict[int, int]) -> int:
        return sum(of[i] + len(GAP) for i in widths) - len(GAP) - room

    for index in reversed(range(len(header) - spare, len(header))):
        if excess(widths) > 0:
            widths.pop(index, None)
    for name in _DISPENSABLE:
        if name in header[1:] and excess(least) > 0:
            widths.pop(header.index(name), None)
    while excess(widths) > 0 and (loose := [i for i in widths if widths[i] > least[i]]):
        widths[max(loose, key=widths.__getitem__)] -= 1
    return widths


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # Few tables need it, and it is slow to import.

    return cell_len(text)


def _cell(text: str, width: int, colour: bool) -> str:
    if _width(text) > width:
        text = text[: width - 1]
        while _width(text) >= width:
            text = text[:-1]
        text += "…"
    padding = " " * (width - _width(text))
    return (click.style(text, fg=_COLOURS[text]) if colour and text in _COLOURS else text) + padding
