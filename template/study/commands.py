"""What sweep.py and report.py do."""

from pathlib import Path

from ..data.files import looking_once
from ..utils import UserError, say
from ..utils.files import write_text
from .comparison import Comparison, as_text
from .grid import plan
from .launching import run_here, submit_array
from .records import find_runs


def run_sweep(files: list[str], overrides: list[str], at_once: int | None = None, slurm: bool = False) -> None:
    with looking_once():
        jobs = plan(files, overrides)
    root, left = jobs[0].folder.parent, [job for job in jobs if not job.is_finished]
    say(f"{len(jobs)} runs in {root}, {len(left)} of them left to do. To compare them: python report.py {root}")
    root.mkdir(parents=True, exist_ok=True)
    if slurm and left:
        submit_array(left, at_once)
    else:
        run_here(left, at_once or 1)


def compare_runs(paths: list[Path], metric: str | None = None, html: Path | None = None) -> None:
    comparison = Comparison(find_runs(paths), metric)
    say("\n\n".join([comparison.caption, as_text(comparison.settings_table()), as_text(comparison.runs_table())]))
    if html:
        from .page import render  # matplotlib is slow to import

        page = html.expanduser()
        if not page.parent.is_dir() or (page.exists() and page.suffix not in (".html", ".htm")):
            raise UserError(f"--html: {page} must be in a folder that exists, and can replace only an .html file")
        write_text(page, render(comparison))
        say(f"\nwrote {page}")
