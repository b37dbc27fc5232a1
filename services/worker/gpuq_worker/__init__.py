"""The worker: agent.py holds attempts, attempt.py runs one, keeper/ owns its processes."""

from gpuq_sdk import grpc_defaults

grpc_defaults.apply()
