"""The coordinator: it decides in rules/, commits in state/, and serves in api/."""

from gpuq_sdk import grpc_defaults

grpc_defaults.apply()
