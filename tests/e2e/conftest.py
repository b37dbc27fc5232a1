import json
from contextlib import closing

import pytest

from tests.rig import until
from tests.rig.rig import Processes, gpuqctl


class Home(Processes):
    """A user's machine, where `gpuqctl up` runs the cluster."""

    def ctl(self, *arguments, env=None, **options):
        return gpuqctl(*arguments, env=self.env | (env or {}), cwd=self.folder, **options)

    def json(self, *arguments, **options):
        return json.loads(self.ctl("--json", *arguments, **options).stdout)

    def close(self):
        try:
            self.ctl("down")
            until(lambda: not self.marked(), 15, "down to leave nothing running")
        finally:
            super().close()


@pytest.fixture
def home(tmp_path):
    with closing(Home(tmp_path)) as machine:
        yield machine
