"""A task with one bad example among 2,000, and tasks that fail part of the way."""

import os

import torch
from torch import nn

from tests.toy import Toy

from accelerate_template import Arrays, Mean, Section, Task, get_rank

POISONED = 1234
SETTINGS = [f"task._target_={__name__}.Poisoned", "data.path=null", "train.steps=40", "train.batch_size=50"]
SETTINGS += ["checkpoint.every=7", "checkpoint.keep=9", "eval.every=20"]


class Poisoned(Task):
    class Config(Section):
        dropout: float = 0
        poison: float = 300

    def build_model(self):
        layers = [nn.Sequential(nn.Linear(size, 8), nn.Tanh(), nn.Dropout(self.settings.dropout)) for size in (4, 8)]
        return nn.ModuleList([*layers, nn.Linear(8, 1)])

    def dataset(self, split):
        x = torch.randn(2000 if split == "train" else 50, 4)
        y = x.sum(1).sin()
        if split == "train":
            y[POISONED] = torch.tensor(self.settings.poison, dtype=torch.float64)
        return Arrays(x=x, y=y)

    def forward(self, batch):
        x = batch["x"]
        for layer in self.model:
            x = layer(x)
        return {"loss": Mean.of((x[:, 0] - batch["y"]).square())}


class Failing(Toy):
    """Fails on rank 1 if there is one, in the place that FAIL_IN names."""

    def should_fail(self, place, step):
        is_last_rank = get_rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1
        return os.environ.get("FAIL_IN") == place and self.run_info.step == step and is_last_rank

    def forward(self, batch):
        metrics = super().forward(batch)
        if self.training and self.should_fail("backward", 16):
            metrics["loss"].total.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
        return metrics

    def evaluate(self):
        if self.should_fail("evaluate", 20):
            raise KeyError("no such metric")
        return super().evaluate()
