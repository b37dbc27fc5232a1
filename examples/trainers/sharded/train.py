"""Data-parallel training with a sharded save: each rank writes its share, and loads from all shares.

Run it with `torchrun train.py`. It goes on from the folder `ckpt` if there is one.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--save-every", type=int, default=30)
parser.add_argument(
    "--step-seconds", type=float, default=0.05, help="Stands in for a larger model."
)


def main() -> None:
    arguments, folder = parser.parse_args(), Path("ckpt")
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 256)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters())

    def state(step: int) -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    saved = state(0)
    if (folder / ".metadata").exists():
        dcp.load(saved, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    print(f"rank {rank} of {ranks} starts after step {saved['step']}")

    for step in range(saved["step"] + 1, arguments.steps + 1):
        batch = torch.randn(32, 256, generator=torch.Generator().manual_seed(step * ranks + rank))
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch), batch.sin())
        loss.backward()
        optimizer.step()
        time.sleep(arguments.step_seconds)
        if step % arguments.save_every == 0:
            dcp.save(state(step), checkpoint_id=folder)
            print(f"step {step} loss {loss.item():.6f}")
    if rank == 0:
        torch.save(model.module.state_dict(), folder / "final.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
