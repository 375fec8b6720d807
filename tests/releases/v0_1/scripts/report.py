"""Compares runs: a ranked table of the settings that differ, and with --html a page of curves."""

from pathlib import Path

from template.run.console import say
from template.run.failures import run_script

from template.config.command_line import Parser
from template.study.comparison import Comparison, as_text
from template.study.records import find_runs
from template.utils import UserError
from template.utils.files import write_text


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_OR_FOLDER")
    parser.add_argument("--metric", help="what to rank by; the runs' checkpoint.best_metric by default")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    args = parser.parse_intermixed_args()
    comparison = Comparison(find_runs(args.runs), args.metric)
    say("\n\n".join([comparison.caption, as_text(comparison.settings_table()), as_text(comparison.runs_table())]))
    if args.html:
        from template.study.page import render  # matplotlib is slow to import

        page = args.html.expanduser()
        if not page.parent.is_dir() or (page.exists() and page.suffix not in (".html", ".htm")):
            raise UserError(f"--html: {page} must be in a folder that exists, and can replace only an .html file")
        write_text(page, render(comparison))
        say(f"\nwrote {page}")


if __name__ == "__main__":
    run_script(main)
