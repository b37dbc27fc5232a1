"""Constants that both ends of a call must agree on."""

import re

from gpuq_sdk.errors import InvalidArgumentError

DISTRIBUTION = "gpuqctl"
WORKER_PROTOCOLS = range(1, 2)
"""The versions of the worker's stream that this release speaks."""
DEFAULT_PORT = 7440
MIN_WORKER_TTL = 2
MAX_REQUEST_ID = 32
CLUSTER_METADATA = "gpuq-cluster"
LEADER_METADATA = "gpuq-leader"
BEATS_PER_TTL = 5
ROLES = ("admin", "user", "worker")
MAX_NAME = 128
MAX_SECRET = 64 << 10
CLUSTER_HOME_FILE = "cluster-home"
"""In the state folder of `gpuqctl up`'s own workers, it names the folder with the cluster's keys."""
SECRET_KEY_FINDING = "the key for secrets"
MAX_RETRIES = 1000
MAX_NODES = 32
"""The most nodes that one job can have."""
MAX_POOL_NODES = 10_000
MAX_SIGNED = 1000
URL_SECONDS = 600
"""How long a signed URL is valid."""
MAX_SPEC = 256 << 10
LOG_BLOCK = 256 << 10
AHEAD = 0
"""The generation in a fence that names a worker's next job, which has no attempt yet."""
MIG_PREFIX = "MIG-"
"""The start of the UUID of a slice of a GPU."""
WORKDIR = "."
"""The name of the input that is a job's working folder."""
MANIFEST = "manifest"
"""The name of the object that holds an upload's manifest."""

PROVIDER_PATH = "GPUQ_PROVIDER_PATH"
"""The variable that is put in front of PATH for a provider's program."""

CHECKPOINT_PLACEHOLDER = "{checkpoint}"
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
SET_BY_GPUQ = re.compile(
    r"CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPUQ_(JOB_ID|ATTEMPT|WORKER|OUTPUT_DIR|INPUT_DIR"
    r"|RESUMED|SAVE_LOCK|DATASET_REF|TREE|PARAM_.*|HOOK|HOOK_.*)"
)
"""The variables that a job cannot set for itself."""

_NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.@-]{{0,{MAX_NAME - 1}}}")


def version() -> str:
    """This release's version. It is looked up only on demand, since the lookup takes 20 ms."""
    from importlib import metadata

    return metadata.version(DISTRIBUTION)


def is_provider_variable(name: str) -> bool:
    """Whether the variable is for the pools' providers. `up` gives these to the coordinator alone."""
    return name.startswith(("VAST_", "GPUQ_EC2_", "GPUQ_PROVIDER_", "AWS_ENDPOINT_URL_EC2"))


def check_name(kind: str, name: str) -> str:
    """Worker, node, class, token and input names end up in keys and paths, so they are plain."""
    if not _NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{name[:40]!r} is not a valid {kind} name; use up to {MAX_NAME} letters, digits "
            "and . _ - @, starting with a letter or digit"
        )
    return name


def looks_secret(name: str) -> bool:
    """Whether a variable has the name of a credential."""
    return re.search(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD)$", name, re.I) is not None


def holds_login(text: str) -> bool:
    """Whether the text has a URL with a password, or with a token in place of a user."""
    login = r"https?://[^/\s@]{1,4096}@|://[^/\s@:]{0,256}:[^/\s@]{1,4096}@"
    return "@" in text and re.search(login, text) is not None


def holds_credential(name: str, value: str) -> bool:
    return bool(value) and (looks_secret(name) or holds_login(value))
