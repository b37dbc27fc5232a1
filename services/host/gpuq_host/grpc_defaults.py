"""gRPC settings that can only be given in the environment, before gRPC is imported."""

import os

DEFAULTS = {
    # gRPC's fork handlers crash some children that are started from a threaded process.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # gRPC's own messages would repeat gpuq's, less clearly.
    "GRPC_VERBOSITY": "NONE",
}


def apply() -> None:
    """Only gpuq's own programs call this. The SDK leaves the environment of its user's program alone."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
