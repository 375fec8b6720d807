"""`as_if_cuda.py SCRIPT ...` makes FSDP treat a call's arguments as it does on CUDA before torch 2.13.

There it fails without arguments, and moves them to the device. Here they go to `meta`, where they are of no use.
"""

import runpy
import sys

import torch
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.utils import _to_kwargs

root_pre_forward = FSDPState._root_pre_forward


def moving(state, module, args, kwargs):
    is_root = state._state_ctx.iter_forward_root is None
    args, kwargs = root_pre_forward(state, module, args, kwargs)
    if is_root:
        (args,), (kwargs,) = _to_kwargs(args, kwargs, torch.device("meta"), False)
    return args, kwargs


FSDPState._root_pre_forward = moving
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
