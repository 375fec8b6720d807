"""What sweep.py and report.py do."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..data.files import looking_once
from ..data.spreadsheets import write_rows
from ..utils import UserError, say
from ..utils.files import replacing, write_text
from .comparison import Comparison, as_text
from .grid import plan
from .launching import run_here, submit_array
from .records import find_runs


def run_sweep(
    files: list[str], overrides: list[str], at_once: int | None = None, slurm: bool = False, processes: int = 1
) -> None:
    with looking_once():
        jobs = plan(files, overrides)
    root, left = jobs[0].folder.parent, [job for job in jobs if not job.is_finished]
    say(f"{len(jobs)} runs in {root}, {len(left)} of them left to do. To compare them: python report.py {root}")
    with _writing("run.dir", root):
        root.mkdir(parents=True, exist_ok=True)
        if slurm and left:
            submit_array(left, at_once, processes)
        else:
            run_here(left, at_once or 1, processes)


def compare_runs(
    paths: list[Path],
    metric: str | None = None,
    html: Path | None = None,
    at: str | None = None,
    over: Sequence[str] = (),
    csv: Path | None = None,
) -> None:
    comparison = Comparison(find_runs(paths), metric, at, over)
    say("\n\n".join([comparison.caption, as_text(comparison.settings_table()), as_text(comparison.runs_table())]))
    if html:
        from .page import render  # matplotlib is slow to import

        with _writing("--html", page := _own_file(html, r"<!doctype html>\n.*<title>\d+ runs</title>")):
            write_text(page, render(comparison))
        say(f"\nwrote {page}")
    if csv:
        with (
            _writing("--csv", table := _own_file(csv, r"rank[,\t].*train_seconds std[,\t]runs\n")),
            replacing(table) as partial,
        ):
            write_rows(partial, comparison.numbers_table())
        say(f"\nwrote {table}")


def _own_file(path: Path, start: str) -> Path:
    """A new file, or an earlier report, whose beginning matches `start`."""
    path = path.expanduser()
    if path.is_file() and path.stat().st_size:
        with path.open(errors="replace") as file:
            if not re.match(start, file.read(100_000)):
                raise UserError(f"{path} exists, and is not a report: remove it, or choose another name")
    return path


@contextmanager
def _writing(option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{option}: cannot write {path}: {error.strerror}") from None
