"""Plain PyTorch: save the model, the optimizer and the step in one file, and load it if it is there."""

import os
import time
from pathlib import Path

import torch

STEPS = int(os.environ.get("STEPS", 200))
checkpoint = Path("output/checkpoint.pt")

model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
start = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
print(f"starting at step {start}")

for step in range(start + 1, STEPS + 1):
    inputs = torch.randn(32, 16)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.05)  # Stands in for a real model's step.
    if step % 25 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, checkpoint)
        print(f"step {step}: loss {loss.item():.3f}")
