"""gpuqctl: commands/ over the SDK, and the embedded cluster in local/."""

from gpuq_host import grpc_defaults

grpc_defaults.apply()
