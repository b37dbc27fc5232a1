"""Turns submit options into a request. It reads no file, so the HTTP routes can use it too."""

import os
import re
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from gpuq_sdk.contract import sources, values
from gpuq_sdk.contract.options import TABLE, Option, PathLike
from gpuq_sdk.contract.selection import id_list, utf8
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.v1.job_pb2 import JobSpec
from gpuq_sdk.v1.job_service_pb2 import RerunJobRequest, SubmitJobRequest


def build(command: Sequence[str], options: Mapping[str, Any]) -> SubmitJobRequest:
    """Options that name local files are left to the caller."""
    if isinstance(command, str):
        raise InvalidArgumentError('a command is a list of arguments, like ["python", "train.py"]')
    request = SubmitJobRequest(spec=JobSpec(command=values.split_arguments(command)))
    for name, value in options.items():
        if name not in TABLE:
            raise InvalidArgumentError(f"there is no submit option {name}")
        if value is None or TABLE[name].type in values.LOCAL:
            continue
        try:
            _assign(request, TABLE[name], TABLE[name].type.parse(value))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name}: {error}") from None
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            raise InvalidArgumentError(f"{name} has the wrong type or size ({error})") from None
    if not request.request_id:
        request.request_id = os.urandom(16).hex()
        request.request_id_is_random = True
    return request


def rerun(job_id: int, changes: SubmitJobRequest, options: Mapping[str, Any]) -> RerunJobRequest:
    """Builds a rerun request from `changes`, which was built from `options`.

    protobuf cannot show that a field was set to 0 or "", so such fields are listed in `cleared`.
    """
    merged = (*values.LOCAL, values.VARIABLES, values.SECRETS, values.PATTERNS)
    given = (TABLE[name] for name in TABLE if options.get(name) is not None)
    replaced = {each.spec_field for each in given if each.spec_field and each.type not in merged}
    cleared = replaced - {field.name for field, _ in changes.spec.ListFields()}
    return RerunJobRequest(job_id=job_id, changes=changes, cleared=sorted(cleared))


def add_input(spec: JobSpec, name: str, source: object) -> bool:
    """Adds an input, and says whether it is an upload rather than a URL or another job's output."""
    if sources.is_url(source):
        spec.inputs.add(name=utf8(name), url=utf8(str(source).strip()))
        return False
    if type(source) is not int and not str(source).startswith("job:"):
        spec.inputs.add(name=utf8(name))
        return True
    ids = id_list(str(source).removeprefix("job:"))
    if len(ids) != 1 or ids[0] < 1:
        raise InvalidArgumentError(f"the input {name[:40]} must name one job, like job:7")
    spec.inputs.add(name=utf8(name), job_id=ids[0])
    return False


def natural_order(path: PathLike) -> tuple[list[object], str]:
    """A sort key under which 2_train.sh comes before 10_eval.sh."""
    parts = re.split(r"([0-9]+)", Path(path).name[:255])
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def _assign(request: SubmitJobRequest, option: Option, value: Any) -> None:
    message = request.spec if option.spec_field else request
    field = option.spec_field or option.field
    if option.type is values.PARAMS:
        for name, listed in value.items():
            request.params.add(name=name, values=listed)
    elif option.type is values.SECRETS:
        request.spec.secrets.update({k: v for k, v in value.items() if v is not None})
        request.stored_secrets.extend(sorted(value.keys() - request.spec.secrets.keys()))
    elif isinstance(getattr(message, field), MutableMapping):
        getattr(message, field).update(value)
    elif isinstance(value, list):
        getattr(message, field).extend(value)
    elif value is not None:
        setattr(message, field, value)
