"""What every provider offers to the renter, and how its failures are reported."""

import asyncio
import logging
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from typing import ClassVar, TypeVar

from gpuq_coordinator.pools.rules.market import Failure, Listed, Wish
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
CHECK_ADDRESS = "check_address"
"""An option of every pool. With the value "no", `pool add` does not try the cluster's address."""


class ProviderError(Exception):
    """A call to a provider has failed. Users can read the message, so secrets are taken out of it."""

    def __init__(self, message: str, failure: Failure = Failure.UNCLEAR, code: str = "") -> None:
        """`code` is the provider's own name for the error."""
        for name, value in os.environ.items():
            if (
                is_provider_variable(name)
                and re.search("KEY|TOKEN|SECRET", name)
                and len(value) >= MIN_SECRET
            ):
                message = message.replace(value, "...")
        message = re.sub(rf"{PREFIX}[\w-]+", f"{PREFIX}...", " ".join(message.split()))
        super().__init__(message.encode(errors="replace").decode()[:MAX_MESSAGE])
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
        self.self_release = ""
        """A line of sh with which a machine ends its own bill."""
        self.spot_notice = ""
        """The URL at which a machine learns that it is about to be taken away."""
        known = self.OPTIONS
        if known is not None and (unknown := set(spec.options) - {*known, CHECK_ADDRESS}):
            raise InvalidArgumentError(
                f"{spec.provider} has no option {min(unknown)[:40]!r}; it has {', '.join(known)}"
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

    @abstractmethod
    async def is_remote(self) -> bool | None:
        """Whether its machines are out on the internet, or None if that is not known."""

    async def check(self) -> None:
        """Raises if the keys are refused, or the pool's settings cannot work. It rents nothing."""
        await self.machines()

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
        """Also returns if the machine has already gone."""

    def number(self, option: str, default: float) -> float:
        try:
            if 0 <= (value := float(self.spec.options.get(option, default))) < math.inf:
                return value
        except ValueError:
            pass
        raise InvalidArgumentError(f"the option {option} must be a number, 0 or more")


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


def usable(offers: list[Offer]) -> list[Offer]:
    """Leaves out repeated offers, and those whose price could not be counted against a limit."""
    return list({each.id: each for each in offers if 0 <= each.price < math.inf}.values())
