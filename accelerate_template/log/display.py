"""What a run prints: its header, its progress, and its summary."""

import math
import re
import sys
import time
from collections.abc import Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..console import has_terminal, say, say_table
from ..data.cache import describe_cache
from ..distributed.devices import cpu_was_asked_for
from ..model.metrics import NO_MEAN

SECONDS_BETWEEN_LINES = 5
TRAINING_KEYS = {
    *("train", "speed", "memory", "layers", "step", "train_seconds", "lr", "examples", "items"),
    *("grad_norm", "grad_norm_max", "grad_norm_max_step", "clip_threshold", "clip_share"),
}


def is_score(key: str) -> bool:
    """Tells whether a key of the log comes from evaluation."""
    return key.partition("/")[0] not in TRAINING_KEYS and not re.fullmatch("data/.*/examples", key)


def is_of_ema(key: str) -> bool:
    return key.partition("/")[0].endswith("_ema")


def format_number(value: float | None) -> str:
    if value is None or value is NO_MEAN:
        return "n/a"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Returns the task's training metrics and its scores, each score with the EMA's beside it."""
    shown = []
    for key, value in metrics.items():
        if key.startswith("train/") or (is_score(key) and not is_of_ema(key)):
            ema_key = key.replace("/", "_ema/", 1)
            beside = f" (EMA {format_number(metrics[ema_key])})" if ema_key != key and ema_key in metrics else ""
            shown.append(f"{key} {format_number(value)}{beside}")
    return "  ".join(shown)


class ProgressDisplay:
    """A progress bar on a terminal, and plain lines in a log file."""

    def __init__(self, done: float) -> None:
        layout = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"
        hidden = not has_terminal()
        self.bar = tqdm(total=1, initial=done, bar_format=layout, file=sys.stdout, disable=hidden, leave=False)
        self.last_line = -math.inf

    def show(self, row: Mapping[str, Any], done: float) -> None:
        speed = f"{format_number(row['speed/examples'])} examples/s" if "speed/examples" in row else ""
        if speed and not self.bar.disable:
            own = [f"{key.removeprefix('train/')} {format_number(row[key])}" for key in row if key.startswith("train/")]
            self.bar.desc = ", ".join([f"step {row['step']}", *own[:4], speed])
            self.bar.update(done - self.bar.n)
        is_time_for_a_line = self.bar.disable and time.monotonic() > self.last_line + SECONDS_BETWEEN_LINES
        if is_time_for_a_line or any(map(is_score, row)):
            self.last_line = time.monotonic()
            say(f"step {row['step']} ({done:.0%})  {format_metrics(row)}  {speed if self.bar.disable else ''}".rstrip())

    def close(self) -> None:
        with suppress(OSError):
            self.bar.close()


def say_summary(folder: Path, summary: Mapping[str, Any], command_to_continue: str = "", doubt: str = "") -> None:
    best = summary["best"]
    times = "{train_seconds:.1f} s training, {eval_seconds:.1f} s evaluating, {wall_seconds:.1f} s in all"
    say("")
    say_table(
        {
            summary["status"]: f"at step {summary['step']}, in {folder}" + (f" ({doubt})" if doubt else ""),
            "time": times.format(**summary),
            "last": format_metrics(summary["metrics"]) + (f"  ({doubt})" if doubt else ""),
            "best": f"{best['metric']} {format_number(best['value'])} at step {best['step']}" if best["step"] else "",
            "skipped": f"{summary['skipped_steps']:,} of the steps" if summary.get("skipped_steps") else "",
            "continue": command_to_continue if summary["status"] == "stopped" else "",
        }
    )


def say_header(
    run: Path,
    layout: Mapping[str, Any],
    batch_size: int,
    params: int,
    frozen: int = 0,
    datasets: Mapping[str, object] | None = None,
) -> None:
    device = layout["device_name"] if layout["device"] == "cuda" else layout["device"]
    if device == "cpu":
        device += "" if cpu_was_asked_for() else " (no GPU found)"
        device += ", 1 thread" if layout["threads"] == 1 else f", {layout['threads']} threads"
    sizes = [f"{name} {len(dataset):,}" for name, dataset in (datasets or {}).items() if isinstance(dataset, Sized)]
    arithmetic = "{world_size} x {micro_batches} x {micro_batch_size}".format(**layout)
    say_table(
        {
            "data cache": describe_cache(),
            "examples": ", ".join(sizes),
            "device": f"{device}, {layout['precision']}",
            "processes": f"{layout['world_size']} {layout['parallelism'] or ''}".strip(),
            "gradients": layout.get("gradient_sum", ""),
            "batch": layout.get("batch") or f"{batch_size} in {arithmetic} (processes x micro-batches x most examples)",
            "lanes": layout.get("lanes", ""),
            "parameters": f"{params:,}" + (f", beside {frozen:,} frozen pretrained ones" if frozen else ""),
            "run folder": f"{run}" + (f", continuing from step {layout['step']}" if layout["step"] else ""),
        }
    )
