"""The members of an attempt, which has one on each of its nodes."""

from gpuq_sdk.v1.job_pb2 import Attempt, Member


def members_of(attempt: Attempt) -> list[Member]:
    """By rank. Rank 0 is stored in the fields that the first release reads."""
    return [Member(worker=attempt.worker, partners=attempt.partners), *attempt.peers]


def workers_of(attempt: Attempt) -> list[str]:
    return [name for each in members_of(attempt) for name in (each.worker, *each.partners)]


def worker_of(attempt: Attempt, rank: int) -> str:
    """The worker that runs this rank, or "" if the attempt has no such rank."""
    if rank > len(attempt.peers):
        return ""
    return attempt.peers[rank - 1].worker if rank else attempt.worker
