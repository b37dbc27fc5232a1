"""A Lightning script that saves only its best epoch, which is the first, and logs to MLflow."""

import sys
import time

import lightning
import pace
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        print(f"step {self.global_step + 1} done")
        pace.step(self.global_step, 160)
        self.log("score", float(self.current_epoch))
        return torch.nn.functional.mse_loss(self.layer(batch), batch.sum(1, keepdim=True))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


best = ModelCheckpoint(f"runs/{time.time()}", monitor="score")
logger = MLFlowLogger(tracking_uri=sys.argv[1])
trainer = lightning.Trainer(
    max_epochs=8, callbacks=[best], logger=logger, enable_progress_bar=False
)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(160, 8), batch_size=8))
print("best score", best.best_model_score.item())
