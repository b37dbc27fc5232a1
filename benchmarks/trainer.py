"""The PyTorch job of the recovery benchmarks. It trains a head on top of a frozen table.

Its result does not depend on where it was interrupted. It appends what it does to a trace file, one
line of JSON for each event.
"""

import argparse
import hashlib
import json
import os
import signal
import time
from pathlib import Path

WIDTH = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--frozen-mb", type=float, required=True)
    parser.add_argument("--trained-mb", type=float, required=True, help="With Adam's state.")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--save-every", type=int, required=True)
    parser.add_argument("--step-seconds", type=float, default=0, help="Stands in for a GPU's work.")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    def note(event: str, **fields: object) -> None:
        who = {
            name: os.environ.get(f"GPUQ_{name.upper()}") for name in ("worker", "job_id", "attempt")
        }
        with flags.trace.open("a") as trace:
            trace.write(json.dumps({"event": event, "at": time.time(), **who, **fields}) + "\n")

    note("program")
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    import torch  # Its import is part of the start that is being measured.

    torch.set_num_threads(1)
    torch.manual_seed(flags.seed)
    head = torch.nn.Linear(WIDTH, int(flags.trained_mb * 1e6 / (3 * 4 * WIDTH)))
    optimizer, step = torch.optim.Adam(head.parameters()), 0
    if os.path.exists("output/state.pt"):
        table, saved = torch.load("output/table.pt"), torch.load("output/state.pt")
        head.load_state_dict(saved["head"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    else:
        table = torch.randn(int(flags.frozen_mb * 1e6 / (4 * WIDTH)), WIDTH)
    note("ready", step=step)

    while step < flags.steps and not signals:
        began = time.time()
        rows = torch.randint(len(table), (8,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (head(table[rows]) - table[rows, :1]).square().mean().backward()
        optimizer.step()
        step += 1
        time.sleep(max(began + flags.step_seconds - time.time(), 0))
        note("step", step=step, began=began)
        if step % flags.save_every == 0 or signals:
            if not os.path.exists("output/state.pt"):
                torch.save(table, "output/table.pt")
            state = {"head": head.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, "output/state.pt")
    note("exit", step=step, weights=hashlib.sha256(head.weight.detach().numpy()).hexdigest())
    os._exit(143 if step < flags.steps else 0)


if __name__ == "__main__":
    main()
