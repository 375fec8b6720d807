"""What the loader costs: beside torch's and `datasets`', with more readers, by length, and with more data."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from .measuring import QUIET, print_table, python_with_peak, step_seconds, train
from accelerate_template import Mean, Section, Shards, Task, find_files

BARE = ["data.path=null", "eval.splits=[]", "ema.decay=null", "clip.mode=none", "schedule.kind=none"]
STEPS, BATCH = 300, 64


def ordinary(kind: str) -> Any:
    import datasets

    x = torch.randn(20_000, 32, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] > 0).long()
    is_arrow = "datasets" in kind
    rows = (
        datasets.Dataset.from_dict({"x": x.numpy(), "y": y.numpy()}).with_format("torch")
        if is_arrow
        else TensorDataset(x, y)
    )
    return Subset(rows, list(range(0, 20_000, 2))) if "Subset" in kind else rows


def parquet_stream(folder: str) -> Any:
    import datasets

    return datasets.Dataset.from_parquet(list(map(str, find_files(folder))), streaming=True)


def rows_of(file: Path) -> Iterator[dict[str, Any]]:
    for block in pq.ParquetFile(file).iter_batches(256):
        yield from block.to_pylist()


def costly(row: dict[str, Any]) -> dict[str, Any]:
    end = time.process_time() + 0.002
    while time.process_time() < end:
        pass
    return row


def to_tensors(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor([row[name] for row in rows]) for name in ("x", "y")}


def losses(model: nn.Module, batch: Any) -> torch.Tensor:
    x, y = batch.values() if isinstance(batch, dict) else batch
    return F.cross_entropy(model(x), y, reduction="none")


class Generated:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full([32], index / self.length), index % 2


class Trivial(Task):
    class Config(Section):
        kind: str
        length: int = 0

    def build_model(self, **arguments: Any) -> nn.Module:
        return nn.Linear(32, 2)

    def dataset(self, split: str) -> Any:
        return Generated(self.settings.length) if self.settings.length else ordinary(self.settings.kind)

    def forward(self, batch: Any) -> dict[str, Mean]:
        return {"loss": Mean.of(losses(self.model, batch))}


class Streamed(Trivial):
    def dataset(self, split: str) -> Any:
        path, kind = str(self.config.data.path), self.settings.kind
        return (
            Shards(parquet_stream(path))
            if kind == "stream"
            else Shards(find_files(path), rows_of, costly if kind == "costly" else None)
        )

    def collate(self, examples: list[Any]) -> Any:
        return to_tensors(examples)


class Padded(Task):
    """A small transformer, on texts whose lengths are log-normal."""

    def build_model(self, **arguments: Any) -> nn.Module:
        layer = nn.TransformerEncoderLayer(96, 4, 384, dropout=0, batch_first=True)
        return nn.ModuleList(
            [nn.Embedding(100, 96), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(96, 100)]
        )

    def dataset(self, split: str) -> Any:
        generator = np.random.default_rng(0)
        return [
            torch.from_numpy(generator.integers(1, 100, int(n)))
            for n in generator.lognormal(3.6, 0.7, 2000).clip(2, 400)
        ]

    def example_length(self, example: Any) -> int:
        return len(example)

    def collate(self, examples: list[Any]) -> Any:
        return nn.utils.rnn.pad_sequence(examples, batch_first=True)

    def forward(self, tokens: Any) -> dict[str, Mean]:
        embed, encode, head = self.model
        logits = head(encode(embed(tokens), src_key_padding_mask=tokens == 0))
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), ignore_index=0, reduction="sum")
        return {"loss": Mean(loss, (tokens > 0).sum()), "padding": Mean.of((tokens == 0).float())}


def words(task: type, *more: str) -> list[str]:
    return [f"task._target_={__name__}.{task.__name__}", *BARE, f"train.batch_size={BATCH}", *more]


def our_seconds(task: type, *more: str, steps: int = STEPS, processes: int = 1) -> float:
    """A step's mean, after the first tenth."""
    lines = train(
        *words(task, f"train.steps={steps}", f"log.every={steps // 10}", *more), threads=1, processes=processes
    )[1]
    return (lines[-1]["train_seconds"] - lines[0]["train_seconds"]) / (0.9 * steps)


def plain_seconds(loader: DataLoader) -> float:
    torch.set_num_threads(1)
    model, times = nn.Linear(32, 2), []
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        for batch in loader:
            optimizer.zero_grad()
            losses(model, batch).mean().backward()
            optimizer.step()
            times.append(time.perf_counter())
            if len(times) == STEPS:
                return (times[-1] - times[STEPS // 10 - 1]) / (0.9 * STEPS)


def write_parquet(folder: Path, files: int, rows: int) -> str:
    folder.mkdir()
    x = np.random.default_rng(0).normal(size=(rows, 32)).astype(np.float32)
    for number in range(files):
        pq.write_table(pa.table({"x": list(x), "y": (x[:, 0] > 0).astype(int)}), folder / f"{number}.parquet")
    return f"data.path={folder}"


def beside_torch(repeats: int) -> None:
    rows = []
    for kind in ("datasets.Dataset", "TensorDataset", "Subset of a datasets.Dataset", "Subset of a TensorDataset"):
        row: list[Any] = [kind]
        for workers in (0, 1):
            loader = DataLoader(
                ordinary(kind), BATCH, shuffle=True, num_workers=workers, persistent_workers=bool(workers)
            )
            row.append(
                median(
                    our_seconds(Trivial, f"task.kind={kind}", f"data.workers={workers}") / plain_seconds(loader)
                    for _ in range(repeats)
                )
            )
        rows.append(row)
    print_table(["a step over torch's, on a", "no workers", "one worker"], rows)


def streams(folder: Path) -> None:
    path = write_parquet(folder / "parquet", 32, 2000)
    alone, *shared = (
        our_seconds(Streamed, path, "task.kind=costly", f"data.workers={workers}", steps=40, processes=processes)
        for processes, workers in [(1, 0), (2, 0), (1, 2)]
    )
    stream = parquet_stream(str(folder / "parquet")).shuffle(seed=0, buffer_size=10_000)
    theirs = plain_seconds(DataLoader(stream, BATCH, collate_fn=to_tensors))
    rows = [
        ["a costly `decode`: two processes over one", alone / shared[0]],
        ["the same: two workers over none", alone / shared[1]],
        [
            "Parquet: `Shards(files, read)` over `datasets` in a `DataLoader`",
            theirs / our_seconds(Streamed, path, "task.kind=files"),
        ],
        ["the same: `Shards(stream)`", theirs / our_seconds(Streamed, path, "task.kind=stream")],
    ]
    print_table(["examples a second", "ratio"], rows)


def by_length(folder: Path) -> None:
    rows, weights = [], []
    for tokens in ("null", "512"):
        settings = words(Padded, "train.steps=12", "log.every=1", "optim._target_=torch.optim.SGD", "optim.lr=0.1")
        python_with_peak(
            "train.py", *QUIET, *settings, f"train.micro_batch_tokens={tokens}", f"run.dir={folder / tokens}"
        )
        lines = [json.loads(line) for line in (folder / tokens / "metrics.jsonl").open()]
        weights.append(load_file(folder / tokens / "model.safetensors"))
        gap = max((weights[0][key] - weights[-1][key]).abs().max().item() for key in weights[0])
        rows.append([tokens, f"{np.mean([line['train/padding'] for line in lines]):.0%}", step_seconds(lines), gap])
    print_table(["`train.micro_batch_tokens`", "padding", "seconds a step", "largest gap in a weight"], rows)


def with_more_data(folder: Path) -> None:
    cases = {
        f"{files:,} shards": words(Streamed, write_parquet(folder / str(files), files, 500), "task.kind=files")
        for files in (100, 1000)
    }
    cases |= {
        f"{millions} million examples": words(Trivial, "task.kind=generated", f"task.length={millions * 10**6}")
        for millions in (10, 100)
    }
    rows = []
    for name, settings in cases.items():
        _, peak = python_with_peak("train.py", *QUIET, *settings, "train.steps=1", f"run.dir={folder / name}")
        size = sum(file.stat().st_size for file in (folder / name).glob("checkpoints/*/*"))
        rows.append([name, json.loads((folder / name / "summary.json").read_text())["wall_seconds"], peak, size / 1e3])
    print_table(["data", "seconds to the first step", "memory, MB", "checkpoint, kB"], rows)


def run(repeats: int) -> None:
    beside_torch(repeats)
    for part in (streams, by_length, with_more_data):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
