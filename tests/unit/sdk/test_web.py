"""The check on addresses that users' URLs lead to. Nothing is dialled."""

import pytest

from gpuq_sdk.errors import PermissionDeniedError
from gpuq_sdk.transport.web import addresses_of, is_public
from gpuq_sdk.v1.snapshot_service_pb2 import Reach

PRIVATE = [
    *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"),
    *(
        "224.0.0.1",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
    ),
]


@pytest.mark.parametrize("address", [*PRIVATE, "8.8.8.8", "2606:4700::1", "64:ff9b::808:808"])
def test_only_addresses_of_the_internet_are_public(address):
    assert is_public(address) == (address not in PRIVATE)


@pytest.mark.parametrize("host", ["localhost", "2130706433", "0x7f.1", "[::1]"])
def test_a_private_host_is_refused_however_it_is_written(host):
    with pytest.raises(PermissionDeniedError):
        addresses_of(Reach(hosts=[f"{host}:81"]), host, 80)
    for reach in (Reach(hosts=[host]), Reach(hosts=[f"{host}:80"]), Reach(is_unlimited=True)):
        assert addresses_of(reach, host, 80)
