"""gpuqctl backup, restore, adopt-store, doctor and dashboard."""

from pathlib import Path

import click

from gpuq_cli.local import tunnels
from gpuq_cli.local.cluster import Cluster
from gpuq_cli.session import connect
from gpuq_cli.views.output import Format, formatted, note, say
from gpuq_host.program import REFUSED, UNREACHABLE
from gpuq_sdk import join as joins
from gpuq_sdk.contract.units import plural
from gpuq_sdk.models.fleet import Finding


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Overwrite FILE if it exists.")
@formatted
def backup(format: Format, file: Path, force: bool) -> None:
    """Saves the queue's state to FILE. Jobs' outputs stay in the store.

    Secrets and variables are encrypted, and their key is not in FILE, so keep a copy of that too.
    """
    with connect() as client:
        client.backup(file, force=force)
    format.show({"path": str(file)}, [file], lambda: say(f"Saved the queue's state to {file}"))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@formatted
def restore(format: Format, file: Path) -> None:
    """Loads a backup into a cluster that has never had a job, and uses the same bucket."""
    with connect() as client:
        count = client.restore(file)
    format.show({"jobs": count}, [], lambda: say(f"Restored {plural(count, 'job')}"))
    note("nothing that is in the store now will be deleted until you run `gpuqctl adopt-store`")


@click.command()
@formatted
def adopt_store(format: Format) -> None:
    """Lets a restored cluster delete what its backup does not know, such as later results.

    Run it only once the cluster that the backup came from is gone for good.
    """
    with connect() as client:
        client.adopt_store()
    format.show({"adopted": True}, [], lambda: say("This cluster now frees what it does not use"))


@click.command()
@formatted
def doctor(format: Format) -> int:
    """Checks every link of the cluster, with a remedy for each fault. Exits 1 if it finds any."""
    with connect() as client:
        findings = client.diagnose()
    findings += tunnels.findings(Cluster(joins.home() / "cluster"))
    faults = [finding for finding in findings if finding.remedy]
    format.show(findings, (fault.subject for fault in faults), lambda: _tell(findings))
    if faults == findings:
        return UNREACHABLE
    return REFUSED if faults else 0


@click.command()
@formatted
def dashboard(format: Format) -> None:
    """Prints a link that signs you in to the web page."""
    with connect() as client:
        url = client.dashboard()

    def tell() -> None:
        say(url)
        note("it signs one browser in as you, within ten minutes")

    format.show({"url": url}, [url], tell)


def _tell(findings: list[Finding]) -> None:
    for finding in findings:
        say(f"{'FAULT' if finding.remedy else 'ok':<6} {finding.subject}: {finding.detail}")
        if finding.remedy:
            say(f"{'':<6} {finding.remedy}")
