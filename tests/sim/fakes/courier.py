"""Stands in for the process that runs Apprise."""

import asyncio

from gpuq_coordinator.leader.courier import Outcome
from tests.sim.fakes import kernel

heard = []
"""Each message that a receiver has taken, with the receiver's URL."""


async def send(url, reach, messages):
    """A URL with "down" in it takes nothing, and one with "flaky" fails now and then."""
    outcome = Outcome(shown=url)
    for message in messages:
        await asyncio.sleep(0.3)
        if "down" in url or ("flaky" in url and kernel.dice.random() < 0.2):
            outcome.trouble = "it is down"
            break
        heard.append((url, message))
        outcome.sent += 1
    return outcome


def titles():
    return [message.title for _, message in heard]
