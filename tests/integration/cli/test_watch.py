import os
import pty
import subprocess

import pytest

from tests.rig.rig import BIN


@pytest.mark.parametrize("columns", [60, 80])
def test_watch_draws_one_screenful_with_running_jobs_first_and_follows_changes(rig, columns):
    def next_frame():
        nonlocal seen
        while seen.count(b"\033[H\033[J") < 2:
            seen += os.read(screen, 65536)
        _, frame, rest = seen.split(b"\033[H\033[J", 2)
        seen = b"\033[H\033[J" + rest
        return frame.decode().splitlines()

    rig.add_worker("a-worker-with-a-long-name", "--require-approval", "--approval-timeout", "10m")
    rig.client.submit_many(["true"], name="a-long-name-{i}", params={"i": "1..300"}, gpus=1)
    last, seen = rig.sh("true"), b""
    screen, terminal = pty.openpty()
    env = rig.env | {"COLUMNS": str(columns), "LINES": "24", "NO_COLOR": "1"}
    with subprocess.Popen(
        [BIN / "gpuqctl", "status", "--watch"], stdout=terminal, env=env
    ) as watch:
        try:
            frame = next_frame()
            assert len(frame) < 24 and max(map(len, frame)) <= columns
            assert frame[1].startswith(str(last)) and "PENDING_REVIEW" in frame[1]
            rig.client.cancel("1-300")
            assert any(", 0 queued" in next_frame()[-1] for _ in range(30))
        finally:
            watch.kill()
            os.close(screen)
            os.close(terminal)
