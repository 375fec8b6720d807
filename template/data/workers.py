"""Runs a generator of batches in loader processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..utils.stopping import STOP_SIGNALS


class _Forked(IterableDataset):
    """Each worker runs its own forked copy of a generator that has not started."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self.batches


def _end_with_parent() -> None:
    """torch's own watch misses a parent that was killed while the worker started."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)


def in_workers(batches: Iterator[Any], workers: int, pin_memory: bool) -> Iterator[Any]:
    loader = DataLoader(
        _Forked(batches),
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=lambda _: threading.Thread(target=_end_with_parent, daemon=True).start(),
        multiprocessing_context="fork" if workers else None,
    )
    # Launchers signal the workers too, and a dead worker would crash us before we save. They inherit this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
