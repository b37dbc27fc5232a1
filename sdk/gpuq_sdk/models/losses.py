"""Says in a sentence what a job has cost, and what its restarts have. The web page says the same."""

import time
from datetime import UTC, datetime

from gpuq_sdk.contract.holdings import Holding, holdings
from gpuq_sdk.contract.units import format_dollars, format_duration, plural
from gpuq_sdk.models.jobs import Job, Outcome

# Saving more often is advised once the unsaved work is over both of these.
NOTABLE_SHARE = 0.05
NOTABLE_SECONDS = 120
SHORTEST_INTERVAL = 60


def run_seconds(job: Job) -> float:
    """How long its attempts have taken, without the waits between them."""
    now = datetime.now(UTC)
    ran = (each for each in job.attempts if each.outcome is not Outcome.REJECTED)
    spans = ((each.finished_at or now) - each.started_at for each in ran if each.started_at)
    return sum(max(span.total_seconds(), 0) for span in spans)


def cost_of(job: Job) -> str:
    """What the job has cost so far, or "" if its workers have no price."""
    held = [(each.share, max(each.end - each.start, 0)) for each in _holdings(job)]
    cost = sum(share.price * seconds for share, seconds in held) / 3600
    gpu_time = format_duration(sum(share.gpus * seconds for share, seconds in held))
    traffic = sum(share.traffic_cost for share, _ in held)
    if not cost + traffic:
        return ""
    text = f"{format_dollars(cost + traffic)} for {gpu_time} of GPU time"
    return f"{text}, of which {format_dollars(traffic)} for traffic" if traffic >= 0.001 else text


def describe(job: Job) -> str:
    """What its restarts have cost, or "" if it has had none. The time is an average over its nodes."""
    losses = [each for each in job.attempts if each.unsaved_since]
    if not losses:
        return ""
    total = max(run_seconds(job), 1e-3)
    lost = sum(each.lost_seconds for each in losses)
    held = _holdings(job)
    unsaved = sum((each.end - each.useful_until) / len(each.attempt.shares) for each in held)
    share = f"{min(lost / total, 1):.0%} of its time"
    if cost := sum(h.share.price * (until - since) for h in held for since, until in h.lost) / 3600:
        share += f", {format_dollars(cost)}"
    text = f"{format_duration(lost)} ({share}) in {plural(len(losses), 'restart')}: "
    text += f"{format_duration(unsaved)} of unsaved work, {format_duration(lost - unsaved)} to start again"
    if (waited := sum(each.waited_seconds for each in losses)) >= 1:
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


def _holdings(job: Job) -> list[Holding]:
    return list(holdings((each.stored for each in job.attempts), time.time()))
