"""The texts of the messages that tell of an ending."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.limits import holds_credential
from gpuq_sdk.contract.units import format_number
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord

MAX_METRICS = 6
MIN_SECRET = 4
_HELD_OUT = re.compile(r"val|eval|test|dev", re.I)
_IN_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=\S\?)[\w%.-]+=\S*")
# Chat services turn these into calls for attention, or into links.
_MARKUP = re.compile(r"@(?=everyone|here|channel|all\b)|<(?=[!@#]|https?:)|\](?=\()")


class Sweep:
    """Adds up a sweep's jobs one by one, so that they need not all be in memory."""

    def __init__(self, stop_worst: str) -> None:
        self._stop_worst = stop_worst
        self._counts: Counter[str] = Counter()
        self._extremes: dict[tuple[str, int], tuple[float, str]] = {}
        self.first_failure: JobRecord | None = None

    def add(self, job: JobRecord) -> None:
        state = pb.JobState.Name(job.state).removeprefix("JOB_STATE_").lower()
        self._counts["stopped early" if job.reason == pb.REASON_STOPPED_EARLY else state] += 1
        if job.state == pb.JOB_STATE_FAILED and self.first_failure is None:
            self.first_failure = job
        for name, value in job.metrics.items() if job.state == pb.JOB_STATE_COMPLETED else ():
            for sign in (1, -1) if math.isfinite(value) else ():
                if sign * value < self._extremes.get((name, sign), (math.inf,))[0]:
                    self._extremes[name, sign] = sign * value, _label(job)

    def lines(self) -> list[str]:
        found = [", ".join(f"{count:,} {state}" for state, count in self._counts.most_common())]
        name, signs = self._ranking()
        for sign in signs:
            if best := self._extremes.get((name, sign)):
                word = "Best" if len(signs) == 1 else "Lowest" if sign > 0 else "Highest"
                found.append(f"{word}: {best[1]}, with {name} {format_number(sign * best[0])}")
        if failed := self.first_failure:
            found.append(f"First failure: {_label(failed)}: {failed.message}")
        return found

    def _ranking(self) -> tuple[str, tuple[int, ...]]:
        """Without --stop-worst only a loss is known to be better low. Of another, both ends are named."""
        if self._stop_worst:
            return self._stop_worst.removeprefix("-"), (-1 if self._stop_worst[0] == "-" else 1,)
        names = sorted({name for name, _ in self._extremes})
        names.sort(key=lambda name: (not _HELD_OUT.search(name), len(name)))
        losses = [name for name in names if name.lower().endswith("loss")]
        return (losses[0], (1,)) if losses else (next(iter(names), ""), (1, -1))


def last_values(job: JobRecord) -> str:
    names = sorted(job.metrics, key=lambda name: (len(name), name))[:MAX_METRICS]
    return ", ".join(f"{name} {format_number(job.metrics[name])}" for name in names)


def context_of(state: State, now: float, user: str, job_id: int) -> tuple[str, list[str]]:
    """A job's --stop-worst, and the values that no message about it may hold."""
    hidden = [each.value for each in state.secrets.values() if each.user == user]
    hidden += (each.value for each in state.receivers.below(user).values())
    state.recall(Table.JOBS, [job_id] if job_id else [])
    job = state.jobs.get(job_id)
    state.recall(Table.SUBMISSIONS, [job.submission_id if job else job_id] if job_id else [])
    if (submission := state.submissions.get(job.submission_id if job else job_id)) is None:
        return "", hidden
    spec = submission.record.spec
    hidden += spec.secrets.values()
    hidden += (value for name, value in spec.env.items() if holds_credential(name, value))
    return spec.stop_worst, hidden


def cleaned(lines: Iterable[str], hidden: Sequence[str], longest: int) -> list[str]:
    """Masks the secrets before a line is cut, and leaves nothing that a service would act on."""
    parts = {part for each in hidden for part in each.splitlines() if len(part) >= MIN_SECRET}
    found = []
    for line in lines:
        for part in sorted(parts, key=len, reverse=True):
            line = line.replace(part, "***")
        line = "".join(each if each.isprintable() else " " for each in line[: 20 * longest])
        line = _MARKUP.sub("\\g<0>\u200b", _IN_URL.sub("***", line)).rstrip()
        found.append(line if len(line) <= longest else line[: longest - 1] + "…")
    return [line for line in found if line]


def _label(job: JobRecord) -> str:
    params = " ".join(f"{name}={value}" for name, value in sorted(job.params.items()))
    return f"job {job.id} ({params or job.name})"
