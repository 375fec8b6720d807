"""Evaluates a run on one of its splits, or on all of other data given as data.path, and prints one JSON object."""

import sys
from contextlib import redirect_stdout

from accelerate_template import Parser, evaluate_run, run_script, say, strict_json


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("run", help="a run folder, or one of its checkpoints")
    parser.add_argument("--split", metavar="NAME", help="such as test; by default the first of the run's eval.splits")
    parser.add_weights()
    parser.add_overrides("laid over the run's config")
    args = parser.parse_intermixed_args()
    with redirect_stdout(sys.stderr):
        scores = evaluate_run(args.run, args.weights, args.split, args.overrides)
    say(strict_json(scores))


if __name__ == "__main__":
    run_script(main)
