"""gpuqctl up, down and login."""

import os
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from gpuq_cli.local import control
from gpuq_cli.local.cluster import Cluster
from gpuq_cli.views.output import Format, formatted, note, say
from gpuq_host.program import DURATION, setting
from gpuq_sdk import Client
from gpuq_sdk import join as joins
from gpuq_sdk.contract.limits import DEFAULT_PORT
from gpuq_sdk.contract.machines.regions import region_in
from gpuq_sdk.models.wire import to_json
from gpuq_sdk.project import documents
from gpuq_sdk.v1.fleet_pb2 import Join

option = click.option


@click.command()
@option(
    "--workers",
    type=click.IntRange(0, 256),
    metavar="N",
    help="Default: one for each GPU, or two without.",
)
@option(
    "--port",
    type=click.IntRange(0, 65533),
    metavar="P",
    help="7440; the store takes P+1, the web page P+2. 0 picks free ports.",
)
@option(
    "--advertise",
    metavar="HOST[:PORT]",
    help="Open it to other machines, which dial this; '' closes it.",
)
@option("--python", metavar="PATH", help="What `python` means to jobs on this machine.")
@option(
    "--trust-users/--no-trust-users",
    default=None,
    help="Run every user's jobs here as an admin's, without confinement.",
)
@option(
    "--ignore-occupied/--no-ignore-occupied",
    default=None,
    help="Take jobs here although something else uses the GPU.",
)
@option(
    "--pass-env",
    multiple=True,
    metavar="NAME",
    help="A variable that every job here inherits; '' for none.",
)
@option(
    "--mount",
    multiple=True,
    metavar="PATH",
    help="A folder that every job here may read; '' for none.",
)
@option("--store", metavar="URL", help="Use this S3 store, and start no MinIO.")
@option("--bucket", metavar="B", help="The bucket in that store (gpuq).")
@option("--prefix", metavar="P", help="The start of every key in the bucket (gpuq).")
@option(
    "--store-public-url", metavar="URL", help="That store's URL for other machines, if different."
)
@option(
    "--store-ca",
    type=click.Path(exists=True, resolve_path=True),
    help="That store's CA certificate.",
)
@setting(
    "--store-region",
    also="AWS_REGION",
    metavar="R",
    help="That store's region. Default: its URL's.",
)
@setting(
    "--store-access-key", also="AWS_ACCESS_KEY_ID", metavar="K", help="That store's access key."
)
@setting(
    "--store-secret-key", also="AWS_SECRET_ACCESS_KEY", metavar="K", help="That store's secret key."
)
@setting("--store-session-token", metavar="T", help="With temporary keys, their session token.")
@setting(
    "--store-profile", also="AWS_PROFILE", metavar="P", help="Or a profile in ~/.aws/credentials."
)
@setting("--worker-ttl", type=DURATION, help="How long a worker may be silent (15s).")
@setting("--upload-timeout", type=DURATION, help="How long an input's upload may stall (10m).")
@setting("--keep", type=DURATION, help="Remove jobs this long after they end (0: never).")
@setting(
    "--allow-host",
    metavar="HOSTS",
    help="Private hosts that every user's URLs may name, by commas.",
)
@option("--foreground", is_flag=True, help="Stay attached; Ctrl-C is then `gpuqctl down`.")
@formatted
def up(format: Format, foreground: bool, **flags: Any) -> None:
    """Starts a cluster on this machine: etcd, MinIO, a coordinator and workers.

    Safe to repeat. It applies the flags that have changed, and remembers them.
    """
    cluster = Cluster(joins.home() / "cluster")
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    # An empty value clears a list.
    if "pass_env" in given:
        given["pass_env"] = [name for name in given["pass_env"] if name]
    if "mount" in given:
        given["mount"] = [str(Path(each).expanduser().resolve()) for each in given["mount"] if each]
    source = click.get_current_context().get_parameter_source
    from_variables = {name for name in given if source(name) is ParameterSource.ENVIRONMENT}
    if "store_region" in from_variables and not os.environ.get("GPUQ_STORE_REGION"):
        # A shell's AWS_REGION may be for anything, so the region that the URL names comes first.
        given["store_region"] = region_in(given.get("store", "")) or given["store_region"]
    config = control.up(cluster, given, note, from_variables)
    summary = control.summary(cluster, config)

    def tell() -> None:
        reach = (
            f"open to others as {config.public_address}"
            if config.advertise
            else "this machine only"
        )
        kind = "GPU" if config.gpus else "CPU"
        say(
            f"gpuq is up at {summary['coordinator']} ({reach}), with {config.worker_count} {kind} worker(s)."
        )
        say(f"HTTP is at {summary['web']}. Data and logs are in {cluster.root}.")
        if config.trust_users:
            say("Every user's jobs run here without confinement.")
        if config.mount or config.pass_env:
            say(f"Every job here gets {', '.join([*config.mount, *config.pass_env])}.")
        say("Next: `gpuqctl submit train.sh`, and `gpuqctl dashboard` for the web page.")

    format.show(summary, [summary["coordinator"]], tell)
    if foreground:
        sys.stdout.flush()
        control.attend(cluster, note)


@click.command()
@option("--keep-rented", is_flag=True, help="Leave the pools' machines running, and costing money.")
@formatted
def down(format: Format, keep_rented: bool) -> None:
    """Stops the cluster on this machine. Its jobs are checkpointed, and all data is kept.

    It first releases the machines that pools have rented.
    """
    stopped = control.down(Cluster(joins.home() / "cluster"), note, keep_rented)
    message = (
        "gpuq is down; `gpuqctl up` goes on from here." if stopped else "gpuq was not running."
    )
    format.show({"stopped": stopped}, [], lambda: say(message))


@click.command()
@click.argument("join", required=False)
@option(
    "--address", metavar="HOST[:PORT],...", help="For a first login: the coordinators. Needs --ca."
)
@option("--ca", type=click.Path(exists=True, dir_okay=False), help="Their CA certificate.")
@formatted
def login(format: Format, join: str | None, address: str | None, ca: str | None) -> None:
    """Saves a join string, from the argument or stdin, for later commands.

    With --address and --ca it takes a bare token instead, such as a coordinator's admin token.
    """
    if bool(address) != bool(ca):
        raise click.UsageError("give both --address and --ca, or neither")
    if join is None:
        join = click.prompt("Join string", hide_input=True) if sys.stdin.isatty() else _from_stdin()
    if address and ca:
        addresses = [joins.with_port(each, DEFAULT_PORT) for each in address.split(",")]
        join = joins.encode(
            Join(addresses=addresses, ca=joins.read_ca(Path(ca)), token=join.strip())
        )
    parsed = joins.decode(join)
    with Client(join) as client:
        caller = client.cluster().caller
    control.save_login(parsed, note)
    where = parsed.addresses[0]
    shown = {**to_json(caller), "addresses": list(parsed.addresses)}
    format.show(
        shown, [caller.name], lambda: say(f"Logged in to {where} as {caller.name} ({caller.role})")
    )


def _from_stdin() -> str:
    return documents.decode(sys.stdin.buffer.read(1 << 20))
