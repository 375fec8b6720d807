"""The task of the run folders named rollouts. It has what format 3 added: a rollout in use, and a reference model."""

import os
import signal

import torch
from torch import nn

from accelerate_template import Arrays, Mean, Rollouts, Task, frozen_copy


class WithRollouts(Task):
    def build_model(self):
        model = nn.Linear(4, 2)
        self.reference = frozen_copy(model)
        return model

    def dataset(self, split):
        return Rollouts(self.collect, epochs=3) if split == "train" else Arrays(x=torch.eye(4), y=torch.ones(4, 2))

    def collect(self, number):
        x = torch.randn(100, 4)
        self.log_metrics(number=number)
        return Arrays(x=x, y=self.model(x).sin() + 1)

    def before_step(self, done):
        if done >= float(os.environ.get("STOP_AT", 2)):
            os.kill(os.getpid(), signal.SIGUSR1)

    def forward(self, batch):
        return {"loss": Mean.of((self.model(batch["x"]) - self.reference(batch["x"]) - batch["y"]).square())}
