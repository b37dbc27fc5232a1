"""A LightningCLI project. Each run saves under a new lightning_logs/version_N."""

import time

import lightning
import torch
from lightning.pytorch.cli import LightningCLI


class Regression(lightning.LightningModule):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def on_train_start(self) -> None:
        print(f"starting at step {self.global_step}")

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        time.sleep(0.1)  # Stands in for a real model's step.
        return torch.nn.functional.mse_loss(self.layer(inputs), inputs.sum(dim=1, keepdim=True))

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        return torch.utils.data.DataLoader(torch.randn(640, self.hparams.width), batch_size=32)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    LightningCLI(Regression)
