"""Compares runs: a ranked table of the settings that differ, and with --html a page of curves."""

from pathlib import Path

from accelerate_template import Parser, compare_runs, run_script


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN_OR_FOLDER")
    parser.add_argument("--metric", help="what to rank by; the runs' checkpoint.best_metric by default")
    parser.add_argument("--at", choices=["last", "best"], help="which score; best by default under train.patience")
    parser.add_argument("--over", action="append", default=[], metavar="KEY", help="average over it, as over seeds")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table of settings")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    args = parser.parse_intermixed_args()
    over = [key for keys in args.over for key in keys.split(",")]
    compare_runs(args.runs, args.metric, args.html, args.at, over, args.csv)


if __name__ == "__main__":
    run_script(main)
