"""vast.ai, through its HTTP API. Its machines are containers, and are stopped without notice."""

import asyncio
import json
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp

from gpuq_coordinator.pools.providers.base import Provider, ProviderError, usable
from gpuq_coordinator.pools.rules.market import Failure, Listed, Wish
from gpuq_sdk.contract.gpu_models import model_class
from gpuq_sdk.contract.units import GIB, MIB
from gpuq_sdk.join import is_loopback
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec

URL = "https://console.vast.ai"
OFFERS_A_SEARCH = 64
PAGE = 25
HOURS_A_MONTH = 30 * 24
# A bid of exactly the minimum is lost to the next bidder at once.
BID_MARGIN = 1.1
# It allows about one create in 4.5 s, and does not say when to try again.
PAUSES_AFTER_429 = (0.5, 1, 2, 4, 8)
_STOPPED = ("exited", "stopped", "offline")


class Vast(Provider):
    """Finds its key in VAST_API_KEY, and another address than the usual one in VAST_URL."""

    OPTIONS = ("reliability", "traffic")
    MAX_SCRIPT = 4048
    DISK_BYTES = 50 * GIB
    CONTAINER_IMAGE = "nvidia/cuda:12.8.1-base-ubuntu24.04"

    def __init__(self, spec: PoolSpec) -> None:
        super().__init__(spec)
        self._url = (os.environ.get("VAST_URL") or URL).rstrip("/")
        self._reliability = self.number("reliability", 0.95)
        self._traffic = self.number("traffic", 1)
        self._disk = (spec.disk_bytes or self.DISK_BYTES) / GIB
        # Each container has a key that can manage only that container.
        self.self_release = (
            "printf 'Authorization: Bearer %s\\n' \"$CONTAINER_API_KEY\" | curl -fsS -H @- "
            f'-X DELETE {shlex.quote(self._url)}/api/v0/instances/"$CONTAINER_ID"/'
        )

    async def is_remote(self) -> bool:
        return not is_loopback(urlsplit(self._url).hostname or "")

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
        return usable(found)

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
        found = []
        while True:
            page = await self._call("GET", "/api/v1/instances/", params=query)
            for each in page["instances"]:
                is_stopped = each.get("actual_status") in _STOPPED
                is_stopped = is_stopped or each.get("intended_status") == "stopped"
                found.append(Listed(str(each["id"]), each.get("label") or "", is_stopped))
            if not page.get("next_token"):
                return found
            query["after_token"] = page["next_token"]

    async def destroy(self, machine_id: str) -> None:
        try:
            await self._call("DELETE", f"/api/v0/instances/{quote(machine_id, '')}/")
        except ProviderError as error:
            if "no_such_instance" not in str(error):
                raise

    def _query(self, wish: Wish, names: list[str]) -> dict[str, Any]:
        return {
            "verified": {"eq": True},
            "external": {"eq": False},
            "rentable": {"eq": True},
            "rented": {"eq": False},
            "cpu_arch": {"eq": "amd64"},
            "reliability": {"gte": self._reliability},
            "num_gpus": {"gte": max(wish.gpus, 1)},
            "gpu_ram": {"gte": wish.vram // MIB},
            "disk_space": {"gte": self._disk},
            **({"gpu_name": {"in": names}} if names else {}),
            "type": "on-demand" if self.spec.on_demand else "bid",
            "allocated_storage": self._disk,
            "order": [["dph_total", "asc"]],
            "limit": OFFERS_A_SEARCH,
        }

    def _offer(self, row: dict[str, Any]) -> Offer:
        bid = row["dph_base"] if self.spec.on_demand else round(row["min_bid"] * BID_MARGIN, 4)
        disk = (row.get("storage_cost") or 0) * self._disk / HOURS_A_MONTH
        traffic = self._traffic * (
            (row.get("inet_up_cost") or 0) + (row.get("inet_down_cost") or 0)
        )
        return Offer(
            id=str(row["id"]),
            gpu_model=row["gpu_name"][:64],
            gpus=row["num_gpus"],
            vram_bytes=int(row["gpu_ram"] * MIB),
            ram_bytes=int((row.get("cpu_ram") or 0) * MIB),
            price=bid + disk + traffic,
            bid=bid,
            host=str(row.get("machine_id") or ""),
        )

    async def _call(self, method: str, path: str, **content: Any) -> Any:
        """A request is repeated only after status 429, which means that it was not carried out."""
        status, text = await self._send(method, path, content)
        for pause in PAUSES_AFTER_429:
            if status == 429:
                await asyncio.sleep(pause)
                status, text = await self._send(method, path, content)
        with suppress(ValueError):
            answer = json.loads(text)
            # A bid that is too low can be called a failure, and still make a stopped machine.
            if answer.get("new_contract") or (status == 200 and answer.get("success", True)):
                return answer
            text = " ".join(str(answer.get(key) or "") for key in ("error", "msg"))
        if status in (401, 403) or "auth_error" in text:
            raise ProviderError(f"vast.ai refused the key in VAST_API_KEY: {text}", Failure.REFUSED)
        failure = Failure.REFUSED if status == 429 or "credit" in text else Failure.UNCLEAR
        failure = Failure.TAKEN if "no_such_ask" in text else failure
        raise ProviderError(f"vast.ai answered {status}: {text}", failure)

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
