"""The choice between a direct connection and HTTPS_PROXY."""

import pytest

from gpuq_sdk.transport import proxies

PROXY, COORDINATOR, STORE = "http://proxy.example:3128", "a.example:7440", "a.example:7441"


@pytest.fixture(autouse=True)
def machine_with_a_proxy(monkeypatch):
    monkeypatch.setenv("https_proxy", PROXY)
    monkeypatch.setenv("no_proxy", "none")
    monkeypatch.setattr(proxies, "_through_proxy", {})
    monkeypatch.setattr(proxies, "_last_success_was_proxied", False)
    monkeypatch.setattr(proxies, "_worked_last_time", set())


def fail(address):
    proxies.note_failure(address, proxies.for_address(address))
    return proxies.for_address(address)


def test_failures_switch_the_way_of_that_address_alone():
    assert fail(COORDINATOR) == PROXY
    assert proxies.for_address(STORE) == ""
    assert fail(COORDINATOR) == ""


def test_a_way_that_worked_gets_a_second_try_and_is_the_first_choice_for_a_new_address():
    proxies.note_success(COORDINATOR, PROXY)
    assert proxies.for_address(STORE) == PROXY
    assert [fail(COORDINATOR), fail(COORDINATOR)] == [PROXY, ""]
