import asyncio
import platform
from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings

from gpuq_coordinator.releases.archives import Archives
from tests.rig import Rig, Servers, background

settings.register_profile("gpuq", deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("gpuq")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """The SDK keeps a record of each fetch in gpuq's folder, which must not be the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUQ_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with closing(Servers(tmp_path_factory.mktemp("servers"))) as shared:
        yield shared


@pytest.fixture(scope="session")
def archive():
    """What bare machines download. The first build takes a minute, and is kept in the user's cache."""
    with background() as threads:  # The browser's tests have an event loop in this thread.
        return threads.submit(asyncio.run, Archives().prepare(platform.machine())).result()


@pytest.fixture
def make_rig(request, tmp_path):
    """With own_servers, the test may kill etcd and MinIO."""
    with ExitStack() as stack:

        def make(own_servers=False, etcd_flags=(), **settings):
            if own_servers:
                servers = stack.enter_context(closing(Servers(tmp_path / "servers", etcd_flags)))
            else:
                servers = request.getfixturevalue("servers")
            return stack.enter_context(closing(Rig(tmp_path, servers, **settings))).ready()

        yield make


@pytest.fixture
def rig(make_rig):
    """A coordinator of the test's own, with no workers."""
    return make_rig()


@pytest.fixture(scope="session")
def _shared(servers, tmp_path_factory):
    with closing(Rig(tmp_path_factory.mktemp("shared"), servers)) as shared:
        shared.ready().add_workers("w1", "w2", node="box")
        yield shared


@pytest.fixture
def cluster(_shared, tmp_path):
    """A cluster with two workers that tests share, so they must break nothing in it."""
    _shared.folder, home = tmp_path, _shared.folder
    _shared.notes.clear()
    _shared.node_dir = home / "nodes" / "box"
    yield _shared
    _shared.folder = home
    _shared.client.cancel(_shared.unfinished)
    _shared.client.wait_all(_shared.unfinished, timeout=60)
