"""The members of an attempt, which has one on each of its nodes."""

from gpuq_sdk.v1.job_pb2 import Attempt, Member


def is_group(attempt: Attempt) -> bool:
    """Whether it has more than one member."""
    return len(attempt.peers) > 0


def members_of(attempt: Attempt) -> list[Member]:
    """By rank. Rank 0 is in the attempt's own fields."""
    return [Member(worker=attempt.worker, partners=attempt.partners), *attempt.peers]


def teams_of(attempt: Attempt) -> list[list[str]]:
    """Each rank's workers. The first of a team runs the job."""
    return [[each.worker, *each.partners] for each in members_of(attempt)]


def workers_of(attempt: Attempt) -> list[str]:
    return [name for team in teams_of(attempt) for name in team]


def worker_of(attempt: Attempt, rank: int) -> str:
    """The worker that runs this rank, or "" if the attempt has no such rank."""
    if rank > len(attempt.peers):
        return ""
    return attempt.peers[rank - 1].worker if rank else attempt.worker
