"""Any other provider, through a program gpuq-provider-NAME that takes a verb and speaks JSON."""

import json
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from gpuq_coordinator.pools.providers.base import (
    MAX_MESSAGE,
    Provider,
    ProviderError,
    digest,
    usable,
    without_secrets,
)
from gpuq_coordinator.pools.rules.market import Failure, Listed, Wish
from gpuq_host.commands import run_command
from gpuq_sdk.contract.limits import PROVIDER_PATH, is_provider_variable
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec

T = TypeVar("T")


class _Offer(msgspec.Struct):
    id: str | int
    gpus: int
    price: float
    gpu_model: str | None = None
    vram_bytes: float | None = None
    ram_bytes: float | None = None
    price_per_gb_out: float | None = None
    price_per_gb_in: float | None = None
    mbit_out: float | None = None
    mbit_in: float | None = None
    cuda_version: str | float | None = None
    compute_capability: float | None = None


class _Machine(msgspec.Struct):
    id: str | int
    state: str
    label: str | None = None
    message: str | None = None


class _Created(msgspec.Struct):
    id: str | int


class Program(Provider):
    """Runs the program once for each call."""

    def __init__(self, spec: PoolSpec) -> None:
        super().__init__(spec)
        self.self_release = spec.options.get("on_exit", "")
        self.spot_notice = spec.options.get("spot_notice", "")
        self._name = f"gpuq-provider-{spec.provider}"

    async def is_remote(self) -> None:
        return None

    async def account(self) -> str:
        names = (
            n for n in sorted(os.environ) if n.startswith("GPUQ_PROVIDER_") and n != PROVIDER_PATH
        )
        return digest(*(f"{name}={os.environ[name]}" for name in names))

    async def offers(self, wishes: Sequence[Wish]) -> list[Offer]:
        found = self._read(await self._run("offers"), list[_Offer])
        return usable(
            [
                Offer(
                    id=str(each.id),
                    gpu_model=(each.gpu_model or "")[:64],
                    gpus=each.gpus,
                    vram_bytes=int(each.vram_bytes or 0),
                    price=each.price,
                    ram_bytes=int(each.ram_bytes or 0),
                    price_per_gb_out=each.price_per_gb_out or 0,
                    price_per_gb_in=each.price_per_gb_in or 0,
                    mbit_out=each.mbit_out or 0,
                    mbit_in=each.mbit_in or 0,
                    cuda_version=str(each.cuda_version or "")[:16],
                    compute_capability=each.compute_capability or 0,
                )
                for each in found
            ],
            on_demand=self.spec.on_demand,
        )

    async def create(self, offer: Offer, label: str, script: str) -> str:
        answer = await self._run("create", offer=offer.id, label=label, script=script)
        return str(self._read(answer, _Created).id)

    async def machines(self) -> list[Listed]:
        found = self._read(await self._run("list"), list[_Machine])
        return [
            Listed(
                str(each.id),
                each.label or "",
                is_stopped=each.state in ("stopped", "failed"),
                message=without_secrets(" ".join((each.message or "").split()))[-MAX_MESSAGE:],
            )
            for each in found
        ]

    async def destroy(self, machine_id: str) -> None:
        await self._run("destroy", id=machine_id)

    async def _run(self, verb: str, **fields: Any) -> str:
        spec = self.spec
        request = {
            "options": dict(spec.options),
            "on_demand": spec.on_demand,
            "disk_bytes": spec.disk_bytes or None,
            "image": spec.image or None,
            **fields,
        }
        # The coordinator's own settings include the store's keys.
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GPUQ_") or is_provider_variable(name)
        }
        env["PATH"] = os.pathsep.join(filter(None, map(env.get, (PROVIDER_PATH, "PATH"))))
        try:
            done = await run_command([self._name, verb], json.dumps(request), env)
        except OSError as error:
            raise ProviderError(
                f"the program {self._name} does not run ({error.strerror}); the providers are vast, "
                f"ec2, and such programs on the coordinator's PATH, which `gpuqctl up` takes from your shell",
                Failure.REFUSED,
            ) from None
        if done.returncode:
            said = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
            raise ProviderError(
                f"`{self._name} {verb}` exited with {done.returncode}: {said or 'it said nothing'}"
            )
        return done.stdout

    def _read(self, answer: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(answer, type=kind, strict=False)
        except msgspec.DecodeError as error:
            raise ProviderError(
                f"{self._name} printed {answer[:80]!r}, which is not the JSON expected: {error}"
            ) from None
