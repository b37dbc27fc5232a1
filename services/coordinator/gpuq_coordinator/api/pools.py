"""The handlers for pools, and the checks that come before a pool may spend anything."""

import asyncio
import ipaddress
from collections.abc import Awaitable, Iterator
from difflib import get_close_matches
from typing import TypeVar
from urllib.parse import urlsplit

from gpuq_coordinator.api.gate import Call
from gpuq_coordinator.pools.providers import completed, provider_of
from gpuq_coordinator.pools.providers.base import Provider, ProviderError, ask
from gpuq_coordinator.pools.providers.start_script import start_script
from gpuq_coordinator.pools.rules import events, pool_specs, views
from gpuq_coordinator.pools.rules.market import Wish
from gpuq_coordinator.pools.rules.pool_specs import CHECK_ADDRESS
from gpuq_coordinator.settings import Config
from gpuq_sdk import join as joins
from gpuq_sdk.contract.machines.gpu_models import model_class
from gpuq_sdk.contract.units import format_dollars
from gpuq_sdk.errors import InvalidArgumentError, StateError
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.pool_pb2 import Offer, PoolSpec

T = TypeVar("T")
DIAL_SECONDS = 5
BUILD_WAIT_SECONDS = 75
MODELS_NAMED = 12
_OPEN_IT = "run `gpuqctl up --advertise HOST` on a host that they can dial"


async def add_pool(call: Call, request: api.AddPoolRequest) -> api.AddPoolResponse:
    term = call.term
    spec = completed(request.spec, term.config.store.public_url or term.config.store.url)
    await term.engine.ask(views.check_change, spec)
    provider = provider_of(spec)
    # A provider's outage must not keep an admin from lowering a limit.
    if await term.engine.ask(views.changes_only_limits, spec):
        pool = await term.engine.apply(events.on_add, spec)
        return api.AddPoolResponse(pool=pool, warnings=_about_release(provider))
    _check_script(provider, term.config)
    await _answer(provider, provider.check())
    warnings = [*await _check_addresses(provider, term.config), *await _check_offers(provider)]
    warnings += [
        *_about_options(spec),
        *await _check_steady_offers(spec),
        *_about_release(provider),
    ]
    try:
        async with asyncio.timeout(BUILD_WAIT_SECONDS):
            await term.archives.prepare(pool_specs.ARCHITECTURE)
    except TimeoutError:
        warnings.append("renting starts once the coordinator has built gpuq for the nodes")
    return api.AddPoolResponse(pool=await term.engine.apply(events.on_add, spec), warnings=warnings)


async def list_pools(call: Call, request: api.ListPoolsRequest) -> api.ListPoolsResponse:
    found = await call.engine.ask(views.list_pools, with_options=call.caller.admin)
    return api.ListPoolsResponse(pools=found)


async def list_offers(call: Call, request: api.ListOffersRequest) -> api.ListOffersResponse:
    pool = await call.engine.ask(views.known, request.pool)
    offers = [
        o for o in await _offers(provider_of(pool.spec)) if pool_specs.is_affordable(pool.spec, o)
    ]
    return api.ListOffersResponse(offers=views.best_first(pool, offers))


async def resume_pool(call: Call, request: api.ResumePoolRequest) -> api.ResumePoolResponse:
    return api.ResumePoolResponse(pool=await call.engine.apply(events.on_resume, request.pool))


async def remove_pool(call: Call, request: api.RemovePoolRequest) -> api.RemovePoolResponse:
    await call.engine.apply(events.on_remove, request.pool, move_jobs=request.now)
    return api.RemovePoolResponse()


async def release_machines(
    call: Call, request: api.ReleaseMachinesRequest
) -> api.ReleaseMachinesResponse:
    return api.ReleaseMachinesResponse(pools=await call.engine.apply(events.on_release_all))


async def _answer(provider: Provider, question: Awaitable[T]) -> T:
    try:
        return await ask(question)
    except ProviderError as error:
        raise StateError(f"the provider {provider.spec.provider} failed: {error}") from None


async def _offers(provider: Provider) -> list[Offer]:
    """The offers of the pool's GPU models at any price, the cheapest GPU-hour first."""
    spec = provider.spec
    found = await _answer(provider, provider.offers([Wish(models=frozenset(spec.gpu_models))]))
    wanted = (offer for offer in found if pool_specs.is_wanted(spec, offer))
    return sorted(wanted, key=pool_specs.unit_price)


async def _check_offers(provider: Provider) -> list[str]:
    spec = provider.spec
    offers = await _offers(provider)
    if offers and pool_specs.is_affordable(spec, offers[0]):
        return []
    if offers:
        cheapest, most = map(format_dollars, (pool_specs.unit_price(offers[0]), spec.max_price))
        return [f"no offer is under {most} a GPU-hour now; the cheapest is {cheapest}"]
    others = await _answer(provider, provider.offers([Wish()])) if spec.gpu_models else []
    models = sorted({model_class(offer.gpu_model) for offer in others})
    if not models or not set(spec.gpu_models).isdisjoint(models):
        floors = ", ".join(f"{name}={pool_specs.floor(spec, name):g}" for name in pool_specs.FLOORS)
        raise InvalidArgumentError(
            f"{spec.provider} offers no machine with these settings; check --disk and each --option, "
            f"among them {floors}"
        )
    raise InvalidArgumentError(
        f"{spec.provider} offers no {' or '.join(spec.gpu_models)}; give --gpu a model that it has, "
        f"such as {', '.join(models[:MODELS_NAMED])}"
    )


async def _check_steady_offers(spec: PoolSpec) -> list[str]:
    if not spec.on_demand_after_seconds:
        return []
    offers = await _offers(provider_of(pool_specs.for_offer(spec, on_demand=True)))
    if offers and pool_specs.is_affordable(spec, offers[0]):
        return []
    return ["no on-demand offer is within --max-price now, so --on-demand-after has no effect"]


def _about_options(spec: PoolSpec) -> Iterator[str]:
    """A provider's program may have options of any name."""
    own = [*pool_specs.COMMON_OPTIONS, "on_exit", "spot_notice"]
    for name in sorted(spec.options.keys() - own):
        for meant in get_close_matches(name, own, 1, 0.85):
            yield f"the option {name} is only passed to the provider; did you mean {meant}?"


def _about_release(provider: Provider) -> list[str]:
    if provider.self_release:
        return []
    return [
        "these machines cannot release themselves, so while the coordinator is away they are billed "
        "past any budget; give --option on_exit= a line of sh that ends a machine's bill"
    ]


def _check_script(provider: Provider, config: Config) -> None:
    join = joins.encode(config.join("0" * 48))
    longest = Offer(gpus=1, gpu_model="x" * 64)
    node = f"{provider.spec.name}-00000000"
    size = len(start_script(provider, config.required_installer(), join, node, longest))
    if size > provider.MAX_SCRIPT:
        raise StateError(
            f"the script that joins a machine has {size} characters, and {provider.spec.provider} "
            f"takes {provider.MAX_SCRIPT}; advertise fewer coordinators, or use a CA with an EC key"
        )


async def _check_addresses(provider: Provider, config: Config) -> list[str]:
    """Refuses a pool whose machines could not reach the coordinator, its web port or the store."""
    if provider.spec.options.get(CHECK_ADDRESS) == "no":
        return []
    is_remote = await _answer(provider, provider.is_remote())
    urls = {
        "the coordinator": f"//{config.addresses[0]}",
        "the web port": config.required_installer().urls[0],
        "the store": config.store.public_url or config.store.url,
    }
    warnings: list[str] = []
    for what, url in urls.items():
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or (80 if parts.scheme == "http" else 443)
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                _, writer = await asyncio.open_connection(host, port)
        except OSError:
            raise StateError(
                f"{what} does not answer at {parts.netloc}, where rented machines would dial it; "
                f"open that port, or add --option {CHECK_ADDRESS}=no if only this host cannot"
            ) from None
        peer = ipaddress.ip_address(writer.get_extra_info("peername")[0])
        writer.close()
        if not peer.is_global and is_remote:
            raise StateError(
                f"rented machines cannot reach {what} at {parts.netloc}, a private address; "
                f"{_OPEN_IT}, or add --option {CHECK_ADDRESS}=no if they are in its network"
            )
        if peer.is_loopback and is_remote is None:
            warnings = warnings or [
                f"{what} is on loopback, which other machines cannot reach; {_OPEN_IT}"
            ]
    return warnings
