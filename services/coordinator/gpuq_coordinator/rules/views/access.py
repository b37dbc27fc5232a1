"""Tells whose a token is, and what it owns."""

from gpuq_coordinator.rules.model.records import Caller, seconds_of
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.errors import (
    AuthenticationError,
)
from gpuq_sdk.v1 import fleet_pb2
from gpuq_sdk.v1 import job_pb2 as pb


def authenticate(state: State, now: float, secret_hash: bytes) -> fleet_pb2.Token:
    record = state.tokens.by_hash.get(secret_hash)
    remedy = "an admin can make a new one with `gpuqctl token create`"
    if record is None:
        raise AuthenticationError(f"the token is missing, unknown or revoked; {remedy}")
    token = record.token
    if token.HasField("expires_at") and seconds_of(token.expires_at) <= now:
        raise AuthenticationError(f"the token {token.name} has expired; {remedy}")
    return token


def owns_worker_of(state: State, caller: Caller, attempt: pb.Attempt) -> bool:
    worker = state.workers.get(attempt.worker)
    return caller.admin or (worker is not None and worker.record.token == caller.name)
