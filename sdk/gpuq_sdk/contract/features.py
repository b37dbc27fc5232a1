"""What this release can do that the first could not, so that two releases can work side by side.

The first release passes over fields that it does not know. So workers and coordinators list their
features, a job goes only to a worker that has those it needs, and a client sends an option only to
a coordinator that has it. The names are stored and sent, and never change.

Most features are named by the options that need them, in options.py.
"""

from collections.abc import Iterable

from gpuq_sdk.contract.options import TABLE

SAVED_PATHS = TABLE["save"].feature
CHECKPOINT_NUMBERS = TABLE["keep_checkpoints"].feature
NODES = TABLE["nodes"].feature
METRICS = TABLE["metrics"].feature
KEEP_ALL = TABLE["exclude"].feature
USAGE = "usage"
STORED_CODE = "stored-code"
SAFE_RESTORE = "safe-restore"
POOLS = "pools"
EXEC = "exec"
SECRETS = "secrets"

_MEANINGS = {
    SAVED_PATHS: "saves outside output/ and --on-resume",
    TABLE["requirements"].feature: "projects' own environment files",
    CHECKPOINT_NUMBERS: "numbered checkpoints and --keep-checkpoints",
    KEEP_ALL: "keeping all that a job writes",
    NODES: "jobs on several nodes",
    METRICS: "metrics",
    USAGE: "usage and lost time",
    STORED_CODE: "rerun and fetch --code",
    SAFE_RESTORE: "adopt-store, and restores that delete nothing",
    POOLS: "pools, the install line and upgrades in place",
    EXEC: "exec, forward and ssh",
    SECRETS: "stored and encrypted secrets",
}
"""How messages describe the features that stand for more than one flag."""
_FLAGS = {option.feature: option.flag for option in TABLE.values() if option.feature}

ALL = frozenset({*_FLAGS, *_MEANINGS})
OF_WORKERS = ALL - {CHECKPOINT_NUMBERS, STORED_CODE, SAFE_RESTORE, POOLS, USAGE, SECRETS}
"""The features that the worker must have as well as the coordinator."""


def describe(names: Iterable[str]) -> str:
    """The features in words, for a message. One that this release does not know keeps its name."""
    return ", ".join(_MEANINGS.get(name) or _FLAGS.get(name, name) for name in sorted(names))
