"""The ports that `up` picks, none of which is bound until all are picked."""

import pytest

from gpuq_cli.local import configure
from gpuq_cli.local.cluster import Config


@pytest.mark.parametrize(
    ("old", "port"),
    [(None, 0), (None, 20_001), (Config(etcd_port=20_002, etcd_peer_port=20_003), 20_000)],
)
def test_no_two_servers_get_one_port(monkeypatch, old, port):
    draws = iter(range(20_000, 20_100))
    monkeypatch.setattr(configure.random, "randrange", lambda *bounds: next(draws))
    monkeypatch.setattr(configure, "is_free", lambda *address: True)
    config = configure._with_ports(old or Config(), old, port, set())
    public = {config.port, config.store_port, config.web_port}
    assert len(public | {config.etcd_port, config.etcd_peer_port, config.minio_port}) == 6
