"""The log of all simulated processes together, and the bugs that it shows."""

import io
import logging

from tests.sim.fakes.kernel import Exited, current, loop, world

lines = []
bugs = []
"""The exceptions that the product has logged with a traceback, or has not handled at all."""


def note(text):
    lines.append(f"{loop.now:10.4f} {current(world).name}: {text}\n")


class Stream(io.StringIO):
    def write(self, text):
        if text.strip():
            note(text.strip())


class Handler(logging.Handler):
    def emit(self, record):
        if current(world).status is None:
            note(self.format(record).removeprefix(f"{record.levelname}:"))
            if record.exc_info:
                bugs.append(lines[-1])


def note_unhandled(_, context):
    error = context.get("exception")
    if current(world).status is None and not isinstance(error, Exited):
        logging.getLogger("asyncio").error(context["message"], exc_info=error or True)
