"""Says in a sentence what a job has cost, and what its restarts have. The web page says the same."""

from datetime import UTC, datetime

from gpuq_sdk.models import Attempt, Job, Outcome
from gpuq_sdk.units import format_dollars, format_duration, plural

# Saving more often is advised once the unsaved work is over both of these.
NOTABLE_SHARE = 0.05
NOTABLE_SECONDS = 120
SHORTEST_INTERVAL = 60


def run_seconds(job: Job) -> float:
    """How long its attempts have taken, without the waits between them."""
    return sum(_between(each.started_at, each.finished_at) for each in _ran(job))


def cost_of(job: Job) -> str:
    """What the attempts that have ended cost, or "" if their workers have no price."""
    cost, so_far = (
        sum(each.cost for each in job.attempts),
        "" if job.state.final else " in ended attempts",
    )
    gpu_time = format_duration(sum(each.gpu_seconds for each in job.attempts))
    return f"{format_dollars(cost)} for {gpu_time} of GPU time{so_far}" if cost else ""


def describe(job: Job) -> str:
    """What its restarts have cost, or "" if it has had none."""
    ran = _ran(job)
    losses = [each for each in ran if each.unsaved_since]
    if not losses:
        return ""
    total, lost = max(run_seconds(job), 1e-3), sum(each.lost_seconds for each in losses)
    unsaved = sum(_between(each.unsaved_since, each.finished_at) for each in losses)
    cost = waited = 0.0
    for attempt, following in zip(ran, [*ran[1:], None], strict=True):
        if attempt.unsaved_since:
            own = min(_between(attempt.unsaved_since, attempt.finished_at), attempt.lost_seconds)
            # The next attempt's price is known only once that has ended.
            payer = following if following and following.outcome else attempt
            cost += own * _price_per_second(attempt)
            cost += (attempt.lost_seconds - own) * _price_per_second(payer)
            waited += _between(attempt.finished_at, following.started_at) if following else 0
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


def _price_per_second(attempt: Attempt) -> float:
    gpus = sum(1 + len(each.partners) for each in attempt.members)
    return attempt.cost * gpus / attempt.gpu_seconds if attempt.gpu_seconds else 0


def _between(start: datetime | None, end: datetime | None) -> float:
    return max(((end or datetime.now(UTC)) - start).total_seconds(), 0) if start else 0
