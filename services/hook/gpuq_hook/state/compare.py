"""Compares the training state of a resumed program with the fingerprints of earlier attempts.

A *view* describes each optimizer at one moment: digests of its `weights` and its `state`, its `rates`,
and where its `schedules` stand. A fingerprint has the view at a save, and the view at the next step if
one has followed. A way that gpuq chose is given up if this finds fault, so a doubt is never a fault.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Dict, NamedTuple

WEIGHTS = "weights"
OPTIMIZER = "optimizer"
RATE = "learning rate"
PARTS = (WEIGHTS, OPTIMIZER, RATE)
Description = Dict[str, Any]


class Match(NamedTuple):
    """How far the present state agrees with one fingerprint."""

    fingerprint: dict[str, Any]
    missing: list[str]
    matched: list[str]
    has_anything: bool
    """Some of the training has been kept."""


def best(fingerprints: Sequence[dict[str, Any]], present: Sequence[Description]) -> Match | None:
    """The fingerprints come newest first. Returns None if none is of optimizers like these."""
    matches = [match for match in (one(each, present) for each in fingerprints) if match]
    return min(matches, key=lambda m: (WEIGHTS in m.missing, len(m.missing)), default=None)


def one(fingerprint: dict[str, Any], present: Sequence[Description]) -> Match | None:
    findings = []
    for recorded in zip(*fingerprint["views"]):
        alike = [each for each in present if any(each["shape"] == r["shape"] for r in recorded)]
        if not alike:
            return None
        judged = (_judge(recorded, each, fingerprint) for each in alike)
        findings.append(min(judged, key=lambda found: [found[part] is False for part in PARTS]))
    return Match(
        fingerprint,
        missing=[part for part in PARTS if any(found[part] is False for found in findings)],
        matched=[part for part in PARTS if all(found[part] for found in findings)],
        has_anything=any(found["anything"] for found in findings),
    )


def _judge(
    recorded: Sequence[Description], present: Description, fingerprint: dict[str, Any]
) -> dict[str, bool | None]:
    def is_same(part: str) -> bool:
        return any(set(each[part]) & set(present[part]) for each in recorded)

    # A job that goes on from another's checkpoint may have been given another rate.
    checks_rate = not fingerprint["is_borrowed"]
    return {
        WEIGHTS: is_same("weights"),
        OPTIMIZER: is_same("state"),
        RATE: _has_same_rate(recorded, present) if checks_rate else None,
        "anything": is_same("weights") or (is_same("state") and recorded[0]["has_state"]),
    }


def _has_same_rate(recorded: Sequence[Description], present: Description) -> bool | None:
    for *before, now in zip(*(each["schedules"] for each in (*recorded, present))):
        positions = [each["at"] for each in before]
        if now["is_placed_by_job"] or any(each["is_placed_by_job"] for each in before):
            continue
        if min(positions) - 1 <= now["at"] <= max(positions) + 1:
            continue
        is_in_phase = now["period"] and any(
            (now["at"] - at) % now["period"] == 0 for at in positions
        )
        if not (is_in_phase or (now["gives"] and _are_near(now["gives"], recorded))):
            return False
    if _are_near(present["rates"], recorded):
        return True
    # If no step followed the save, nobody knows what rate that step would have had.
    return False if len(recorded) > 1 and present["has_exact_rates"] else None


def _are_near(rates: Sequence[float], recorded: Sequence[Description]) -> bool:
    """Whether these lie among the rates around the save. A loop may set its rate a step sooner or later."""
    seen = [each[name] for each in recorded for name in ("prior_rates", "rates") if each[name]]
    for rate, *around in zip(rates, *seen):
        low, high = min(around, default=rate), max(around, default=rate)
        slack = min(3 * (high - low), 0.05 * high) + 1e-5 * high
        if not low - slack <= rate <= high + slack:
            return False
    return True


def has_kept_its_rate(match: Match, present: Sequence[Description]) -> bool:
    """Call at the second step. The first has the rate that came with the optimizer, even if the
    schedule has been dropped.
    """
    views = match.fingerprint["views"]
    if RATE not in match.matched or len(views) < 2:
        return True
    for recorded in zip(*views):
        alike = [each for each in present if each["shape"] == recorded[-1]["shape"]]
        # A schedule may rightly jump here, but not back to where it had begun.
        if alike and all(_has_begun_anew(each, recorded) for each in alike):
            return False
    return True


def _has_begun_anew(present: Description, recorded: Sequence[Description]) -> bool:
    early = [{"prior_rates": [], "rates": rates} for rates in recorded[0]["first_rates"]]
    is_early = bool(early) and _are_near(present["rates"], early)
    return is_early and present["has_exact_rates"] and not _are_near(present["rates"], recorded)
