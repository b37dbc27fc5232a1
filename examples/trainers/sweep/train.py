"""A small classifier to sweep over. It prints its loss, or with --tensorboard uses a SummaryWriter."""

import argparse
import time
from pathlib import Path

import torch
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--resume", type=Path)
    parser.add_argument("--tensorboard", action="store_true")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    points = torch.randn(1024, 2)
    labels = (points.norm(dim=1) > 1.2).long()
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer, start = torch.optim.SGD(model.parameters(), arguments.lr), 0
    if arguments.resume:
        saved = torch.load(arguments.resume)
        model.load_state_dict(saved["model"])
        start = saved["step"]
    writer = None
    if arguments.tensorboard:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter()

    for step in range(start + 1, arguments.steps + 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(scores := model(points), labels)
        loss.backward()
        optimizer.step()
        time.sleep(0.05)  # Stands in for a real model's step.
        accuracy = (scores.argmax(dim=1) == labels).float().mean()
        if writer:
            writer.add_scalar("loss", loss.item(), step)
            writer.add_scalar("accuracy", accuracy.item(), step)
        else:
            print(f"step {step}: loss {loss.item():.5f}, accuracy {accuracy:.3f}")
        if step % 50 == 0:
            torch.save({"model": model.state_dict(), "step": step}, "last.pt")
    if writer:
        writer.add_histogram("weights", model[0].weight, arguments.steps)
        writer.close()


if __name__ == "__main__":
    main()
