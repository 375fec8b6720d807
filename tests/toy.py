"""A tiny task with ragged and fully masked examples, which can be told to misbehave."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from accelerate_template import Mean, Section, Task, freeze_pretrained, get_rank, load_model
from accelerate_template.distributed.fsdp import local_part


class Net(nn.Module):
    def __init__(self, width: int = 16, dropout: float = 0.0, batch_norm: bool = False):
        super().__init__()
        self.first = nn.Linear(4, width)
        norm = nn.BatchNorm1d if batch_norm else nn.LayerNorm
        layers = [nn.Sequential(nn.Linear(width, width), norm(width), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2)]
        self.blocks = nn.ModuleList(layers)
        self.last = nn.Linear(width, 4, bias=False)
        self.tied = nn.Linear(width, 4, bias=False)
        self.tied.weight = self.last.weight

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x) + self.tied(x.tanh())


def examples(split):
    generator = torch.Generator().manual_seed(len(split))
    x = torch.randn(203 if split == "train" else 53, 4, generator=generator)
    mask = torch.rand(x.shape, generator=generator) < torch.rand(len(x), 1, generator=generator) - 0.2
    return [{"index": i, "x": x[i], "y": x[i].flip(0).sin(), "mask": mask[i]} for i in range(len(x))]


class Jittered(list):
    def __getitem__(self, index):
        example = super().__getitem__(index)
        return example | {"x": example["x"] + (torch.randn(4) + random.random() + np.random.rand()) / 50}


class Toy(Task):
    class Config(Section):
        augment: bool = False
        step_seconds: float = 0
        eval_seconds: float = 0
        prepare_seconds: float = 0
        nan_from: float = 2  # fractions done
        nan_to: float = 2
        flaw: str = ""
        notes: str = ""  # a folder for what each rank sees

    done, calls, late_calls = 0, 0, 0

    def prepare(self):
        time.sleep(self.settings.prepare_seconds * (get_rank() == 0))
        return {}

    def build_model(self):
        if self.settings.flaw == "unused":
            self.spare = nn.Linear(1, 1)
        if self.settings.flaw == "tally":
            self.register_buffer("seen", torch.zeros(()))
        return super().build_model()

    def dataset(self, split):
        return Jittered(examples(split)) if self.settings.augment and split == "train" else examples(split)

    def before_step(self, done):
        self.done, self.calls = done, self.calls + 1
        time.sleep(self.settings.step_seconds + 0.2 * os.path.exists(os.environ.get("SLOW_WHILE", "")))
        trouble = os.environ.get("TROUBLE") if done >= 0.5 and get_rank() == int(os.environ.get("IN_RANK", 0)) else ""
        if trouble == "exception":
            raise ZeroDivisionError("a bug in the task")
        if trouble == "memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        if trouble == "hang":
            time.sleep(1000)

    def forward(self, batch):
        flaw, x = self.settings.flaw, batch["x"]
        x = x + (np.random.default_rng().random() if flaw == "unseeded" else self.calls if flaw == "forgetful" else 0)
        if flaw == "late" and self.training:  # as an environment that is only made after a while
            self.late_calls += self.run_info.step >= 9
            x = x + self.late_calls / 100
        errors = (self.model(x).float() - batch["y"]).square()
        total, count = (errors * batch["mask"]).sum(), batch["mask"].sum()
        if self.training and self.settings.nan_from <= self.done < self.settings.nan_to and get_rank() == 0:
            total = total * float("nan")
        if self.training and self.settings.notes:
            self.note("seen", batch["index"].tolist())
        if flaw == "tally" and self.training:
            self.seen += len(x)
        if flaw == "count":
            return {"loss": Mean(total / count.clamp(min=1), 1)}
        return {"loss": Mean(total, count), "worst": Mean.of(errors.amax(1))}

    def evaluate(self):
        time.sleep(self.settings.eval_seconds)
        return {"dice": torch.rand(()).item()}

    def optimizers(self):
        self.made = super().optimizers()
        return self.made

    def after_step(self, done):
        if self.settings.notes:
            moments = [state["exp_avg"] for state in self.made[0].state.values()]
            self.note("held", [sum(local_part(t).numel() for t in each) for each in (self.parameters(), moments)])
            self.note("sum", [sum(local_part(each).sum().item() for each in self.parameters())])

    def note(self, name, values):
        with Path(self.settings.notes, f"{name}-{get_rank()}").open("a") as file:
            print(*values, file=file)


class Distilled(Toy):
    class Config(Toy.Config):
        teacher: str = ""

    def build_model(self):
        self.teacher = freeze_pretrained(load_model(Net(width=200), self.settings.teacher))
        return super().build_model()

    def forward(self, batch):
        return super().forward(batch | {"y": self.teacher(batch["x"])})

    def after_step(self, done):
        if self.settings.flaw == "moving":
            self.teacher.first.bias.data += 1
