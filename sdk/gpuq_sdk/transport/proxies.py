"""Chooses between a direct connection and the proxy that HTTPS_PROXY names.

A machine often has a proxy for the internet and a direct route to its cluster, without saying so in
NO_PROXY. So an address is first dialled directly, and failures to connect switch between the two ways.
The proxy only relays TLS, and sees neither tokens nor data.
"""

import os

from gpuq_sdk.join import is_loopback, split_address

_through_proxy: dict[str, bool] = {}
"""Whether each address goes through the proxy."""
_last_success_was_proxied = False
"""That way is the first choice for a new address."""
_worked_last_time: set[str] = set()


def for_address(address: str) -> str:
    """The proxy's URL for the next connection to HOST:PORT, or "" to dial it directly."""
    if not _through_proxy.get(address, _last_success_was_proxied):
        return ""
    return configured_for(address)


def note_success(address: str, proxy: str) -> None:
    global _last_success_was_proxied
    _through_proxy[address] = _last_success_was_proxied = bool(proxy)
    _worked_last_time.add(address)


def note_failure(address: str, proxy: str) -> None:
    """Switches the address between direct and proxy, after a second failure if it last worked."""
    if address in _worked_last_time:
        _worked_last_time.discard(address)
    elif proxy or configured_for(address):
        _through_proxy[address] = not proxy


def configured_for(address: str) -> str:
    url = os.environ.get("https_proxy") or os.environ.get("HTTPS_PROXY")
    if not url or is_loopback(split_address(address)[0]):
        return ""
    # Imported here, since importing it at the top would slow every command's start.
    from urllib.request import proxy_bypass

    if proxy_bypass(address):
        return ""
    return url if "://" in url else f"http://{url}"
