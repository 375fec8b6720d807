"""What report.py writes: ranked tables as text and as CSV, and a page of curves."""

import base64
import io
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from ..console import say
from ..errors import UserError
from ..files import atomic_write, write_rows, write_text, writing
from ..log.display import is_score
from ..log.logger import find_media
from ..remote import fetch
from ..step.best import known_direction
from .comparison import POINTS, Comparison, Table, as_text, find_runs

COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#bcbd22", "#17becf"]
OTHERS = "#d0d0d0"  # more colours could not be told apart
STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em; color: #222; background: #fff }
nav { position: sticky; top: 0; max-height: 30vh; overflow-y: auto; padding: .5em 0; background: #fffffff0 }
nav span { display: inline-block; margin: .15em 1.2em .15em 0; padding-left: .4em; border-left: 1em solid }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .25em .8em; text-align: left; white-space: pre; border-bottom: 1px solid #ddd }
img { width: 520px; max-width: 100% }
figure { display: inline-block; vertical-align: top; width: 490px; margin: .5em 0; padding: 0 1em; border-left: solid }
pre { white-space: pre-wrap }
"""
Curves = list[tuple[str, list[dict[str, float]]]]  # each run's colour and rows


def compare_runs(
    paths: Sequence[str | Path],
    metric: str | None = None,
    html: Path | None = None,
    at: str | None = None,
    over: Sequence[str] = (),
    csv: Path | None = None,
) -> None:
    """Prints the runs' ranked tables, and writes the page and the CSV file if they are asked for."""
    comparison = Comparison(find_runs(paths), metric, at, over)
    say("\n\n".join([comparison.caption, as_text(comparison.settings_table()), as_text(comparison.runs_table())]))
    if html:
        with writing("--html", page := _own_file(html, r"<!doctype html>\n.*<title>\d+ runs</title>")):
            write_text(page, render(comparison))
        say(f"\nwrote {page}")
    if csv:
        with (
            writing("--csv", table := _own_file(csv, r"rank[,\t].*train_seconds std[,\t]runs\n")),
            atomic_write(table) as partial,
        ):
            write_rows(partial, comparison.numbers_table())
        say(f"\nwrote {table}")


def _own_file(path: Path, start: str) -> Path:
    """Returns the path if it is new, or an earlier report, whose beginning matches `start`."""
    path = path.expanduser()
    if path.is_file() and path.stat().st_size:
        with path.open(errors="replace") as file:
            if not re.match(start, file.read(100_000)):
                raise UserError(f"{path} exists, and is not a report: remove it, or choose another name")
    return path


def render(comparison: Comparison) -> str:
    """Returns one HTML page that needs no other file and no script."""
    curves = [(_colour(rank), run.rows()) for rank, (_, runs) in enumerate(comparison.groups, 1) for run in runs]
    logged = dict.fromkeys(key for _, rows in curves for row in rows for key in row)
    scores = dict.fromkeys(key.replace("_ema/", "/", 1) for key in comparison.metrics)
    pairs = [f"<div>{_chart(curves, 'step', key)}{_chart(curves, 'train_seconds', key)}</div>" for key in scores]
    of_training = [key for key in logged if not is_score(key) and key not in (*scores, "step", "train_seconds")]
    of_training = [key for key in of_training if not key.startswith(("layers/", "grad_norm_max_step"))]
    updates = [_chart(curves, "step", key) for key in sorted(of_training, key=lambda key: not key.startswith("train/"))]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{len(curves)} runs</title><style>{STYLE}</style>
<h1>Settings</h1><p>{escape(comparison.caption)}</p>{_table(comparison.settings_table())}
<h1>Curves</h1><p>One line a run, in its setting's colour, through about {POINTS} of its points and its spikes.</p>
<section>{_legend(comparison)}{"".join(pairs)}<div>{"".join(updates)}</div>{_media(comparison)}</section>
<h1>Runs</h1>{_table(comparison.runs_table())}</html>
"""


def _colour(rank: int) -> str:
    return COLOURS[rank - 1] if rank <= len(COLOURS) else OTHERS


def _legend(comparison: Comparison) -> str:
    labels = []
    for rank, (settings, _) in enumerate(comparison.groups[: len(COLOURS)], 1):
        labels.append(f"{rank}: {', '.join(map('{}={}'.format, comparison.keys, settings or ())) or 'all runs'}")
    if len(comparison.groups) > len(COLOURS):
        labels.append(f"the other {len(comparison.groups) - len(COLOURS)} settings")
    spans = [
        f'<span style="border-color: {_colour(rank)}">{escape(text)}</span>' for rank, text in enumerate(labels, 1)
    ]
    return f"<nav>{''.join(spans)}</nav>"


def _table(table: Table) -> str:
    rows = ["<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in table[0]) + "</tr>"]
    for rank, *cells in table[1:]:
        first = f'<td style="border-left: 1em solid {_colour(int(rank))}">{rank}</td>'
        rows.append(f"<tr>{first}" + "".join(f"<td>{escape(cell)}</td>" for cell in cells) + "</tr>")
    return "<table>" + "\n".join(rows) + "</table>"


def _media(comparison: Comparison) -> str:
    """Returns each run's last picture or text under each key."""
    figures = []
    for rank, (_, runs) in enumerate(comparison.groups, 1):
        for run in runs:
            last = {key: (step, file) for step, key, file in sorted(find_media(run.folder))}
            for key, (step, file) in last.items():
                if fetch(file).suffix == ".png":
                    content = f'<img alt="{escape(key)}" src="{_inline(file.read_bytes(), "png")}">'
                else:
                    content = f"<pre>{escape(file.read_text('utf-8', 'replace'))}</pre>"
                caption = f"<figcaption>{escape(f'{run.name}: {key} at step {step}')}</figcaption>"
                figures.append(f'<figure style="border-color: {_colour(rank)}">{caption}{content}</figure>')
    return f"<h1>Pictures and text</h1>{''.join(figures)}" if figures else ""


def _inline(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _chart(curves: Curves, x: str, key: str) -> str:
    from matplotlib.figure import Figure  # which is slow to import

    figure = Figure(figsize=(5.4, 3.2), layout="constrained")
    axes: Any = figure.subplots()
    styles = {key.replace("/", "_ema/", 1): "--", key: "-"}
    drawn: dict[str, list[float]] = {}
    for colour, rows in reversed(curves):  # the best on top
        for name, style in styles.items():
            points = [(row[x], row[name]) for row in rows if x in row and name in row]
            if values := [value for _, value in points if value == value]:
                axes.plot(*zip(*points, strict=True), style, color=colour, lw=1, marker="." if len(values) < 3 else "")
                drawn.setdefault(name, []).extend(values)
    if not drawn:
        return ""
    values = [value for of_name in drawn.values() for value in of_name]
    is_about_small_values = not (key.startswith("lr") or known_direction(key))  # unlike an accuracy
    if is_about_small_values and 0 < 20 * min(values) < max(values):
        axes.set_yscale("log")
    axes.set_title(f"{key} (dashed: EMA)" if len(drawn) > 1 else key, parse_math=False)
    axes.set_xlabel(x)
    axes.grid(alpha=0.3)
    figure.savefig(svg := io.BytesIO(), format="svg")
    return f'<img alt="{escape(f"{key} against {x}")}" src="{_inline(svg.getvalue(), "svg+xml")}">'
