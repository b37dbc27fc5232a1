"""A plain job's start on today's code, beside that of the last release, or of another commit."""

import sys
import tempfile
from pathlib import Path

from benchmarks.bench import Stamps, cluster, medians, show
from tests.rig import Rig
from tests.rig.releases import LAST, variables_for

BURST = 100


def submit_to_start(rig: Rig) -> float:
    stamps = Stamps(rig.folder)
    began = stamps.reset()
    rig.wait(rig.client.submit(stamps.command).id)
    return stamps.wait(1)[0] - began


def start_to_start(rig: Rig) -> float:
    stamps = Stamps(rig.folder)
    rig.client.wait_all(rig.client.submit_many(stamps.command, params={"i": range(BURST)}))
    times = stamps.wait(BURST)
    return (times[-1] - times[0]) / (BURST - 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        commit = sys.argv[1] if sys.argv[1:] else LAST
        old = variables_for(commit, Path(scratch))
        with cluster() as today, cluster(coordinators={"coordinator": old}) as first:
            today.add_worker("w")
            first.add_worker("w", env=old)
            for measure, rounds in ((submit_to_start, 101), (start_to_start, 7)):
                found = medians(
                    rounds, now=lambda m=measure: m(today), then=lambda m=measure: m(first)
                )
                figures = f"{found['now'] * 1000:.1f} ms; {commit} {found['then'] * 1000:.1f} ms"
                show(
                    measure.__name__.replace("_", " "),
                    figures,
                    found["now"] / found["then"],
                    most=1.05,
                )
