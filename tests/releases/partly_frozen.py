"""The task of the run folders in runs/. It has what a change of format is most likely to lose."""

import os
import signal

import torch
from torch import nn

from accelerate_template import Mean, Task


class PartlyFrozen(Task):
    def build_model(self):
        self.first = nn.Linear(4, 4).requires_grad_(False)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.1))])
        self.tied, last = nn.Linear(4, 2), nn.Linear(4, 2)
        self.tied.weight = last.weight
        return last

    def dataset(self, split):
        return [(x, x[:2].sin()) for x in torch.randn(50, 4)]  # from the global generator

    def before_step(self, done):
        if done >= float(os.environ.get("STOP_AT", 2)):
            os.kill(os.getpid(), signal.SIGUSR1)

    def forward(self, batch):
        hidden = self.blocks[0](self.first(batch[0]))
        return {"loss": Mean.of((self.model(hidden) + self.tied(hidden.tanh()) - batch[1]).square())}
