"""Checks a pool's settings, and tells which jobs a machine of that pool could run."""

import math
import re
from contextlib import suppress
from copy import deepcopy

from gpuq_coordinator.rules.model.lanes import Needs, WorkerShape
from gpuq_coordinator.rules.model.specs import check_seconds
from gpuq_coordinator.rules.model.supplier import Terms
from gpuq_sdk.contract.limits import MAX_POOL_NODES
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.machines.gpu_models import model_class
from gpuq_sdk.contract.machines.images import full_name
from gpuq_sdk.contract.units import GIB, KIB
from gpuq_sdk.errors import InvalidArgumentError, LimitError
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec

ARCHITECTURE = "x86_64"
DEFAULT_IDLE = 300
DEFAULT_JOIN_TIMEOUT = 600
# The name is part of each label, and EC2 takes 64 characters for that.
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,23}")
# The system and the image take part of a machine's disk.
FREE_SHARE = 0.8
_UNLIMITED = 1 << 62
CHECK_ADDRESS = "check_address"
"""With the value "no", `pool add` does not try the cluster's address."""
ONLY_BY_CLASS = "only_by_class"
"""With the value "yes", the pool serves only the jobs that name its class."""
# Today's PyTorch needs the first two.
FLOORS = {"cuda": 13.0, "compute_capability": 7.5, "mbit": 200}
"""The options that say what a machine must have at least, wherever its offer tells."""
COMMON_OPTIONS = (*FLOORS, "traffic", CHECK_ADDRESS, ONLY_BY_CLASS)


def checked(given: PoolSpec) -> PoolSpec:
    """Returns the settings with the defaults that all providers share."""
    spec = deepcopy(given)
    spec.name = spec.name.lower()
    for what, name in (("pool", spec.name), ("provider", spec.provider.lower())):
        if not _NAME.fullmatch(name):
            raise InvalidArgumentError(
                f"{name[:40]!r} is not a valid {what} name; use up to 24 letters, digits, - and _"
            )
    if spec.name == ARCHITECTURE:
        raise InvalidArgumentError(f"{ARCHITECTURE} is already a class; give the pool another name")
    if 0 < spec.disk_bytes < GIB:
        raise InvalidArgumentError("--disk is under 1G; give it a unit, as in 100G")
    if not 1 <= spec.max_nodes <= MAX_POOL_NODES:
        raise InvalidArgumentError(f"--max-nodes must be from 1 to {MAX_POOL_NODES:,}")
    if not (0 < spec.max_price < math.inf and spec.budget >= 0):
        raise InvalidArgumentError("--max-price and --budget must be more than 0")
    check_seconds("--idle", spec.idle_seconds)
    check_seconds("--join-timeout", spec.join_timeout_seconds)
    check_seconds("--on-demand-after", spec.on_demand_after_seconds)
    if spec.on_demand and spec.on_demand_after_seconds:
        raise InvalidArgumentError("--on-demand contradicts --on-demand-after; leave one out")
    for option in (*FLOORS, "traffic"):
        number(spec, option, 0)
    if spec.ByteSize() > 16 * KIB:
        raise LimitError("the pool's settings are over 16 KiB; shorten its options")
    spec.idle_seconds = spec.idle_seconds or DEFAULT_IDLE
    spec.join_timeout_seconds = spec.join_timeout_seconds or DEFAULT_JOIN_TIMEOUT
    models = (name for each in spec.gpu_models for name in each.split(","))
    spec.gpu_models[:] = sorted({model_class(name) for name in models})
    return spec


def is_same_account(one: PoolSpec, other: PoolSpec) -> bool:
    """With another provider or region, a list would no longer show the same machines."""
    differing = {name for name, _ in {*one.options.items()} ^ {*other.options.items()}}
    return one.provider == other.provider and differing <= {*COMMON_OPTIONS}


def number(spec: PoolSpec, option: str, default: float) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(spec.options.get(option, default))) < math.inf:
            return value
    raise InvalidArgumentError(f"the option {option} must be a number, 0 or more")


def floor(spec: PoolSpec, option: str) -> float:
    return number(spec, option, FLOORS[option])


def is_wanted(spec: PoolSpec, offer: Offer) -> bool:
    """Whether the pool would take the offer at a low enough price."""
    if spec.gpu_models and model_class(offer.gpu_model) not in spec.gpu_models:
        return False
    if any(0 < mbit < floor(spec, "mbit") for mbit in (offer.mbit_out, offer.mbit_in)):
        return False
    least = cuda.Needs(
        cuda.version_of(f"{floor(spec, 'cuda'):g}"), floor(spec, "compute_capability")
    )
    return least.met_by(cuda.version_of(offer.cuda_version), offer.compute_capability)


def terms(spec: PoolSpec, offer: Offer) -> Terms:
    return Terms(
        is_rented=True,
        untrusted_class="" if spec.trusted else spec.name,
        refuses_unlucky=bool(spec.on_demand_after_seconds) and not offer.on_demand,
        required_class=required_class(spec),
    )


def required_class(spec: PoolSpec) -> str:
    return spec.name if spec.options.get(ONLY_BY_CLASS) == "yes" else ""


def for_offer(spec: PoolSpec, *, on_demand: bool) -> PoolSpec:
    """The settings with which a provider is asked for machines of this kind."""
    copy = deepcopy(spec)
    copy.on_demand |= on_demand
    return copy


def slots(offer: Offer) -> int:
    """How many workers the machine gets."""
    return max(offer.gpus, 1)


def unit_price(offer: Offer) -> float:
    return offer.price / slots(offer)


def is_affordable(spec: PoolSpec, offer: Offer) -> bool:
    return round(unit_price(offer), 9) <= spec.max_price


def classes_of(spec: PoolSpec, offer: Offer) -> tuple[str, ...]:
    """The classes that the machine's workers are told to have."""
    return (spec.name, model_class(offer.gpu_model)[:64]) if offer.gpus else (spec.name,)


def network_of(spec: PoolSpec, offer: Offer) -> str:
    return f"pool-{spec.name}-{offer.zone}".removesuffix("-") if spec.shared_network else ""


def fits(spec: PoolSpec, offer: Offer, needs: Needs) -> bool:
    """Whether the machine could run the job. What the provider does not tell is taken to be enough."""
    shape = WorkerShape(
        cpu_only=not offer.gpus,
        reviewed=False,
        vram=offer.vram_bytes,
        ram=offer.ram_bytes or _UNLIMITED,
        classes=(*classes_of(spec, offer), ARCHITECTURE),
        allowed_users=(),
        runs_containers=not spec.container_image,
        image=full_name(spec.container_image),
        network=network_of(spec, offer),
        cuda_version=cuda.version_of(offer.cuda_version),
        capability=offer.compute_capability,
        **terms(spec, offer)._asdict(),
    )
    has_room = (
        needs.nodes <= spec.max_nodes
        and needs.gpus <= slots(offer)
        and max(needs.disk, needs.input_bytes) <= FREE_SHARE * (spec.disk_bytes or _UNLIMITED)
    )
    return has_room and not needs.target and needs.met_by(shape)
