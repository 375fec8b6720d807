"""Prints the tables of docs/speed.md. Run it on an idle machine."""

import argparse
import os
import tempfile
from pathlib import Path

from . import bookings, data_shapes, finetuning, frameworks, growth, loop_cost, memory, sac, time_to_loss

parser = argparse.ArgumentParser(description=__doc__)
ON_REQUEST = {"data": data_shapes.run, "million": growth.million_steps, "memory": memory.run}
ON_REQUEST |= {"finetune": finetuning.run, "bookings": bookings.run, "frameworks": frameworks.run}
parser.add_argument("--only", choices=["loop", "growth", "loss", "sac", *ON_REQUEST], help="else the first three run")
parser.add_argument("--repeats", type=int, default=3, help="the loop's cost is the best of so many")
parser.add_argument("--text", type=Path, help="tiny Shakespeare, for the time to a loss")
parser.add_argument("--baseline-seconds", type=float, help="nanoGPT's training time on this machine")
parser.add_argument("--against", metavar="COMMIT", help="also time the speedrun there, such as at a release")
parser.add_argument("--plot", type=Path, help="where to draw loss against training time")
args = parser.parse_args()

with tempfile.TemporaryDirectory() as cache:
    os.environ["HF_DATASETS_CACHE"] = cache
    if args.only in (None, "loop"):
        loop_cost.run(args.repeats)
    if args.only in (None, "growth"):
        growth.run()
    if args.only in ON_REQUEST:
        ON_REQUEST[args.only]()
    if args.only == "sac":
        sac.run(args.repeats)
    if args.only in (None, "loss") and args.text and args.against:
        time_to_loss.against(args.against, args.text, args.repeats)
    if args.only in (None, "loss") and args.text and args.baseline_seconds:
        time_to_loss.run(args.text, args.baseline_seconds, args.plot)
    elif args.only in (None, "loss"):
        print("The time to a loss needs --text and --baseline-seconds; see docs/speed.md.")
