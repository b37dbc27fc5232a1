"""Finds the options with which a running program might resume. Only a check shows which one does."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from gpuq_hook import channel, imports

MAX_WAYS = 5
_RESUMES = re.compile(r"resum|restore|continue(?!_on)")
_NOT_THAT = re.compile(
    r"(^|[_.])(no|not|skip|ignore|reset|only|strict|id|opt|optim\w*|ema|sched\w*|lr|data\w*|callback)"
    r"($|[_.])|wandb|mlflow|logger"
)
_MAY_LOAD = re.compile(
    r"(.*\.)?(((load|init|from|start)_?)?(ckpt|checkpoint|chkpt|snapshot)(_?(path|file))?"
    r"|load(_?(from|path|file|model|state))?)"
)
_ONLY_RESUMES = re.compile(
    r"(.*\.)?(auto_?)?(resume|restore|continue)"
    r"(_?(from|train\w*|ckpt|checkpoint|path|file|dir|model|step|iter\w*|epoch))*"
)
_COUNTS = re.compile(r"step|iter|epoch")


class Option(NamedTuple):
    """One of a program's options, whatever parses them."""

    name: str
    template: str
    """The argument that sets it, with %s for the value if it takes one."""
    value: Any
    choices: tuple[Any, ...] = ()
    is_number: bool = False
    goes_first: bool = False
    """At the end of the command it would be swallowed by another option."""

    @property
    def is_switch(self) -> bool:
        return "%s" not in self.template or isinstance(self.value, bool)

    def set_to(self, value: str) -> str:
        return self.template.replace("%s", value)


def show(way: dict[str, Any]) -> str:
    return " ".join(way["arguments"])


def ways() -> list[dict[str, Any]]:
    """The likeliest first. Call it while the program trains, since its settings are then on the stack."""
    found: list[Option] = []
    for source in (_of_hydra, _of_argparse, _of_click, _of_absl, _of_fire):
        found += channel.carefully(list, source()) or []
    found = found or channel.carefully(list, _of_script()) or []
    goes_first = any(option.goes_first for option in found)
    unique = dict.fromkeys(_combine(found))
    return [{"arguments": list(each), "goes_first": goes_first} for each in unique][:MAX_WAYS]


def names_no_save(way: dict[str, Any]) -> bool:
    return "{" not in show(way)


def _combine(options: list[Option]) -> Iterator[tuple[str, ...]]:
    usable = [each for each in options if not _NOT_THAT.search(each.name.lower())]
    named = [each for each in usable if _RESUMES.search(each.name.lower()) and not each.choices]
    # A name that says more, such as resume_evolve, is less likely to mean the training itself.
    named = [each for each in named if _ONLY_RESUMES.fullmatch(each.name.lower())] or named
    switches = [each.set_to("True") for each in named if each.is_switch and not each.value]
    counts = [each for each in named if each.is_number or _COUNTS.search(each.name.lower())]
    paths = [each for each in named if not each.is_switch and each not in counts]
    # Such a name may also be where the program writes, or a model that it only reads.
    loads = [each for each in usable if _MAY_LOAD.fullmatch(each.name.lower())]
    loads = [each for each in loads if not (each.is_switch or each.is_number or each.value)]

    for each in usable:
        if "resume" in each.choices and each.value != "resume":
            yield (each.set_to("resume"),)
    yield from ((each.set_to("{checkpoint}"),) for each in paths)
    yield from ((switch,) for switch in switches)
    for switch in switches[:1]:
        others = (
            each
            for each in (*paths, *loads)
            if not each.template.startswith(switch.partition("=")[0] + "=")
        )
        yield from ((switch, each.set_to("{checkpoint}")) for each in others)
    yield from ((each.set_to("{step}"),) for each in counts if not each.is_switch)
    yield from ((each.set_to("{checkpoint}"),) for each in loads)
    yield from ((each.set_to("{folder}"),) for each in paths)


def _of_argparse() -> Iterator[Option]:
    for parser, parsed in imports.parsers:
        if parser.prog.startswith("hydra") or "hydra_help" in vars(parsed):
            continue
        swallows = any(action.nargs == "..." for action in parser._actions)
        for action in parser._actions:
            if not action.option_strings or not hasattr(parsed, action.dest):
                continue
            positive = [each for each in action.option_strings if not re.match("--no[-_]", each)]
            flag = max(positive or action.option_strings, key=len)
            value = getattr(parsed, action.dest)
            name = flag.lstrip("-").replace("-", "_")
            if _takes_switch_or_path(action):
                yield Option(name, flag if action.nargs == "?" else f"{flag}=%s", bool(value))
                value = None
            yield Option(
                name=name,
                template=flag if action.nargs == 0 else f"{flag}=%s",
                value=value,
                choices=tuple(action.choices) if isinstance(action.choices, (list, tuple)) else (),
                is_number=action.type is int,
                goes_first=swallows,
            )


def _takes_switch_or_path(action: Any) -> bool:
    hint = str(getattr(action, "_typehint", ""))  # That is jsonargparse's.
    is_optional = action.nargs == "?" and action.const is True and action.type in (None, str)
    return is_optional or ("bool" in hint and ("Path" in hint or "str" in hint))


def _of_click() -> Iterator[Option]:
    """typer is built on click."""
    click = sys.modules.get("click")
    context = click.get_current_context(silent=True) if click else None
    for each in context.command.params if context else ():
        if context and each.opts[0].startswith("-"):
            flag = max(each.opts, key=len)
            yield Option(
                name=each.name,
                template=flag if each.is_flag else f"{flag}=%s",
                value=context.params.get(each.name),
                choices=tuple(getattr(each.type, "choices", ())),
                is_number=each.type.name == "integer",
            )


def _of_absl() -> Iterator[Option]:
    flags = getattr(sys.modules.get("absl.flags"), "FLAGS", None)
    if flags is not None and flags.is_parsed():
        for name, value in flags.flag_values_dict().items():
            yield _by_value(name, f"--{name}=%s", value)


def _of_hydra() -> Iterator[Option]:
    omegaconf = sys.modules.get("omegaconf")
    for frame in _frames_called_by("hydra") if omegaconf else ():
        for value in frame.f_locals.values():
            if omegaconf and isinstance(value, omegaconf.DictConfig):
                for name, leaf in _leaves(omegaconf.OmegaConf.to_container(value), ""):
                    # A path such as epoch=9.ckpt needs the quotes.
                    is_text = leaf is None or isinstance(leaf, str)
                    yield _by_value(name, f"{name}='%s'" if is_text else f"{name}=%s", leaf)
                return


def _leaves(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _of_fire() -> Iterator[Option]:
    for frame in _frames_called_by("fire"):
        for name in inspect.getargvalues(frame).args:
            yield _by_value(name, f"--{name}=%s", frame.f_locals.get(name))


def _of_script() -> Iterator[Option]:
    """A script without a parser, whose own variables are set by arguments such as --name=value."""
    main = sys.modules["__main__"]
    if not getattr(main, "__file__", None):
        return
    with open(str(main.__file__), "rb") as file:
        source = file.read()
    if not re.search(rb"argv|exec\(", source):
        return
    compared: dict[str, tuple[Any, ...]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare) and isinstance(node.left, ast.Name):
            texts = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
            if "resume" in texts:
                compared[node.left.id] = ("resume",)
    for name, value in list(vars(main).items()):
        if value is None or isinstance(value, (str, int)):
            yield _by_value(name, f"--{name}=%s", value)._replace(choices=compared.get(name, ()))


def _by_value(name: str, template: str, value: Any) -> Option:
    return Option(name, template, value, is_number=type(value) is int)


def _frames_called_by(package: str) -> list[FrameType]:
    """The frames on the stack that are not the package's, but that it has called."""
    found = []
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        inner, outer = (
            str(each.f_globals.get("__name__")).partition(".")[0] for each in (frame, frame.f_back)
        )
        if outer == package and inner != package:
            found.append(frame)
        frame = frame.f_back
    return found[::-1][:1]
