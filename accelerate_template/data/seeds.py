"""Every seed of a run, and where it is used.

No generator's state is ever stored. Wherever the library calls the user's code, it first seeds the global generators
from the run's seed, a label and a position, such as the step. So a resumed run draws what an unbroken one would.
"""

import functools
import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from types import ModuleType

import numpy as np
import torch

from ..ranks import get_rank


class Seed(StrEnum):
    """The labels. Their text is part of what a run computes, so it never changes.

    Three seeds have no label here. `build_model` runs under the run's seed itself, as in a plain script. An example is
    fetched under its split's name and its place. A micro-batch is evaluated under that name, its batch and its offset.
    """

    DATASET = "dataset"  # Task.dataset, by split
    HOLD_OUT = "hold-out"  # which rows are for validation
    EPOCH = "epoch"  # the shuffle, or Task.epoch_order, by epoch
    FEED = "feed"  # a task's own iterable, by the examples read
    STREAM_SHARDS = "shards"  # the order of a stream's files, by epoch
    STREAM_BLOCK = "block"  # the shuffle of a stream's block, by its start
    LANES = "lanes"  # how a pass deals out the shards, by source and pass
    READ = "read"  # the `read` of Shards and the shuffle after it, by source, pass, shard and block
    COLLATE = "collate"  # of examples that are grouped after they are fetched, by split and place
    ROLLOUT = "rollout"  # the `collect` of Rollouts, by its number
    ROLLOUT_ORDER = "rollout-order"  # the shuffle of a rollout, by its number and epoch
    SHARE = "share"  # the function of map_shares, by the caller's seed, the call's number and the rank
    DRY_RUN = "try-out"  # the first forward pass, and so the weights of lazy modules
    OPTIMIZERS = "optimizers"  # Task.optimizers
    BEFORE_STEP = "before"  # Task.before_step, by step
    FORWARD = "step"  # dropout and all else in the passes of step/gradients.py, by step, offset and phase
    UPDATE = "update"  # from the optimizer's step to Task.after_step, by step and phase; the same on all ranks
    EVAL_SAMPLE = "sample"  # the examples of eval.max_examples, by split
    EVALUATE = "evaluate"  # Task.evaluate
    AFTER_EVAL = "after_eval"  # Task.after_eval, by step
    EXPORT = "export"  # Task.export


def derive_seed(*parts: int | str) -> int:
    """Returns a seed that is a pure function of its parts, such as (seed, Seed.EPOCH, 17)."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=4).digest())


class _Latest:
    """The seed that the global generators were last given, and how many seeds have been spawned from it."""

    seed = spawned = 0


_latest = _Latest()


def spawn_seed(*parts: int | str) -> int:
    """Returns another seed at each call, which follows from the latest `reseed` and draws from no generator."""
    _latest.spawned += 1
    return derive_seed(_latest.seed, _latest.spawned, *parts)


def reseed(seed: int, device: torch.device | None = None) -> None:
    """Seeds the host's generators, and the device's. Cheap enough for every step and every example."""
    _latest.seed, _latest.spawned = seed, 0
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if module := _module_of(device):
        module.manual_seed(seed)


@functools.cache  # a device's `type` is slow to read
def _module_of(device: torch.device | None) -> ModuleType | None:
    """Returns `torch.cuda` or its like, and None for the host."""
    return None if device is None or device.type == "cpu" else torch.get_device_module(device)


def set_seed(seed: int, deterministic: bool = False, per_rank: bool = True) -> None:
    """Seeds Python, numpy and torch. Each rank gets a stream of its own, unless `per_rank` is false."""
    seed = (seed + (get_rank() if per_rank else 0)) % 2**32
    reseed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = deterministic, not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic == torch.are_deterministic_algorithms_enabled():  # the call below imports the compiler
        return
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    if torch.cuda.is_available():
        # With warnings only, these kernels of attention would keep a backward pass that is not repeatable.
        torch.backends.cuda.enable_flash_sdp(not deterministic)
        torch.backends.cuda.enable_mem_efficient_sdp(not deterministic)
        torch.backends.cuda.enable_cudnn_sdp(not deterministic)


@contextmanager
def fork_rng(device: torch.device | None = None) -> Iterator[None]:
    """Is torch's `fork_rng`, for Python and numpy too: after the block, random numbers go on as they would have."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    before = _latest.seed, _latest.spawned
    devices = [device] if device is not None and device.type != "cpu" else []
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        _latest.seed, _latest.spawned = before


def generator_states() -> object:
    """Returns something that differs once anything has used the host's generators."""
    _, key, *rest = np.random.get_state()
    return random.getstate(), key[0], rest, torch.get_rng_state().numpy().tobytes(), _latest.spawned


def mix(numbers: np.ndarray) -> np.ndarray:
    """Is the hash that ends SplitMix64. Unlike numpy's generators, it is the same in every version."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))
