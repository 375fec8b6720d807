"""Runs train.py, and prints the most that torch's allocator held on rank 0 until the end of the last step."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from train import train

from accelerate_template import parse_command_line, run_script
from accelerate_template.run.run import Run


def report(run):
    if run.progress.done == 1:
        profiler.stop()
        events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
        sizes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
        if os.environ["RANK"] == "0":
            print(sizes.cumsum(0).max().item() / 2**30, file=sys.stderr)


def until_let_go(collective):
    """If gloo's thread were the last to hold the tensor, it would free it, and the profiler sees only this thread."""

    def waiting(tensor, *args, async_op=False, **options):
        holders = tensor._use_count()
        work = collective(tensor, *args, async_op=async_op, **options)
        while not async_op and tensor._use_count() > holders:
            time.sleep(0.001)
        return work

    return waiting


Run.after_step = report
dist.all_reduce, dist.broadcast = until_let_go(dist.all_reduce), until_let_go(dist.broadcast)
(profiler := profile(activities=[ProfilerActivity.CPU], profile_memory=True)).start()
run_script(lambda: train(parse_command_line("")))
