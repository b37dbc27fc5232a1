"""The logging of gpuq's own programs, as plain lines or as JSON.

A record says which job, attempt and worker it is about. Code either passes those in `extra`, or
calls add_fields() once for everything that its task logs.
"""

import json
import logging
from collections.abc import Mapping
from contextvars import ContextVar
from types import MappingProxyType

FIELDS = ("job", "attempt", "worker")
_OWN_PACKAGES = ("gpuq_sdk", "gpuq_host", "gpuq_coordinator", "gpuq_worker")
_fields: ContextVar[Mapping[str, object]] = ContextVar("fields", default=MappingProxyType({}))


def add_fields(**fields: object) -> None:
    """Adds fields to the log records of the current task, and of the tasks it starts from now on."""
    _fields.set({**_fields.get(), **fields})


class _JsonFormatter(logging.Formatter):
    """One JSON object for each record."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": record.created,
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **_fields.get(),
            **{name: getattr(record, name) for name in FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(as_json: bool, debug: bool = False) -> None:
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s")
    handler.setFormatter(_JsonFormatter() if as_json else plain)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    if debug:
        for package in _OWN_PACKAGES:
            logging.getLogger(package).setLevel(logging.DEBUG)
    # urllib3's warnings about retries would show signed URLs.
    logging.getLogger("urllib3").setLevel(logging.ERROR)
