"""Toy tasks for what happens around a run."""

import dataclasses
import os
import time
from collections import defaultdict
from pathlib import Path

import torch

from tests.toy import Toy, examples

from accelerate_template import Mean, get_rank


class Chatty(Toy):
    def after_step(self, done):
        print("a step", flush=True)

    def evaluate(self):
        return {"sample": "naïve 日本語"}


class FromElsewhere(Toy):
    def dataset(self, split):
        rows = examples(split)[: int(os.environ.get("ROWS", 50))]
        return [row | {"x": row["x"] * float(os.environ.get("SCALE", 1))} for row in rows]


class SlowOnOne(Toy):
    """Sleeps once in each of the methods in SLOW_IN, on the rank SLOW_RANK."""

    def pause(self, name):
        if name in os.environ["SLOW_IN"].split() and get_rank() == int(os.environ["SLOW_RANK"]):
            os.environ["SLOW_IN"] = os.environ["SLOW_IN"].replace(name, "")
            print("pausing in", name, flush=True)
            time.sleep(float(os.environ["SLOW_FOR"]))

    def prepare(self):
        self.pause("prepare")
        return {}

    def dataset(self, split):
        self.pause("dataset")
        return super().dataset(split)

    def optimizers(self):
        self.pause("optimizers")
        return super().optimizers()

    def evaluate(self):
        self.pause("evaluate")
        return {}

    def after_eval(self, metrics):
        self.pause("after_eval")


@dataclasses.dataclass(frozen=True)
class Pair:
    inputs: dict
    y: torch.Tensor


class OddBatches(Toy):
    def collate(self, examples):
        stacked = super().collate(examples)
        return Pair(defaultdict(list, x=stacked["x"]), stacked["y"])

    def forward(self, batch):
        return {"loss": Mean.of((self.model(batch.inputs["x"]) - batch.y).square())}


class Watched(list):
    def __getitem__(self, index):
        with Path(os.environ["FETCHED_BY"]).open("a") as file:
            print(os.getpid(), file=file)
        return super().__getitem__(index)


class WatchedValidation(Toy):
    def dataset(self, split):
        return Watched(examples(split)) if split == "val" else examples(split)


class Scripted(Toy):
    """Its score is read off a list, one item an evaluation, plus the fold."""

    class Config(Toy.Config):
        scores: list[float] = [1.0]
        fold: int = 0
        label: str = ""

    def evaluate(self):
        turn = min(max(self.run_info.step - 1, 0), len(self.settings.scores) - 1)
        return {"error": self.settings.scores[turn] + self.settings.fold**2 * self.config.optim["lr"]}
