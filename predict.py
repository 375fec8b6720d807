"""Writes a run's predictions. For a table, these are its rows in order, with a column `prediction`."""

from pathlib import Path

from accelerate_template import Parser, predict_run, run_script, say


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("run", help="a run folder, or one of its checkpoints")
    parser.add_argument("input", help="a file, a folder or a glob")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="must not exist yet")
    parser.add_weights()
    parser.add_overrides("laid over the run's config")
    args = parser.parse_intermixed_args()
    output = args.output.expanduser()
    predict_run(args.run, args.input, output, args.weights, args.overrides)
    say(f"wrote {output}")


if __name__ == "__main__":
    run_script(main)
