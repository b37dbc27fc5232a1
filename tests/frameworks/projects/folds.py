"""Trains three models in turn, in a spawned process. With --resume, each goes on from its own file."""

import argparse
import os

import pace
import torch


def train(rank, arguments):
    for fold in range(3):
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.Adam(model.parameters())
        step = 0
        if arguments.resume and os.path.exists(f"fold{fold}.pt"):
            saved = torch.load(f"fold{fold}.pt")
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            step = saved["step"]
        print(f"fold {fold} starts at step {step}")
        while step < (80 if fold == 1 else 10):
            model(torch.randn(8)).backward()
            optimizer.step()
            step += 1
            pace.step(step, 80)
            if step % 10 == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "step": step}, f"fold{fold}.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume", action="store_true")
    torch.multiprocessing.spawn(train, (parser.parse_args(),))
