"""Says what a run would need on each device, from its config alone: plan.py --processes 32 distributed.fsdp=true

It runs one step on tensors that have no values, so it needs no GPU and no weights. JSON goes to standard output.
"""

import sys
from contextlib import redirect_stdout

from accelerate_template import Parser, load_config, plan_run, run_script, say, strict_json


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1, metavar="N")
    parser.add_argument("--card-gib", type=float, default=80, metavar="GIB", help="the memory of one device")
    parser.add_config_files()
    parser.add_overrides("as for train.py")
    args = parser.parse_intermixed_args()
    if args.processes < 1 or args.card_gib <= 0:
        parser.error("--processes and --card-gib must be positive")
    with redirect_stdout(sys.stderr):
        plan = plan_run(load_config(args.config, args.overrides), args.processes, args.card_gib)
    say(strict_json(plan))


if __name__ == "__main__":
    run_script(main)
