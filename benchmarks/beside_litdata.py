"""Shards on Parquet files beside litdata, which must first convert them."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .loading import BATCH, Streamed, our_seconds, plain_seconds, rows_of, write_parquet
from .measuring import print_table

FILES, ROWS = 32, 2000


def tensors_of(file: Path) -> Iterator[dict[str, Any]]:
    for row in rows_of(file):
        yield {"x": torch.tensor(row["x"]), "y": row["y"]}


def run(repeats: int) -> None:
    import litdata

    with tempfile.TemporaryDirectory() as folder:
        parquet, converted = Path(folder, "parquet"), f"{folder}/converted"
        path, started = write_parquet(parquet, FILES, ROWS), time.perf_counter()
        litdata.optimize(tensors_of, sorted(parquet.iterdir()), output_dir=converted, chunk_size=ROWS, num_workers=1)
        conversion = time.perf_counter() - started
        loader = litdata.StreamingDataLoader(litdata.StreamingDataset(converted, shuffle=True), batch_size=BATCH)
        rounds = [(our_seconds(Streamed, path, "task.kind=files"), plain_seconds(loader)) for _ in range(repeats)]
    rows = [
        ["examples a second, `Shards(files, read)` over litdata", median(theirs / ours for ours, theirs in rounds)],
        ["litdata's conversion, seconds", conversion],
        ["one pass of `Shards`, seconds", median(ours for ours, _ in rounds) * FILES * ROWS / BATCH],
    ]
    print_table([f"beside litdata {litdata.__version__}", "figure"], rows)
