import pace
import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner


class Regression(BaseModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, inputs, mode):
        pace.step(runner.iter, runner.max_iters)
        return {"loss": (self.layer(inputs) - inputs.sum(1, keepdim=True)).square().mean()}


runner = Runner(
    Regression(),
    "work",
    torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(80, 8)), 8),
    optim_wrapper={"optimizer": {"type": "Adam", "lr": 0.01}},
    param_scheduler={"type": "CosineAnnealingLR"},
    train_cfg={"by_epoch": True, "max_epochs": 8},
)
runner.train()
