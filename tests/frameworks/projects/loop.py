"""A hand-written loop. --forget names what it does not restore, and --auto has it find its own save."""

import argparse
import os
import sys

import pace
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--forget", default="")
parser.add_argument("--auto", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--misleading", action="store_true")
if "--misleading" in sys.argv:
    parser.add_argument("--resume-from", help="Loads only the weights, for fine-tuning.")
    parser.add_argument("--restore-model", help="Only evaluates.")
    parser.add_argument("--restore-file", help="Restores the data.")
parser.add_argument("--ckpt")
arguments = parser.parse_args()

if getattr(arguments, "restore_model", None):
    sys.exit(print("evaluated"))
if getattr(arguments, "restore_file", None):
    sys.exit("that is no data")
with open("hparams.yaml", "w") as settings:
    print(arguments, file=settings)
torch.manual_seed(arguments.seed)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
parts = {"weights": model, "optimizer": optimizer, "schedule": schedule}
file, step = f"last-{arguments.seed}.pt", 0
if source := arguments.ckpt or (arguments.auto and os.path.exists(file) and file):
    saved = torch.load(source)
    for name in parts.keys() - {arguments.forget}:
        parts[name].load_state_dict(saved[name])
    if arguments.forget != "random":
        torch.set_rng_state(saved["random"])
    step = 0 if arguments.forget == "count" else saved["step"]
elif getattr(arguments, "resume_from", None):
    model.load_state_dict(torch.load(arguments.resume_from)["weights"])
print(f"seed {arguments.seed} starts at step {step}")

while step < arguments.steps:
    batch = torch.randn(16, 8)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
    optimizer.step()
    schedule.step()
    step += 1
    pace.step(step, arguments.steps)
    if step % 10 == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        file = f"at-{step}.dat" if arguments.forget == "count" else file
        state["arguments"] = arguments if arguments.misleading else None
        torch.save({**state, "random": torch.get_rng_state(), "step": step}, file)
        if arguments.forget != "count":
            torch.save(model.state_dict(), f"export-{arguments.seed}.pt")
print(
    f"seed {arguments.seed} ends with {sum(p.double().sum().item() for p in model.parameters())!r}"
)
