"""Stand-ins for the providers. Each is an HTTP server on loopback whose machines are real workers."""

from tests.rig.providers.ec2 import Ec2, Moto
from tests.rig.providers.vast import Vast

__all__ = ["Ec2", "Moto", "Vast"]
