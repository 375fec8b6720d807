"""Writes a run's weights and its task's export into a new folder, as a finished run has them."""

from pathlib import Path

from accelerate_template import Parser, export_run, run_script, say


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("run", help="a run folder, finished or not")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="must be new or empty")
    parser.add_argument("--dtype", help="fp32, bf16 or fp16; by default the weights stay as they are")
    parser.add_weights()
    parser.add_overrides("laid over the run's config")
    args = parser.parse_intermixed_args()
    output = args.output.expanduser()
    export_run(args.run, output, args.weights, args.dtype, args.overrides)
    say(f"wrote {output}")


if __name__ == "__main__":
    run_script(main)
