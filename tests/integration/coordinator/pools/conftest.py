from contextlib import ExitStack, closing

import pytest

from tests.rig import until
from tests.rig.providers import Ec2, Moto, Vast


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with closing(Moto(tmp_path_factory.mktemp("moto"))) as server:
        yield server


@pytest.fixture
def stack(make_rig):
    """What is added to it is closed before the test's clusters are."""
    with ExitStack() as exits:
        yield exits


@pytest.fixture
def vast(stack, tmp_path, archive):
    return stack.enter_context(closing(Vast(tmp_path / "vast")))


@pytest.fixture
def ec2(stack, tmp_path, archive, moto):
    return stack.enter_context(closing(Ec2(tmp_path / "ec2", moto)))


@pytest.fixture(params=["vast", "ec2"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def rent(stack, make_rig):
    """Makes a cluster with the pool `spot`. Afterwards, removing that pool must leave no machine."""

    def make(cloud, coordinators=None, **settings):
        own = coordinators or {"coordinator": {}}
        rig = make_rig(coordinators={name: cloud.variables | own[name] for name in own})
        rig.settings = {"max_nodes": 1, "max_price": 2, "idle": 1, **cloud.pool, **settings}
        rig.client.add_pool("spot", **rig.settings)
        rig.pool = lambda: rig.client.pools()[0]
        stack.callback(remove, rig, cloud)
        return rig

    def remove(rig, cloud):
        rig.client.remove_pool("spot", now=True)
        until(lambda: not rig.client.pools())
        assert not cloud.billed and not cloud.touched_strangers
        assert cloud.peak <= rig.settings["max_nodes"]
        assert not [token for token in rig.client.tokens() if token.name.startswith("spot-")]

    return make
