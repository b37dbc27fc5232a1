"""Tells whose a token is, and what it owns."""

from gpuq_coordinator.rules.model.records import Caller, seconds_of
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.runs import Member
from gpuq_sdk.errors import AuthenticationError
from gpuq_sdk.v1 import fleet_pb2
from gpuq_sdk.v1.records_pb2 import JobRecord


def authenticate(state: State, now: float, secret_hash: bytes) -> fleet_pb2.Token:
    record = state.tokens.by_hash.get(secret_hash)
    remedy = "an admin can make a new one with `gpuqctl token create`"
    if record is None:
        raise AuthenticationError(f"the token is missing, unknown or revoked; {remedy}")
    token = record.token
    if token.HasField("expires_at") and seconds_of(token.expires_at) <= now:
        raise AuthenticationError(f"the token {token.name} has expired; {remedy}")
    return token


def owns(state: State, caller: Caller, worker_name: str) -> bool:
    worker = state.workers.get(worker_name)
    return caller.admin or (worker is not None and worker.record.token == caller.name)


def undecided(state: State, job: JobRecord) -> list[Member]:
    """The members of a job in PENDING_REVIEW whose owners have yet to approve it."""
    members = state.runs[job.id].members
    return [each for each in members if not job.members[each.rank].is_approved]


def to_decide(state: State, caller: Caller, job: JobRecord) -> list[Member]:
    return [each for each in undecided(state, job) if owns(state, caller, each.lead.name)]
