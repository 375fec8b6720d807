"""Toy tasks for what happens around a run."""

import dataclasses
import os
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from tests.toy import Toy, examples

from accelerate_template import Arrays, Mean, Section, Task, get_rank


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


class WithAKey(Toy):
    class Config(Toy.Config):
        api_key: str = ""
        url: str = ""
        secret_bits: int = 32
        eos_token: str = "</s>"

    def forward(self, batch):
        if self.settings.api_key != os.environ.get("EXPECTED_KEY", self.settings.api_key):
            raise PermissionError(f"cannot log in with {self.settings.api_key}")
        return super().forward(batch)


class OwnFiles(Task):
    class Config(Section):
        file: str

    def build_model(self):
        return super().build_model(in_features=4, out_features=1)

    def dataset(self, split):
        return Arrays(x=np.load(self.settings.file)[slice(400) if split == "train" else slice(400, None)])

    def forward(self, batch):
        return {"loss": Mean.of(self.model(batch["x"]).square())}


class AroundT5(Task):
    def build_model(self):
        import transformers

        sizes = {"vocab_size": 4000, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))

    def dataset(self, split):
        return Arrays(tokens=torch.arange(80).view(20, 4))

    def forward(self, batch):
        count = batch["tokens"].numel()
        return {"loss": Mean(self.model(batch["tokens"], labels=batch["tokens"]).loss * count, count)}
