"""Says in a sentence what a job has cost, and what its restarts have. The web page says the same."""

from datetime import UTC, datetime

from gpuq_sdk.contract.units import format_dollars, format_duration, plural
from gpuq_sdk.models.jobs import Attempt, Job, Outcome
from gpuq_sdk.v1.job_pb2 import Share

# Saving more often is advised once the unsaved work is over both of these.
NOTABLE_SHARE = 0.05
NOTABLE_SECONDS = 120
SHORTEST_INTERVAL = 60


def run_seconds(job: Job) -> float:
    """How long its attempts have taken, without the waits between them."""
    return sum(_between(each.started_at, each.finished_at) for each in _ran(job))


def cost_of(job: Job) -> str:
    """What the job has cost so far, or "" if its workers have no price."""
    held = [(share, _held(each, share)) for each in job.attempts for share in each.shares]
    cost = sum(share.price * seconds for share, seconds in held) / 3600
    gpu_time = format_duration(sum(share.gpus * seconds for share, seconds in held))
    return f"{format_dollars(cost)} for {gpu_time} of GPU time" if cost else ""


def describe(job: Job) -> str:
    """What its restarts have cost, or "" if it has had none."""
    ran = _ran(job)
    losses = [each for each in ran if each.unsaved_since]
    if not losses:
        return ""
    total, lost = max(run_seconds(job), 1e-3), sum(each.lost_seconds for each in losses)
    unsaved, waited = sum(map(_unsaved, losses)), sum(each.waited_seconds for each in losses)
    cost = sum(_lost_cost(each, after) for each, after in zip(ran, [*ran[1:], None], strict=True))
    share = f"{min(lost / total, 1):.0%} of its time" + (
        f", {format_dollars(cost)}" if cost else ""
    )
    text = f"{format_duration(lost)} ({share}) in {plural(len(losses), 'restart')}: "
    text += f"{format_duration(unsaved)} of unsaved work, {format_duration(lost - unsaved)} to start again"
    if waited >= 1:
        text += f"; it also waited {format_duration(waited)} for a GPU"
    return text + _advice(job, total, unsaved, len(losses))


def _advice(job: Job, total: float, unsaved: float, count: int) -> str:
    # A restart loses half an interval on average, so this one would lose half of NOTABLE_SHARE.
    interval = max(NOTABLE_SHARE * total / count // 60 * 60, SHORTEST_INTERVAL)
    if unsaved < max(NOTABLE_SHARE * total, NOTABLE_SECONDS) or unsaved / count < interval:
        return ""
    if any(each.unread for each in job.checkpoints):
        return ""  # The job did not resume from what it had saved, so more saves would not help.
    every = job.spec.checkpoint_every_seconds if job.spec else interval
    flag = (
        "" if 0 < every <= interval else f", with --checkpoint-every {format_duration(interval)},"
    )
    return (
        f". Saving every {format_duration(interval)}{flag} would cut the unsaved work to about "
        f"{format_duration(count * interval / 2)}"
    )


def _ran(job: Job) -> list[Attempt]:
    return [each for each in job.attempts if each.outcome is not Outcome.REJECTED]


def _held(attempt: Attempt, share: Share) -> float:
    return share.seconds or _between(attempt.started_at, attempt.finished_at)


def _unsaved(attempt: Attempt) -> float:
    """The part of its lost time that was its own, on average over its nodes."""
    held = [_held(attempt, share) for share in attempt.shares or [Share()]]
    seconds = sum(held) / len(held) - _between(attempt.started_at, attempt.unsaved_since)
    return min(max(seconds, 0), attempt.lost_seconds)


def _lost_cost(attempt: Attempt, following: Attempt | None) -> float:
    if not attempt.unsaved_since:
        return 0
    kept = _between(attempt.started_at, attempt.unsaved_since)
    own = sum(share.price * max(_held(attempt, share) - kept, 0) for share in attempt.shares)
    next_price = sum(share.price for share in following.shares) if following else 0
    return (own + next_price * (attempt.lost_seconds - _unsaved(attempt))) / 3600


def _between(start: datetime | None, end: datetime | None) -> float:
    return max(((end or datetime.now(UTC)) - start).total_seconds(), 0) if start else 0
