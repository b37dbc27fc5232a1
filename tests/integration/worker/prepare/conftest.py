from contextlib import closing

import pytest

from tests.rig.projects import Index


@pytest.fixture
def index(tmp_path):
    with closing(Index(tmp_path / "index")) as served:
        for name in ("kit", "plotter", "linter"):
            served.publish(name)
        yield served


@pytest.fixture
def node(rig, index):
    """A rig with one worker, whose pip is set to use the index."""
    rig.add_worker("a", env=index.env)
    return rig
