"""Seeds for Python, numpy and torch."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from .processes import get_rank


def set_seed(seed: int, deterministic: bool = False, per_rank: bool = True) -> None:
    """Each rank gets a stream of its own, so that dropout masks differ, unless `per_rank` is false."""
    seed = (seed + (get_rank() if per_rank else 0)) % 2**32
    reseed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = deterministic, not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if torch.cuda.is_available() and deterministic != torch.are_deterministic_algorithms_enabled():
        # With warnings only, these kernels of attention would keep a backward pass that is not repeatable.
        torch.backends.cuda.enable_flash_sdp(not deterministic)
        torch.backends.cuda.enable_mem_efficient_sdp(not deterministic)
        torch.backends.cuda.enable_cudnn_sdp(not deterministic)
    if deterministic != torch.are_deterministic_algorithms_enabled():  # the call imports the compiler
        torch.use_deterministic_algorithms(deterministic, warn_only=True)


def derive_seed(*parts: int | str) -> int:
    """A seed that is a pure function of its parts, such as (seed, "step", 17)."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=4).digest())


def reseed(seed: int, device: torch.device | None = None) -> None:
    """Seeds the host's generators, and the device's. Cheap enough for every step and every example."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def keeping_generators(device: torch.device | None = None) -> Iterator[None]:
    """Whatever the block seeds or draws, the caller's random numbers go on as they would have."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    devices = [device] if device is not None and device.type != "cpu" else []
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def has_drawn_since(seed: int) -> bool:
    """Whether anything has used the host's generators since `reseed(seed)`."""
    now = random.random(), np.random.rand(), torch.rand(()).item()
    reseed(seed)
    return now != (random.random(), np.random.rand(), torch.rand(()).item())
