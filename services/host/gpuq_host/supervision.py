"""Keeps processes running: those of the embedded cluster, and a node's workers.

Each process is recorded by its id and start time. It outlives its supervisor, and the next
supervisor adopts it.
"""

import hashlib
import json
import logging
import math
import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.files import write_private

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
STEADY_SECONDS = 10
MAX_PAUSE = 30
MAX_LOG = 50 * MIB


@dataclass(frozen=True)
class Part:
    """A program that should run. A running copy is out of date if its fingerprint differs."""

    name: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    """These variables are added to the supervisor's own environment."""
    log: Path | None = None
    upgrades_in_place: bool = False
    """The command starts with a Python and its flag, which differ from one release to the next."""

    @property
    def fingerprint(self) -> str:
        command = self.command[2:] if self.upgrades_in_place else self.command
        return hashlib.sha256(json.dumps([command, self.env]).encode()).hexdigest()


@dataclass(frozen=True)
class Process:
    """A running process, known by its id and its start time, so that a reused id is never mistaken for it."""

    pid: int
    birth: str
    fingerprint: str = ""

    @classmethod
    def read(cls, record: Path) -> "Process | None":
        """The recorded process, if it still runs."""
        try:
            process = cls(**json.loads(record.read_text()))
        except FileNotFoundError:
            return None
        return process if process.alive else None

    @classmethod
    def record(cls, record: Path, pid: int, fingerprint: str = "") -> "Process":
        process = cls(pid, _birth(pid) or "dead", fingerprint)
        write_private(record, json.dumps(asdict(process)))
        return process

    @property
    def alive(self) -> bool:
        return _birth(self.pid) == self.birth

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _birth(pid: int) -> str | None:
    """What tells this process from a later one with its id, or None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    # The first thread is a zombie while the others, which hold the files and ports, still exit.
    if fields[0] in "ZX" and int(fields[17]) <= 1:
        return None
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + "/" + fields[19]


def spawn(part: Part, inherited: Mapping[str, str] = os.environ) -> subprocess.Popen[bytes]:
    """Starts a part in a session of its own, so that no terminal's signals reach it."""
    output = None
    if part.log is not None:
        part.log.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        output = os.open(part.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        return subprocess.Popen(
            part.command,
            env={**inherited, **part.env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    finally:
        if output is not None:
            os.close(output)


def stop(processes: list[Process], grace_seconds: float) -> None:
    """SIGTERM, then SIGKILL for those that outlast `grace_seconds` seconds."""
    for number, seconds in ((signal.SIGTERM, grace_seconds), (signal.SIGKILL, 10)):
        for process in processes:
            process.signal(number)
            process.signal(signal.SIGCONT)
        deadline = time.monotonic() + seconds
        while any(process.alive for process in processes) and time.monotonic() < deadline:
            time.sleep(0.02)


def last_words(log_file: Path) -> str:
    """The last line of a part's log, to say why it did not start."""
    try:
        with log_file.open("rb") as file:
            file.seek(max(log_file.stat().st_size - 2000, 0))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except FileNotFoundError:
        lines = []
    return lines[-1].strip().removeprefix("error: ") if lines else "it said nothing"


class Supervisor:
    """Starts the parts that are missing, with a back-off for one that keeps dying, and stops the unwanted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Holds a record for each part."""
        self.exit_codes: dict[str, int] = {}
        """The exit codes of the parts that this supervisor started, and that have ended since."""
        self._running = recorded(folder)
        self._quick_deaths: Counter[str] = Counter()
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._starts: dict[str, tuple[float, float]] = {}
        """When each part was last started, and the least pause before its next start."""
        self._retiring: set[Process] = set()

    def running(self) -> dict[str, Process]:
        for name, child in list(self._children.items()):
            if (code := child.poll()) is not None:
                level = logging.INFO if code in (0, -signal.SIGTERM) else logging.WARNING
                log.log(level, "%s ended with status %d", name, code)
                self.exit_codes[name] = code
                del self._children[name]
        self._running = {n: p for n, p in self._running.items() if p.alive or n in self._children}
        return self._running

    def reconcile(self, parts: list[Part]) -> None:
        """Starts what is missing, and asks what is unwanted or out of date to stop."""
        wanted = {part.name: part.fingerprint for part in parts}
        running = self.running()
        for name, process in running.items():
            if wanted.get(name) != process.fingerprint and process not in self._retiring:
                process.signal(signal.SIGTERM)
                self._retiring.add(process)
                self._starts.pop(name, None)
        self._retiring &= set(running.values())
        for part in parts:
            if part.name not in running:
                self._start_when_due(part)
            elif part.log is not None:
                _trim(part.log)

    def forgive(self) -> None:
        """Ends the back-off of the parts that keep dying, since their settings may have been corrected."""
        self._starts.clear()
        self._quick_deaths.clear()

    def failed(self) -> list[str]:
        """The parts that keep dying soon after they start."""
        return sorted(name for name, count in self._quick_deaths.items() if count >= 2)

    def _start_when_due(self, part: Part) -> None:
        now = time.monotonic()
        started_at, pause = self._starts.get(part.name, (-math.inf, 0.0))
        if now < started_at + pause:
            return
        steady = now - started_at > pause + STEADY_SECONDS
        self._quick_deaths[part.name] = 0 if steady else self._quick_deaths[part.name] + 1
        self._starts[part.name] = now, 0.5 if steady else min(pause * 2, MAX_PAUSE)
        try:
            child = self._children[part.name] = spawn(part)
        except OSError as error:
            log.error("could not start %s: %s", part.name, error)
            return
        self.exit_codes.pop(part.name, None)
        record = self.folder / f"{part.name}.json"
        self._running[part.name] = Process.record(record, child.pid, part.fingerprint)
        log.info("started %s as process %d", part.name, child.pid)


def recorded(folder: Path) -> dict[str, Process]:
    """The parts recorded in a folder that still run."""
    found = {record.stem: Process.read(record) for record in sorted(folder.glob("*.json"))}
    return {name: process for name, process in found.items() if process is not None}


def _trim(log_file: Path) -> None:
    with suppress(FileNotFoundError):
        if log_file.stat().st_size > MAX_LOG:
            write_private(log_file.with_suffix(".log.1"), log_file.read_bytes()[-MAX_LOG:])
            os.truncate(log_file, 0)
