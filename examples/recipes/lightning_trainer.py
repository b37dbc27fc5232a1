"""Lightning: save last.ckpt to a fixed folder under output/, and resume from it, if it is there."""

import os
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

STEPS = int(os.environ.get("STEPS", 200))
LAST = "output/checkpoints/last.ckpt"


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)

    def on_train_start(self):
        print(f"starting at step {self.global_step}")

    def training_step(self, inputs):
        time.sleep(0.05)  # Stands in for a real model's step.
        return torch.nn.functional.mse_loss(self.layer(inputs), inputs.sum(dim=1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


# Without dirpath, each run would save under a new lightning_logs/version_N and find nothing.
saver = ModelCheckpoint(dirpath=os.path.dirname(LAST), save_last=True, every_n_train_steps=25)
trainer = lightning.Trainer(max_steps=STEPS, callbacks=[saver], default_root_dir="output")
data = torch.utils.data.DataLoader(torch.randn(800, 16), batch_size=32)
trainer.fit(Model(), data, ckpt_path=LAST if os.path.exists(LAST) else None)
