"""What this release can do that the first could not, so that two releases can work side by side.

The first release passes over fields that it does not know. So workers and coordinators list their
features, a job goes only to a worker that has those it needs, and a client sends an option only to
a coordinator that has it. The names are stored and sent, and never change.
"""

from collections.abc import Iterable

SAVED_PATHS = "saved-paths"
ENVIRONMENTS = "environments"
SETUP = "setup"
STOP_SIGNAL = "stop-signal"
SILENCE_LIMIT = "silence-limit"
CHECKPOINT_NUMBERS = "checkpoint-numbers"
STORED_CODE = "stored-code"
SAFE_RESTORE = "safe-restore"

_MEANINGS = {
    SAVED_PATHS: "saves outside output/ and --on-resume",
    ENVIRONMENTS: "projects' own environment files",
    SETUP: "--setup",
    STOP_SIGNAL: "--stop-signal",
    SILENCE_LIMIT: "--silence-limit",
    CHECKPOINT_NUMBERS: "numbered checkpoints and --keep-checkpoints",
    STORED_CODE: "rerun and fetch --code",
    SAFE_RESTORE: "adopt-store, and restores that delete nothing",
}
ALL = frozenset(_MEANINGS)
OF_WORKERS = ALL - {CHECKPOINT_NUMBERS, STORED_CODE, SAFE_RESTORE}
"""Those that the worker must have as well as the coordinator."""


def describe(names: Iterable[str]) -> str:
    """For a message. A later release's feature goes by its name."""
    return ", ".join(_MEANINGS.get(name, name) for name in sorted(names))
