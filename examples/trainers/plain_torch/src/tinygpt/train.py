"""A hand-written PyTorch loop. It overwrites one file, and `--init-from resume` needs that file."""

import argparse
import time
from pathlib import Path

import torch
from torch import nn

VOCABULARY = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out-dir", type=Path, default=Path("out"))
    parser.add_argument("--init-from", choices=["scratch", "resume"], default="scratch")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), layer, nn.Linear(32, VOCABULARY))
    optimizer, step = torch.optim.AdamW(model.parameters()), 0
    checkpoint = arguments.out_dir / "ckpt.pt"
    if arguments.init_from == "resume":
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    print(f"starting at step {step}")

    arguments.out_dir.mkdir(exist_ok=True)
    while step < arguments.steps:
        tokens = torch.randint(VOCABULARY, (8, 16), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        step += 1
        time.sleep(0.1)  # Stands in for a real model's step.
        if step % arguments.save_every == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, checkpoint)


if __name__ == "__main__":
    main()
