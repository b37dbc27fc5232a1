"""A few steps and a save, run by the jobs' Python with the hook."""

import importlib
import os
import sys

NO_TORCH = "there is no PyTorch"


def train():  # type: () -> None
    try:
        torch = importlib.import_module("torch")
    except ModuleNotFoundError as error:
        sys.exit(NO_TORCH if error.name == "torch" else str(error))
    device = "cuda" if os.environ["CUDA_VISIBLE_DEVICES"] else "cpu"
    model = torch.nn.Linear(64, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    inputs = torch.randn(128, 64, device=device)
    losses = []
    for step in range(10):
        loss = (model(inputs) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 5:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, os.path.join(os.path.dirname(__file__), "last.pt"))
    if not losses[-1] < losses[0]:
        sys.exit("the loss did not fall")


if __name__ == "__main__":
    train()
