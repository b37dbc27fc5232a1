"""The process that holds one tunnel. It starts ssh again whenever the connection ends."""

import json
import logging
import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from gpuq_host.logs import start_logging
from gpuq_sdk.files import write_private

log = logging.getLogger(__name__)

BEAT_SECONDS = 2
MAX_PAUSE = 8
_OPTIONS = (
    "BatchMode=yes",
    "ExitOnForwardFailure=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=3",
    "ServerAliveCountMax=3",
    "ControlPath=none",
    "RemoteCommand=none",
)
_READY = b"gpuq-tunnel-ready"
# After a silent drop, sshd would keep the forwarded ports for hours, and refuse them to the next
# tunnel. So this script ends its own session once the beats stop.
_ON_THE_NODE = (
    f'echo {_READY.decode()}; while [ -n "$(timeout 12 head -c 1)" ]; do :; done; kill $PPID'
)


def complaint(status: Path, pid: int) -> str | None:
    """Why this process's tunnel is down, or "" if it stands. None before its first try has ended."""
    with suppress(FileNotFoundError):
        writer, text = json.loads(status.read_text())
        if writer == pid:
            return str(text)
    return None


def hold(status: Path, host: str, ssh: list[str]) -> None:
    command = [*ssh, "-T", *(f"-o{each}" for each in _OPTIONS), "--", host]
    command.append(f"exec sh -c {shlex.quote(_ON_THE_NODE)}")
    pause = 0.5
    while True:
        began = time.monotonic()
        try:
            why = _connect(command, status)
        except OSError as error:
            why = f"{command[0]} does not run: {error.strerror}"
        log.warning("the tunnel is down: %s", why)
        _publish(status, why)
        pause = 0.5 if time.monotonic() - began > MAX_PAUSE else min(2 * pause, MAX_PAUSE)
        time.sleep(pause)


def _connect(command: list[str], status: Path) -> str:
    """Returns ssh's last words, once it has ended."""
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=errors) as ssh,
    ):
        assert ssh.stdin is not None and ssh.stdout is not None
        try:
            while True:
                if not select.select([ssh.stdout], [], [], BEAT_SECONDS)[0]:
                    ssh.stdin.write(b".")
                elif not (line := ssh.stdout.readline()):
                    break
                elif _READY in line:
                    log.info("the tunnel stands")
                    _publish(status, "")
            ssh.wait(BEAT_SECONDS)
        except (BrokenPipeError, subprocess.TimeoutExpired):
            pass
        finally:
            ssh.terminate()
        errors.seek(0)
        return errors.read().decode(errors="replace").strip().rpartition("\n")[2] or "ssh has ended"


def _publish(status: Path, text: str) -> None:
    with suppress(OSError):
        write_private(status, json.dumps([os.getpid(), text]))


if __name__ == "__main__":
    start_logging(as_json=False)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    status_file, folder, destination, *ssh_command = sys.argv[1:]
    with suppress(OSError):
        os.chdir(folder)
    hold(Path(status_file), destination, ssh_command)
