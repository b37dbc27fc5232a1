"""A classifier for benchmarks/watching.py. Its arguments are the rate, the width, the seed and a pause."""

import sys
import time
from collections.abc import Iterator

import torch
from torch import nn

EPOCHS, BATCHES = 90, 10


def losses(rate: float, width: int, seed: int) -> Iterator[float]:
    """The loss on held-out points after each epoch. A random network labels the points."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    points = torch.randn(9000, 16)
    teacher = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 5))
    labels = teacher(3 * points).argmax(dim=1)
    model = nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 5))
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    for _ in range(EPOCHS):
        for batch in torch.randint(1000, 9000, (BATCHES, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points[batch]), labels[batch]).backward()
            optimizer.step()
        yield nn.functional.cross_entropy(model(points[:1000]), labels[:1000]).item()


if __name__ == "__main__":
    for loss in losses(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])):
        time.sleep(float(sys.argv[4]))
        print(f"val_loss {loss:.6f}")
