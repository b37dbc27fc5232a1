"""The flags of `submit` and `rerun`, made from the table of options."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from gpuq_cli import completion
from gpuq_host.program import Parsed
from gpuq_sdk.contract import values
from gpuq_sdk.contract.options import TABLE, Group, Option
from gpuq_sdk.contract.values import Shape

_COMPLETIONS = {
    "classes": completion.classes,
    "worker": completion.targets,
    **dict.fromkeys(("resume_from", "after", "after_any", "each"), completion.job_ids),
}
_OWN_FLAGS = dict.fromkeys(("file", "wait", "follow_log"), Group.COMMON)
_EXAMPLES = {
    "metrics": "'loss=loss ([0-9.e+-]+)'",
    "params": "seed=0..4 or lr=0.1,0.01",
    "inputs": "data=./data, data=s3://bucket/prefix or model=job:7",
}


class SubmitCommand(click.Command):
    """Before `--` stand gpuq's own arguments. Those after it are the job's, in meta["command"]."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[split + 1 :]
        try:
            return super().parse_args(ctx, args[:split])
        except click.NoSuchOption as error:
            hint = "a script's own arguments go after --"
            raise click.UsageError(
                f"{error.format_message()} If it is the job's: {hint}", ctx
            ) from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = _OWN_FLAGS | {name: option.group for name, option in TABLE.items()}
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        for group in Group:
            flags = (each for each in options if groups.get(each.name or "", Group.OTHER) is group)
            with formatter.section(group.value):
                formatter.write_dl([row for flag in flags if (row := flag.get_help_record(ctx))])


def submit_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds a flag for each option. `given_options` turns their values into the SDK's."""
    for name, option in reversed(TABLE.items()):
        if option.flag:
            add_flag = click.option(option.flag, name, help=option.help, **_form(name, option))
            command = add_flag(command)
    return command


def given_options(flags: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in flags.items() if value not in (None, ())}
    for name in options.keys() & _EXAMPLES:
        options[name] = _pairs(name, options[name])
    if "env" in options:
        options["env"] = dict(map(_variable, options["env"]))
    for name in options.get("secrets", ()):
        if "=" in name:
            raise click.UsageError(
                "--secret takes only a name, so that the value stays out of your shell's "
                f"history; export {name.partition('=')[0]} first"
            )
    return options


def _form(name: str, option: Option) -> dict[str, Any]:
    kind = option.type
    if kind.shape is Shape.SWITCH:
        return {"is_flag": True, "default": None}
    form = {
        "metavar": option.usage.partition(" ")[2],
        "multiple": kind.shape is not Shape.ONE,
        "shell_complete": _COMPLETIONS.get(name),
    }
    if kind in (values.UPLOAD, values.DATASET, values.FILE):
        return form | {"type": click.Path(readable=False)}
    if kind.shape is Shape.MAP or kind is values.SECRETS:
        return form
    return form | {"type": Parsed(name, partial(_checked, kind))}


def _checked(kind: values.ValueType, text: str) -> str:
    """Checks a flag's text and returns it unparsed, so that an error can name the flag."""
    kind.parse(text)
    return text


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise click.UsageError(f"--env {name}: that variable is not set here; export it first")
    return name, value if has_value else os.environ[name]


def _pairs(option: str, texts: tuple[str, ...]) -> dict[str, str]:
    flag = TABLE[option].flag
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = text.partition("=")
        if not (name and value):
            raise click.UsageError(f"{flag} {text} is malformed; write it like {_EXAMPLES[option]}")
        if name in pairs:
            raise click.UsageError(f"{flag} {name} is given twice; give it once")
        pairs[name] = value
    return pairs
