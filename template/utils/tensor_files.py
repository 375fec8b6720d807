"""Writes safetensors files: all at once, or a tensor at a time for weights that no process can hold."""

import itertools
import json
import os
import re
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor

from .files import replacing
from .processes import is_main_process
from .rendezvous import from_main
from .shards import is_sharded, whole


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) if code else error from None
    path.chmod(mode)  # safetensors makes it private


def write_in_turn(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """The main process writes. If any tensor is sharded, all must call this."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # so that each is aligned
    ends = itertools.accumulate(tensors[name].numel() * tensors[name].element_size() for name in names)
    header = {
        name: {"dtype": _code(tensors[name].dtype), "shape": list(tensors[name].shape), "data_offsets": offsets}
        for name, offsets in zip(names, itertools.pairwise([0, *ends]), strict=True)
    }
    text = json.dumps(({"__metadata__": metadata} if metadata else {}) | header).encode()
    text += b" " * (-len(text) % 8)
    with ExitStack() as stack:
        if is_main_process():
            file = stack.enter_context(stack.enter_context(replacing(path)).open("wb"))
            file.write(len(text).to_bytes(8, "little") + text)
        for tensor in (tensors[name].detach() for name in names):
            if is_sharded(tensor):
                from_main(lambda: None)  # a collective would not wait for a slow disk
                tensor = whole(tensor)
            if is_main_process():
                file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    if any(map(is_sharded, tensors.values())):
        from_main(lambda: None)


def _code(dtype: torch.dtype) -> str:
    return json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]
