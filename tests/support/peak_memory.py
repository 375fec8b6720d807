"""Runs train.py, and prints the most that torch's allocator held on rank 0 until the end of the last step."""

import os
import sys

import torch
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


Run.after_step = report
(profiler := profile(activities=[ProfilerActivity.CPU], profile_memory=True)).start()
run_script(lambda: train(parse_command_line("")))
