"""Tasks on shards, mixtures, other loaders and uneven examples. Each notes the examples that it trains on."""

import itertools
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.idioms import SETTINGS

from accelerate_template import (
    Batches,
    Collect,
    Mean,
    Mixture,
    Section,
    Shards,
    Task,
    find_files,
    get_rank,
    get_world_size,
)
from accelerate_template.data.lanes import Cursor, choose_lanes, sizes_of
from accelerate_template.data.loader import LoaderSettings
from accelerate_template.data.stream_reader import StreamReader, Tally
from accelerate_template.distributed.group import current_forward


def batches(source, size, readers=1, buffer=64):
    mixture = source if isinstance(source, Mixture) else Mixture({"train": source}, {"train": 1})
    lanes = [choose_lanes(sizes_of(each), size) if isinstance(each, Shards) else 0 for each in mixture.sources.values()]
    reader = StreamReader(mixture, LoaderSettings(0, "train", size), [[Cursor()] * count for count in lanes], buffer)
    tally = Tally(np.zeros(len(lanes), int), np.zeros(len(lanes)))
    edges = itertools.pairwise(size * number // readers for number in range(readers + 1))
    for pieces in zip(*(reader.pieces(range(*rows), 0, 0, tally) for rows in edges), strict=True):
        yield [example for piece in pieces for _, example in sorted(piece.examples.items())]


def first(count, *args, **options):
    return list(itertools.islice(itertools.chain.from_iterable(batches(*args, **options)), count))


def write_shards(folder, sizes):
    folder.mkdir(parents=True)
    for shard, size in enumerate(sizes):
        (folder / f"{shard:03}.txt").write_text("".join(f"{shard * 10_000 + row:08}\n" for row in range(size)))
    return folder


def words(task, run, *more):
    common = ["eval.every=999", "checkpoint.every=999", "ema.decay=null", "train.batch_size=16", "wandb.mode=disabled"]
    return [f"task._target_={task.__module__}.{task.__name__}", *SETTINGS, *common, f"run.dir={run}", *more]


def trained_on(run):
    """Returns each step's examples. Where a step was made again, the last launch counts."""
    lines = [
        json.loads(line) for file in Path(f"{run}.notes").glob("seen-*") for line in file.open() if line[-1] == "\n"
    ]
    last = {step: launch for launch, step, _ in sorted(lines)}
    return [
        sorted(id for launch, its_step, ids in lines if (launch, its_step) == (last[step], step) for id in ids)
        for step in sorted(last)
    ]


def reads(run):
    return [line for file in Path(f"{run}.notes").glob("read-*") for line in file.read_text().split()]


class Noting(Task):
    class Config(Section):
        bad: list[int] = []
        seconds: float = 0

    def build_model(self):
        return nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double()

    def note(self, kind, line):
        (folder := Path(f"{self.config.run.dir}.notes")).mkdir(exist_ok=True)
        with (folder / f"{kind}-{os.getpid()}").open("a") as file:
            print(line, file=file)

    def example(self, id):
        if id in self.settings.bad:
            raise ValueError("it is corrupt")
        return {"id": id, "x": torch.tensor([id % 7 / 7, random.random()], dtype=torch.float64)}

    def forward(self, batch):
        if self.training and not current_forward.get().is_padding:
            launch = len((self.run_info.dir / "launches.jsonl").read_text().splitlines())
            self.note("seen", json.dumps([launch, self.run_info.step, batch["id"].tolist()]))
            time.sleep(self.settings.seconds)
        errors = (self.model(batch["x"])[:, 0] - batch["id"] % 3).square()
        return {"loss": Mean.of(errors), "ids": Collect(batch["id"])}

    def evaluate(self, rows):
        return {"ids": " ".join(map(str, rows["ids"].tolist()))}


class Sharded(Noting):
    def read(self, file):
        for line in file.open():
            if self.training:
                self.note("read", line.strip())
            yield int(line)

    def dataset(self, split):
        path = self.config.data.path if split == "train" else self.config.data.val_path
        return Shards(find_files(path), self.read, self.example) if path else None


class Indexed(Noting):
    def dataset(self, split, start=5_000_000):
        task = self

        class Rows:
            def __len__(self):
                return 40

            def __getitem__(self, index):
                return task.example(start + index + 100 * (split != "train"))

        return Rows()


class Mixed(Sharded):
    def dataset(self, split):
        sources = {"web": super().dataset("train"), "books": Indexed.dataset(self, "train")}
        return Mixture(sources, self.weights) if split == "train" else None

    def weights(self, step):
        return {"web": 7, "books": 3} if step < 10 else {"web": 0.1, "books": 0.35}


class Ragged(Indexed):
    def example(self, id):
        return super().example(id) | {"length": 1 + id**2 % 23}

    def example_length(self, example):
        return example["length"]

    def forward(self, batch):
        assert len(batch["id"]) == 1 or len(batch["id"]) * batch["length"].max() <= (
            self.config.train.micro_batch_tokens or 1e9
        )
        return super().forward(batch)


class RaggedWithStatistics(Ragged):
    def build_model(self):
        self.register_buffer("seen", torch.zeros(()))
        return super().build_model()

    def forward(self, batch):
        self.seen += len(batch["id"]) * self.training
        return super().forward(batch)


class Counting(list):
    """A loader that counts its epochs itself."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(self[:], len(self)))


class Loaded(Indexed):
    class Config(Noting.Config):
        kind: str = "sampler"

    def dataset(self, split):
        rows, kind = super().dataset(split), self.settings.kind
        if split != "train":  # rank 0 has three batches, and any other has fewer or none
            own = [index for index in range(40) if (index >= 28) % get_world_size() == get_rank()]
            return Batches(DataLoader(rows, 10, sampler=own))
        sampler = None if kind == "unsplit" else DistributedSampler(rows, get_world_size(), get_rank())
        loader = DataLoader(rows, 3, sampler=sampler)
        return Batches(Counting(loader) if kind == "counting" else loader, per_step=2)
