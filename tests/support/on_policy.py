"""Tasks that make their own data, share out work, speak to the run, or keep a reference model."""

import os
import signal
import time

import torch
from torch import nn

from tests.support.algorithms import blocks, through
from tests.support.idioms import Base, rows

from accelerate_template import Arrays, Mean, Rollouts, Section, frozen_copy, get_rank


class Blocks(Base):
    def network(self):
        return blocks(4, 5, 1)

    def errors(self, batch):
        return (through(self.model, batch["x"]) - batch["y"]).square()[:, 0]


class SelfTaught(Blocks):
    """Rollout N has `sizes[N]` examples, whose targets come from the model, used more often for some than others."""

    class Config(Section):
        sizes: list[int] = [7, 0, 1, 13]
        skip_at: int = -1
        end_at: int = -1
        fault: str = ""
        slow: float = 0

    def dataset(self, split):
        if split != "train":
            return rows(split)
        self.rollouts = Rollouts(self.collect, epochs=2)
        return self.rollouts

    def label(self, share):
        time.sleep(self.settings.slow * get_rank())
        if self.settings.fault == "log":
            self.log_metrics(inside=1)
        results = []
        for index, x in share:
            y = sum(through(self.model, x * (1 + turn)) for turn in range(1 + index % 3))
            results.append({"x": x, "y": y + x.sum().sin(), "index": index})
        return results[:-1] if self.settings.fault == "few" else results

    def collect(self, number):
        x = torch.randn(self.settings.sizes[number], 4, dtype=torch.float64)
        examples = self.map_shares(self.label, list(enumerate(x)))
        self.log_metrics(size=len(examples))
        if self.settings.fault == "disagree":
            examples[0]["y"] += get_rank()
        if number % 2 and examples:
            return Arrays(**torch.utils.data.default_collate(examples))
        return examples

    def forward(self, batch):
        return super().forward(batch) | {"index": Mean.of(batch.get("index", torch.zeros(1)))}

    def after_step(self, done):
        self.log_metrics(seen_loss=self.run_info.metrics["loss"], done=done)
        if self.run_info.step == self.settings.skip_at:
            self.rollouts.skip_rest()
        if self.run_info.step == self.settings.end_at:
            self.end_run()

    def evaluate(self):
        ranks = self.map_shares(lambda share: [get_rank() + 0 * through(self.model, x).item() for x in share], INPUTS)
        return {"ranks": " ".join(f"{rank:g}" for rank in ranks), "after": through(self.model, INPUTS[0]).item()}


INPUTS = list(torch.ones(5, 4, dtype=torch.float64))


class Anchored(Blocks):
    """Its metric is how far the model has moved from its reference."""

    def build_model(self):
        model = super().build_model()
        self.reference = frozen_copy(model)
        return model

    def forward(self, batch):
        moved = (through(self.model, batch["x"]) - through(self.reference, batch["x"])).square()[:, 0]
        if self.training and os.environ.get("KILL_AT") == str(self.run_info.step):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": Mean.of(self.errors(batch) + moved), "moved": Mean.of(moved)}


class WithAHead(Blocks):
    def build_model(self):
        self.head = nn.Linear(1, 1).double()
        return super().build_model()
