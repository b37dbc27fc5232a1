"""Reads the variables of an --env-file."""

import io
from collections import ChainMap
from collections.abc import Mapping

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables

from gpuq_sdk.contract.limits import MAX_SPEC, VARIABLE_NAME
from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import LimitError
from gpuq_sdk.project.documents import error_at


def parse(text: str, file: object, environment: Mapping[str, str]) -> dict[str, str]:
    """`environment` fills in ${NAME}, and the value of a name that stands alone on its line.

    No error quotes a line, since it may hold a secret.
    """
    if len(text) > MAX_SPEC:
        raise LimitError(f"{file} is over {format_size(MAX_SPEC)}; send large values with --input")
    found: dict[str, str] = {}
    outside = dict(environment)
    for binding in parse_stream(io.StringIO(text)):
        # dotenv counts the blank lines before an entry as part of it.
        original = binding.original.string
        line = binding.original.line + original[: -len(original.lstrip())].count("\n")
        name, value = binding.key, binding.value
        if binding.error:
            raise error_at(file, line, "this is not NAME=VALUE; check the = and the quotes")
        if name is None:
            continue
        if not VARIABLE_NAME.fullmatch(name):
            raise error_at(file, line, "a variable's name can have only letters, digits and _")
        if value is None and name not in environment:
            raise error_at(file, line, "this name has no value; write it as NAME=VALUE")
        if value is None:
            found[name] = environment[name]
        elif "\ufffd" in value or "\0" in value:
            raise error_at(file, line, f"the value of {name} is not UTF-8; save the file as that")
        else:
            known = ChainMap(found, outside)
            found[name] = "".join(atom.resolve(known) for atom in parse_variables(value))
    return found
