"""Data-parallel training as it is often written: each rank overwrites its own files in turn.

Run it with `torchrun --standalone --nproc-per-node 2 train.py`.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, default=Path("output"))
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument(
    "--step-seconds", type=float, default=0.02, help="Stands in for a larger model."
)


def main() -> None:
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    inputs = torch.randn(4096, 256)
    data = TensorDataset(inputs, inputs.sin())
    loader = DataLoader(data, 32, sampler=DistributedSampler(data), num_workers=2)
    layers = [torch.nn.Linear(256, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 256)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer}
    files = {name: arguments.out / f"{name}-rank{rank}.pt" for name in parts}

    step = 0
    for name, part in parts.items():
        if files[name].exists():
            saved = torch.load(files[name])
            part.load_state_dict(saved["state"])
            step = saved["step"]
            print(f"rank {rank} loaded its {name} of step {step}\n", end="")

    while step < arguments.steps:
        for batch, target in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), target).backward()
            optimizer.step()
            time.sleep(arguments.step_seconds)
            step += 1
            if step % arguments.save_every == 0:
                for name, part in parts.items():
                    torch.save({"step": step, "state": part.state_dict()}, files[name])
                    print(f"rank {rank} saved its {name} of step {step}\n", end="")
                    time.sleep(10 * arguments.step_seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
