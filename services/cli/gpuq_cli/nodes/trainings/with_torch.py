"""The job of `gpuqctl pool try`. It knows nothing of gpuq, which has to find how it resumes."""

import argparse
import os
import time

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume", help="a checkpoint to go on from")
arguments = parser.parse_args()

device = "cuda" if os.environ.get("CUDA_VISIBLE_DEVICES") else "cpu"
layers = [torch.nn.Linear(64, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters())
done = 0
if arguments.resume:
    saved = torch.load(arguments.resume, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]

for step in range(done + 1, 401):
    inputs = torch.randn(256, 64, device=device)
    loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.075)
    if step % 50 == 0:
        print(f"step {step} on {device}: loss {loss.item():.3f}")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, "last.pt")
