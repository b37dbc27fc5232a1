"""gpuqctl's entry point."""

import gc
from importlib import import_module

import click

from gpuq_host import program
from gpuq_sdk.contract.limits import DISTRIBUTION

_MODULES = {
    "cluster": ("up", "down", "login"),
    "submit": ("submit", "rerun"),
    "status": ("status",),
    "results": ("metrics", "usage"),
    "follow": ("logs", "wait"),
    "inside": ("exec", "forward", "ssh-config", "ssh-proxy"),
    "fetch": ("fetch",),
    "change": ("cancel", "retry", "update", "rm"),
    "review": ("reviews", "approve", "reject"),
    "fleet": ("workers", "drain", "undrain", "class"),
    "nodes": ("node", "upgrade"),
    "pools": ("pool",),
    "tokens": ("token",),
    "secrets": ("secret",),
    "notify": ("notify",),
    "operations": ("backup", "restore", "adopt-store", "doctor", "dashboard"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


class _Commands(click.Group):
    """Imports a command's module only when that command is run, which keeps the start quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        module = import_module(f"gpuq_cli.commands.{_HOMES[cmd_name]}")
        commands = (each for each in vars(module).values() if isinstance(each, click.Command))
        return next(command for command in commands if command.name == cmd_name)


@click.group("gpuqctl", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name=DISTRIBUTION, prog_name="gpuqctl")
@click.option("--json", "as_json", is_flag=True, hidden=True)
@click.option("-q", "--quiet", is_flag=True, hidden=True)
def gpuqctl(as_json: bool, quiet: bool) -> None:
    """A GPU job queue that stores what a job saves, and resumes it when its node dies.

    Start with `gpuqctl up`, then `gpuqctl submit --workdir . -- python train.py`.
    """


def main() -> None:
    # Collect garbage rarely: most commands do little but import, which leaves none.
    gc.set_threshold(100_000)
    try:
        program.run(gpuqctl)
    finally:
        # Spares the interpreter a last collection of everything that was imported.
        gc.freeze()
