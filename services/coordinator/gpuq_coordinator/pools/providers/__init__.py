"""The companies that rent out machines, each behind the same calls.

A provider decides nothing. Its keys come from the coordinator's environment.
"""

from gpuq_coordinator.pools.providers.base import Provider
from gpuq_coordinator.pools.providers.ec2 import Ec2
from gpuq_coordinator.pools.providers.program import Program
from gpuq_coordinator.pools.providers.vast import Vast
from gpuq_coordinator.pools.rules import pool_specs
from gpuq_sdk.v1.pool_pb2 import PoolSpec

_BUILT_IN: dict[str, type[Provider]] = {"vast": Vast, "ec2": Ec2}


def provider_of(spec: PoolSpec) -> Provider:
    """Raises InvalidArgumentError if the provider cannot use the pool's options."""
    return _BUILT_IN.get(spec.provider, Program)(spec)


def completed(given: PoolSpec, store_url: str = "") -> PoolSpec:
    """Checks a pool's settings, and returns them with all their defaults."""
    spec = pool_specs.checked(given)
    kind = _BUILT_IN.get(spec.provider, Program)
    kind.fill_defaults(spec)
    kind.note_store(spec, store_url)
    return spec
