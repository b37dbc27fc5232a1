"""gRPC settings that can only be given in the environment, before gRPC is imported."""

import os

DEFAULTS = {
    # Its fork handlers crash some of the children that are started from a threaded process.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # Its own messages would repeat ours, less clearly.
    "GRPC_VERBOSITY": "NONE",
}


def apply() -> None:
    """Only gpuq's own programs call this. The SDK leaves the environment of its user's program alone."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
