"""What gpuq's three programs share: option types, and how errors become exit codes."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import click

from gpuq_sdk.contract.units import parse_dollars, parse_duration, parse_size
from gpuq_sdk.errors import GpuqError, InvalidArgumentError, UnavailableError

REFUSED, BAD_USAGE, UNREACHABLE, INTERRUPTED, BROKEN_PIPE = 1, 2, 3, 130, 141
DISMISSED = 4
"""A worker exits with this when an admin has removed its node, and is then not restarted."""
CRASHED = 70
GPUQ_FAILED = 125
"""A command that passes on a job's exit code exits with this if gpuq itself has failed."""
_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}
_BIDI = {code: f"\\u{code:x}" for code in (*range(0x2028, 0x202F), *range(0x2066, 0x206A))}


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """An option whose text a function of ours reads."""

    def __init__(self, name: str, parse: Callable[[Any], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except InvalidArgumentError as error:
            self.fail(str(error), param, ctx)


DURATION = Parsed("duration", parse_duration)
SIZE = Parsed("size", parse_size)
DOLLARS = Parsed("dollars", parse_dollars)


def setting(flag: str, *name: str, also: str = "", **options: Any) -> Callable[[Any], Any]:
    """A flag that can also be given as its GPUQ_* variable, or as the variable named by `also`."""
    variable = "GPUQ_" + flag.lstrip("-").replace("-", "_").upper()
    variables = [variable, also] if also else variable
    return click.option(flag, *name, envvar=variables, show_envvar=True, **options)


def printable(text: str) -> str:
    """Users' text with anything that a terminal would act on spelled out."""
    if text.isprintable():
        return text
    return text.translate(_CONTROLS | _BIDI).encode(errors="backslashreplace").decode()


def exit_code(error: Exception) -> int:
    if isinstance(error, InvalidArgumentError):
        return BAD_USAGE
    return UNREACHABLE if isinstance(error, UnavailableError) else REFUSED


def complain(message: object) -> None:
    click.echo(f"error: {printable(str(message))}", err=True)


def run(command: click.Command) -> NoReturn:
    try:
        code = command.main(prog_name=command.name, standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = BAD_USAGE
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else os.path.basename(sys.argv[0])
        complain(f"{' '.join(error.format_message().split()).rstrip('.')} (see `{where} --help`)")
        code = BAD_USAGE
    except (click.Abort, KeyboardInterrupt):
        # Exit without waiting for transfers that are still running in threads.
        os._exit(INTERRUPTED)
    except BrokenPipeError:
        os._exit(BROKEN_PIPE)
    except OSError as error:
        where = (
            f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        )
        complain(f"{where}{error.strerror or error}")
        code = REFUSED
    except GpuqError as error:
        complain(error)
        code = exit_code(error)
    except Exception:
        # Python would exit with 1 here, which a supervisor would take for a refusal.
        traceback.print_exc()
        code = CRASHED
    sys.exit(code if isinstance(code, int) else 0)
