"""vast.ai, through its HTTP API. Its machines are containers, and are stopped without notice."""

import asyncio
import json
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp

from gpuq_coordinator.pools.providers.base import (
    MAX_MESSAGE,
    Provider,
    ProviderError,
    ask,
    digest,
    usable,
    without_secrets,
)
from gpuq_coordinator.pools.rules import pool_specs
from gpuq_coordinator.pools.rules.market import Failure, Listed, Wish
from gpuq_coordinator.rules.model.lanes import MEMORY_SLACK
from gpuq_host import clock
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.machines.gpu_models import model_class
from gpuq_sdk.contract.units import GIB, MIB
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.join import is_loopback
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec

URL = "https://console.vast.ai"
OFFERS_A_SEARCH = 128
PAGE = 25
HOURS_A_MONTH = 30 * 24
# A bid of exactly the minimum is lost to the next bidder at once.
BID_MARGIN = 1.1
MIN_DISK = 8 * GIB
# Each route has a least time between two requests, which its refusal may name.
PAUSES_AFTER_429 = (0.5, 1, 2, 4, 8)
MAX_SPACING = 10
LOG_POLLS = 15
_STOPPED = ("exited", "stopped", "offline", "unknown")
_FAILED_START = re.compile(
    r"error response from daemon|oci runtime|unable to start|failed to (create|start)", re.I
)
_GONE = ("not_found", "no_such_instance")

_spacing: dict[tuple[str, str], float] = {}
_free_at: dict[tuple[str, str], float] = {}
"""By method and route, as the one above."""
_accounts: dict[str, str] = {}
"""By the digest of a key."""


class Vast(Provider):
    """Finds its key in VAST_API_KEY, and another address than the usual one in VAST_URL."""

    OPTIONS = ("reliability", "hours")
    MAX_SCRIPT = 4048
    DISK_BYTES = 50 * GIB
    CONTAINER_IMAGE = "nvidia/cuda:12.8.1-base-ubuntu24.04"

    def __init__(self, spec: PoolSpec) -> None:
        super().__init__(spec)
        self._url = (os.environ.get("VAST_URL") or URL).rstrip("/")
        self._reliability = pool_specs.number(spec, "reliability", 0.95)
        self._hours = pool_specs.number(spec, "hours", 24)
        if 0 < spec.disk_bytes < MIN_DISK:
            raise InvalidArgumentError("vast.ai rents no disk under 8G; raise --disk")
        self._disk = (spec.disk_bytes or self.DISK_BYTES) / GIB
        # Each container has a key that can manage only that container.
        self.self_release = (
            "printf 'Authorization: Bearer %s\\n' \"$CONTAINER_API_KEY\" | curl -fsS -H @- "
            f'-X DELETE {shlex.quote(self._url)}/api/v0/instances/"$CONTAINER_ID"/'
        )

    async def is_remote(self) -> bool:
        return not is_loopback(urlsplit(self._url).hostname or "")

    async def account(self) -> str:
        key = digest(self._url, os.environ.get("VAST_API_KEY", ""))
        if key not in _accounts:
            try:
                _accounts[key] = str((await self._call("GET", "/api/v0/users/current/"))["id"])
            except ProviderError as error:
                if error.code != "auth_error":
                    raise
                return key  # A key can be limited to machines.
        return _accounts[key]

    async def offers(self, wishes: Sequence[Wish]) -> list[Offer]:
        names: list[str] = []
        if any(wish.models for wish in wishes):
            names = (await self._call("GET", "/api/v0/gpu_names/unique/"))["gpu_names"]
        found: list[Offer] = []
        for wish in wishes:
            wanted = [name for name in names if model_class(name) in wish.models]
            if wanted or not wish.models:
                answer = await self._call(
                    "POST", "/api/v0/bundles/", json=self._query(wish, wanted)
                )
                found += map(self._offer, answer["offers"])
        return usable(found, on_demand=self.spec.on_demand)

    async def create(self, offer: Offer, label: str, script: str) -> str:
        request: dict[str, Any] = {
            "client_id": "me",
            "image": self.spec.container_image,
            "env": {},
            "price": None if self.spec.on_demand else offer.bid,
            "disk": self._disk,
            "label": label,
            "onstart": script,
            "runtype": "ssh",
            "cancel_unavail": True,
        }
        answer = await self._call("PUT", f"/api/v0/asks/{quote(offer.id, '')}/", json=request)
        return str(answer["new_contract"])

    async def machines(self) -> list[Listed]:
        order = json.dumps([{"col": "id", "dir": "asc"}])
        query = {"select_filters": "{}", "order_by": order, "limit": str(PAGE)}
        found: list[Listed] = []
        while True:
            page = await self._call("GET", "/api/v1/instances/", params=query)
            found += map(_listed, page["instances"])
            if not page.get("next_token"):
                return found
            query["after_token"] = page["next_token"]

    async def destroy(self, machine_id: str) -> None:
        try:
            await self._call("DELETE", f"/api/v0/instances/{quote(machine_id, '')}/")
        except ProviderError as error:
            if error.code not in _GONE:  # A wrong key or address can give status 404 too.
                raise
            self.found_gone.add(machine_id)

    async def destroy_all(self, ids: Sequence[str]) -> dict[str, str]:
        """What one request for all does with a machine that has gone is not documented."""
        if len(ids) > 1:
            with suppress(ProviderError, ValueError):
                request = {"instance_ids": [int(each) for each in ids]}
                await ask(self._call("DELETE", "/api/v0/instances/", json=request))
                return {}
        errors: dict[str, str] = {}
        for machine_id in ids:
            errors |= await super().destroy_all([machine_id])
        return errors

    async def last_lines(self, machine_id: str) -> str:
        path = f"/api/v0/instances/request_logs/{quote(machine_id, '')}/"
        url = (await self._call("PUT", path, json={"tail": "30"}))["result_url"]
        # The log appears at that address once the host has sent it, and needs no key.
        async with aiohttp.ClientSession(trust_env=await self.is_remote()) as http:
            for _ in range(LOG_POLLS):
                async with http.get(url) as response:
                    if response.status == 200:
                        return (await response.content.read(1 << 16)).decode(errors="replace")
                await asyncio.sleep(0.3)
        return ""

    def _query(self, wish: Wish, names: list[str]) -> dict[str, Any]:
        floor = partial(pool_specs.floor, self.spec)
        needs = wish.software
        capability = {"gte": round(100 * max(floor("compute_capability"), needs.least_capability))}
        if needs.most_capability:
            capability["lte"] = round(100 * needs.most_capability)
        return {
            "verified": {"eq": True},
            "external": {"eq": False},
            "rentable": {"eq": True},
            "rented": {"eq": False},
            "cpu_arch": {"eq": "amd64"},
            "reliability": {"gte": self._reliability},
            "num_gpus": {"gte": max(wish.gpus, 1)},
            "gpu_arch": {"eq": "nvidia"},
            "cuda_max_good": {
                "gte": max(floor("cuda"), float(cuda.format_version(needs.version) or 0))
            },
            "compute_cap": capability,
            "inet_up": {"gte": floor("mbit")},
            "inet_down": {"gte": floor("mbit")},
            "duration": {"gte": self._hours * 3600},
            "gpu_ram": {"gte": int(wish.vram * MEMORY_SLACK / MIB)},
            "cpu_ram": {"gte": int(wish.ram * MEMORY_SLACK / MIB)},
            "disk_space": {"gte": self._disk},
            **({"gpu_name": {"in": names}} if names else {}),
            "type": "on-demand" if self.spec.on_demand else "bid",
            "allocated_storage": self._disk,
            "order": [["dph_total", "asc"]],
            "limit": OFFERS_A_SEARCH,
        }

    def _offer(self, row: dict[str, Any]) -> Offer:
        bid = row["dph_base"] if self.spec.on_demand else round(row["min_bid"] * BID_MARGIN, 4)
        return Offer(
            id=str(row["id"]),
            host=str(row.get("machine_id") or ""),
            gpu_model=row["gpu_name"][:64],
            gpus=row["num_gpus"],
            vram_bytes=int(row["gpu_ram"] * MIB),
            ram_bytes=int((row.get("cpu_ram") or 0) * MIB),
            price=bid + (row.get("storage_cost") or 0) * self._disk / HOURS_A_MONTH,
            bid=bid,
            price_per_gb_out=row.get("inet_up_cost") or 0,
            price_per_gb_in=row.get("inet_down_cost") or 0,
            mbit_out=row.get("inet_up") or 0,
            mbit_in=row.get("inet_down") or 0,
            cuda_version=str(row.get("cuda_max_good") or "")[:16],
            compute_capability=(row.get("compute_cap") or 0) / 100,
        )

    async def _call(self, method: str, path: str, **content: Any) -> Any:
        status, text = await self._send_in_turn(method, path, content)
        code = ""
        with suppress(ValueError):
            answer = json.loads(text)
            # A bid that is too low can be called a failure, and still make a stopped machine.
            if answer.get("new_contract") or (status == 200 and answer.get("success", True)):
                return answer
            code = str(answer.get("error") or "")
            text = " ".join(
                str(answer.get(key) or "") for key in ("error", "msg", "message", "detail")
            )
        if status == 401 or "auth_error" in text or (status == 403 and method != "PUT"):
            message = f"vast.ai refused the key in VAST_API_KEY: {text}"
            raise ProviderError(message, Failure.REFUSED, "auth_error")
        failure = Failure.REFUSED if 400 <= status < 500 or "credit" in text else Failure.UNCLEAR
        failure = Failure.TAKEN if "no_such_ask" in text else failure
        raise ProviderError(f"vast.ai answered {status}: {text}", failure, code)

    async def _send_in_turn(
        self, method: str, path: str, content: dict[str, Any]
    ) -> tuple[int, str]:
        """A request is repeated only after status 429, which means that it was not carried out."""
        route = method, self._url + re.sub(r"\d+/$", "", path)
        for pause in (*PAUSES_AFTER_429, 0):
            turn = max(_free_at.get(route, 0), clock.now())
            _free_at[route] = turn + _spacing.get(route, 0)
            await asyncio.sleep(turn - clock.now())
            status, text = await self._send(method, path, content)
            if status != 429:
                break
            if named := re.search(r"threshold=(\d+(?:\.\d+)?)", text):
                _spacing[route] = min(1.05 * float(named[1]), MAX_SPACING)
            _free_at[route] = max(_free_at[route], clock.now() + max(pause, _spacing.get(route, 0)))
        return status, text

    async def _send(self, method: str, path: str, content: dict[str, Any]) -> tuple[int, str]:
        if not (key := os.environ.get("VAST_API_KEY", "").strip()):
            raise ProviderError(
                "the coordinator has no VAST_API_KEY; set it, and run `gpuqctl up` again",
                Failure.REFUSED,
            )
        options: dict[str, Any] = {"trust_env": await self.is_remote(), "middlewares": [_only_once]}
        async with (
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}, **options) as http,
            http.request(method, self._url + path, **content) as response,
        ):
            return response.status, await response.text(errors="replace")


def _listed(row: dict[str, Any]) -> Listed:
    status = row.get("actual_status")
    message = without_secrets(" ".join(str(row.get("status_msg") or "").split()))[:MAX_MESSAGE]
    has_failed = status != "running" and bool(_FAILED_START.search(message))
    return Listed(
        str(row["id"]),
        row.get("label") or "",
        is_stopped=has_failed or status in _STOPPED or row.get("intended_status") == "stopped",
        message="" if message.startswith("success") else message,
        started_at=row.get("start_date") or 0,
    )


async def _only_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would repeat a PUT whose connection broke, and so could rent a second machine."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError as error:
        raise ProviderError(f"vast.ai is out of reach: {error}", Failure.REFUSED) from None
    except aiohttp.ClientError as error:
        raise ProviderError(f"the connection to vast.ai broke: {error}") from None
