"""Real clusters for tests and benchmarks, whose every process can be killed, frozen or cut off."""

from tests.rig.link import Link
from tests.rig.rig import Rig, Servers, background, is_alive, until

__all__ = ["Link", "Rig", "Servers", "background", "is_alive", "until"]
