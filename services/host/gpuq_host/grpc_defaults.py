"""gRPC settings that can only be given in the environment, before gRPC is imported."""

import os

DEFAULTS = {
    # Its fork handlers crash some of the children that are started from a threaded process.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # Its own messages would repeat ours, less clearly.
    "GRPC_VERBOSITY": "NONE",
}


def apply() -> None:
    """For gpuq's own programs. The SDK leaves its host's environment alone."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
