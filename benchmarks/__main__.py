"""Prints the tables of the manual. Run it on an idle machine."""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

# Each one's module and function, and whether that takes --repeats.
BENCHMARKS = {
    "loop": ("loop_cost", "run", True),
    "growth": ("growth", "run", False),
    "clipping": ("clipping", "run", False),
    "loading": ("loading", "run", True),
    "litdata": ("beside_litdata", "run", True),
    "readers": ("many_readers", "run", False),
    "buckets": ("buckets", "run", False),
    "sac": ("sac", "run", True),
    "data": ("data_shapes", "run", False),
    "million": ("growth", "million_steps", False),
    "memory": ("memory", "run", False),
    "finetune": ("finetuning", "run", False),
    "bookings": ("bookings", "run", False),
    "frameworks": ("frameworks", "run", False),
    "link": ("slow_link", "run", True),
    "gpu": ("gpu", "run", False),
    "reading": ("reading", "run", False),
    "trl": ("post_training", "beside_trl", True),
    "grpo": ("post_training", "grpo_result", False),
    "ppo": ("post_training", "ppo_returns", False),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=["loss", *BENCHMARKS], help="else loss, loop and growth run")
parser.add_argument("--repeats", type=int, default=3, help="how often each thing is timed")
parser.add_argument("--text", type=Path, help="tiny Shakespeare, for the time to a loss")
parser.add_argument("--baseline-seconds", type=float, help="nanoGPT's training time on this machine")
parser.add_argument("--against", metavar="COMMIT", help="also time the speedrun there, such as at a release")
parser.add_argument("--plot", type=Path, help="where to draw loss against training time")
args = parser.parse_args()


def time_the_loss() -> None:
    from . import time_to_loss

    if args.text and args.against:
        time_to_loss.against(args.against, args.text, args.repeats)
    if args.text and args.baseline_seconds:
        time_to_loss.run(args.text, args.baseline_seconds, args.plot)
    else:
        print("The time to a loss needs --text and --baseline-seconds; see benchmarks/README.md.")


with tempfile.TemporaryDirectory() as cache:
    os.environ["HF_DATASETS_CACHE"] = cache
    for name in [args.only] if args.only else ["loop", "growth", "loss"]:
        if name == "loss":
            time_the_loss()
        else:
            module, function, is_repeated = BENCHMARKS[name]
            getattr(importlib.import_module(f"benchmarks.{module}"), function)(*[args.repeats] * is_repeated)
