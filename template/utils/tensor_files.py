"""Writes safetensors files a tensor at a time. The library's own writer needs all of them in memory until it ends."""

import functools
import itertools
import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from .files import replacing
from .rendezvous import wait_for_all
from .shards import is_sharded, whole


def host_copy(tensor: Tensor) -> Tensor:
    """Into memory from numpy, which asks for huge pages. Touching small ones first would take most of the time."""
    memory = torch.from_numpy(np.empty(max(1, tensor.nbytes), np.uint8))[: tensor.nbytes]
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def write_in_turn(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str], is_writer: bool = True) -> None:
    """Takes each tensor out of the dict as it goes. If any is sharded, all processes must call this and one write."""
    has_shards = any(map(is_sharded, tensors.values()))
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # so that each is aligned
    ends = itertools.accumulate(tensors[name].numel() * tensors[name].element_size() for name in names)
    header = {
        name: {"dtype": _code(tensors[name].dtype), "shape": list(tensors[name].shape), "data_offsets": offsets}
        for name, offsets in zip(names, itertools.pairwise([0, *ends]), strict=True)
    }
    text = json.dumps(({"__metadata__": metadata} if metadata else {}) | header).encode()
    text += b" " * (-len(text) % 8)
    with ExitStack() as stack:
        if is_writer:
            file = stack.enter_context(stack.enter_context(replacing(path)).open("wb"))
            file.write(len(text).to_bytes(8, "little") + text)
        for tensor in (tensors.pop(name).detach() for name in names):
            if is_sharded(tensor):
                wait_for_all()  # the disk may be slow
                tensor = whole(tensor)
            if is_writer:
                file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    if has_shards:
        wait_for_all()


@functools.cache
def _code(dtype: torch.dtype) -> str:
    return json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]
