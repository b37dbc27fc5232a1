"""How much of a long, fast link a worker's uploads and downloads fill.

One job leaves 2 GB of random bytes, and a job on another node takes them as its input. The upload is
timed from the first job's exit to its end, and the download from the second's assignment to its start.
"""

import os

from benchmarks.bench import Stamps, cluster, show

RATE, ROUND_TRIP = 400e6 / 8, 0.12
SIZE = int(float(os.environ.get("GIGABYTES", 2)) * 1e9)


def transfer_seconds(size: int, files: int, rate: float, round_trip: float) -> dict[str, float]:
    with cluster() as rig:
        for name in ("maker", "taker"):
            rig.add_worker(name, link=rig.link(rate, round_trip))
        stamps = Stamps(rig.folder)
        make = f"head -c {size} /dev/urandom | split -a 5 -b {size // files} - output/; sync"
        maker = rig.sh(f"{make}; {stamps.line}", worker="maker", checkpoint_every="off")
        made = rig.client.wait(maker, timeout=600)
        taker = rig.sh(stamps.line, worker="taker", inputs={"data": f"job:{maker}"})
        taken = rig.client.wait(taker, timeout=600)
        exited_at, started_at = stamps.wait(2)
        return {
            "up": made.finished_at.timestamp() - exited_at,
            "down": started_at - taken.attempts[0].started_at.timestamp(),
        }


if __name__ == "__main__":
    print(f"Links of {RATE * 8 / 1e6:.0f} Mbit/s and {ROUND_TRIP * 1000:.0f} ms")
    for files in (1, SIZE // 100_000):
        for way, seconds in transfer_seconds(SIZE, files, RATE, ROUND_TRIP).items():
            title = f"{SIZE / 1e9:g} GB {way}, in {files:,} file{'s' if files > 1 else ''}"
            show(title, f"{seconds:.1f} s", SIZE / RATE / seconds, least=0.9)
