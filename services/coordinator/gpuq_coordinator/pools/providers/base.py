"""What every provider offers to the renter, and how its failures are reported."""

import asyncio
import hashlib
import logging
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from typing import ClassVar, TypeVar

from gpuq_coordinator.pools.rules.market import Failure, Listed, Wish
from gpuq_coordinator.pools.rules.pool_specs import COMMON_OPTIONS
from gpuq_sdk.contract.limits import is_provider_variable
from gpuq_sdk.contract.units import format_duration
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.join import PREFIX
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec

log = logging.getLogger(__name__)

T = TypeVar("T")
CALL_SECONDS = 45
MAX_MESSAGE = 300
MIN_SECRET = 8
DESTROYS_AT_ONCE = 8


class ProviderError(Exception):
    """A call to a provider has failed. Users can read the message, so secrets are taken out of it."""

    def __init__(self, message: str, failure: Failure = Failure.UNCLEAR, code: str = "") -> None:
        """`code` is the provider's own name for the error."""
        super().__init__(without_secrets(" ".join(message.split()))[:MAX_MESSAGE])
        self.failure = failure
        self.code = code


class Provider(ABC):
    """One pool's provider. Every call is made through ask()."""

    OPTIONS: ClassVar[Sequence[str] | None] = None
    """The options that it knows, or None if it takes any."""
    MAX_SCRIPT: ClassVar[float] = math.inf
    DISK_BYTES: ClassVar[int] = 0
    """The size of a machine's disk unless the pool gives one, or 0 if that is not known."""
    IS_TRUSTED: ClassVar[bool] = False
    """Whether its machines get jobs with secrets by default. On a market, any stranger may be the host."""
    CONTAINER_IMAGE: ClassVar[str] = ""
    """If its machines are containers, their image unless the pool gives one."""

    def __init__(self, spec: PoolSpec) -> None:
        self.spec = spec
        self.found_gone: set[str] = set()
        self.self_release = ""
        """A line of sh with which a machine ends its own bill."""
        self.spot_notice = ""
        """The URL at which a machine learns that it is about to be taken away."""
        known = self.OPTIONS
        if known is not None and (unknown := set(spec.options) - {*known, *COMMON_OPTIONS}):
            names = ", ".join([*known, *COMMON_OPTIONS])
            raise InvalidArgumentError(
                f"{spec.provider} has no option {min(unknown)[:40]!r}; it has {names}"
            )

    @classmethod
    def fill_defaults(cls, spec: PoolSpec) -> None:
        """Puts into the pool's settings all that the rules need to know of this provider."""
        spec.disk_bytes = spec.disk_bytes or cls.DISK_BYTES
        spec.container_image = cls.CONTAINER_IMAGE and (spec.image or cls.CONTAINER_IMAGE)
        if not spec.HasField("trusted"):
            spec.trusted = cls.IS_TRUSTED
        if spec.shared_network and spec.container_image:
            raise InvalidArgumentError(
                f"{spec.provider}'s machines cannot reach each other; leave out --shared-network"
            )

    @classmethod
    def note_store(cls, spec: PoolSpec, url: str) -> None:
        """Adds to the pool's settings what follows from where its machines will send checkpoints."""
        return

    @abstractmethod
    async def is_remote(self) -> bool | None:
        """Whether its machines are out on the internet, or None if that is not known."""

    async def check(self) -> None:
        """Raises if the keys are refused, or the pool's settings cannot work. It rents nothing."""
        await self.machines()

    @abstractmethod
    async def account(self) -> str:
        """Something that differs between accounts, and seldom between the keys of one."""

    @abstractmethod
    async def offers(self, wishes: Sequence[Wish]) -> list[Offer]:
        """At least the cheapest offers for each wish. The caller filters them again."""

    @abstractmethod
    async def create(self, offer: Offer, label: str, script: str) -> str:
        """Returns the machine's id. It must never repeat a request that may have taken effect."""

    @abstractmethod
    async def machines(self) -> list[Listed]:
        """All machines that may cost money. It raises rather than return a part of them."""

    @abstractmethod
    async def destroy(self, machine_id: str) -> None:
        """Also returns if the machine has already gone, and then adds it to `found_gone` if it can tell."""

    async def destroy_all(self, ids: Sequence[str]) -> dict[str, str]:
        """Returns why, for each machine that may not have been destroyed."""
        turns = asyncio.Semaphore(DESTROYS_AT_ONCE)
        errors = {}

        async def destroy(machine_id: str) -> None:
            try:
                async with turns:
                    await ask(self.destroy(machine_id))
            except ProviderError as error:
                errors[machine_id] = str(error)

        await asyncio.gather(*map(destroy, ids))
        return errors

    async def last_lines(self, machine_id: str) -> str:
        """What the machine has printed last, if the provider can tell."""
        return ""


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        is_key = is_provider_variable(name) and re.search("KEY|TOKEN|SECRET", name)
        if is_key and len(value) >= MIN_SECRET:
            text = text.replace(value, "...")
    return re.sub(rf"{PREFIX}[\w-]+", f"{PREFIX}...", text).encode(errors="replace").decode()


def digest(*keys: str) -> str:
    """Stands for an account whose provider names none. It is too short to lead back to a key."""
    return hashlib.sha256(os.fsencode("\0".join(keys))).hexdigest()[:8]


async def ask(call: Awaitable[T], seconds: float = CALL_SECONDS) -> T:
    """Awaits a provider's call. Whatever goes wrong becomes a ProviderError."""
    try:
        async with asyncio.timeout(seconds):
            return await call
    except ProviderError:
        raise
    except TimeoutError:
        raise ProviderError(f"no answer came within {format_duration(seconds)}") from None
    except Exception as error:
        log.debug("a provider's answer was not understood", exc_info=True)
        kind = type(error).__name__
        raise ProviderError(f"its answer was not understood ({kind}: {error})") from None


def usable(offers: list[Offer], *, on_demand: bool) -> list[Offer]:
    """Leaves out repeated offers, and those whose price could not be counted against a limit."""
    found = {}
    for offer in offers:
        prices = (offer.price, offer.price_per_gb_out, offer.price_per_gb_in)
        others = (offer.mbit_out, offer.mbit_in, offer.compute_capability)
        if all(0 <= each < math.inf for each in (*prices, *others)):
            offer.on_demand = on_demand
            found[offer.id] = offer
    return list(found.values())
