"""What a run prints: a header, a progress bar on a terminal or plain lines in a log, and a summary."""

import math
import platform
import sys
import time
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from tqdm import tqdm

from ..utils.console import has_terminal, say, say_table
from ..utils.devices import cpu_was_asked_for

SECONDS_BETWEEN_LINES = 5
OF_TRAINING = ("train", "speed", "memory", "lr", "grad_norm", "clip_threshold", "step", "train_seconds")


def is_score(key: str) -> bool:
    """Whether a metric comes from evaluation."""
    return key.partition("/")[0] not in OF_TRAINING


def number(value: float | None) -> str:
    return "nan" if value is None else f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def scores(metrics: dict[str, Any]) -> str:
    shown = []
    for key, value in metrics.items():
        is_loss = key.startswith("train/") and key.endswith("/loss")
        if is_loss or (is_score(key) and not key.partition("/")[0].endswith("_ema")):
            ema = key.replace("/", "_ema/", 1)
            shown.append(f"{key} {number(value)}" + (f" (EMA {number(metrics[ema])})" if ema in metrics else ""))
    return "  ".join(shown)


class Display:
    def __init__(self, done: float) -> None:
        layout = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"
        hidden = not has_terminal()
        self.bar = tqdm(total=1, initial=done, bar_format=layout, file=sys.stdout, disable=hidden, leave=False)
        self.last_line = -math.inf

    def show(self, row: dict[str, Any], done: float) -> None:
        speed = f"{number(row['speed/examples'])} examples/s" if "speed/examples" in row else ""
        if speed and not self.bar.disable:
            losses = [number(row[key]) for key in row if key.startswith("train/") and key.endswith("/loss")]
            self.bar.desc = f"step {row['step']}, loss {' / '.join(losses)}, {speed}"
            self.bar.update(done - self.bar.n)
        is_time_for_a_line = self.bar.disable and time.monotonic() > self.last_line + SECONDS_BETWEEN_LINES
        if is_time_for_a_line or any(map(is_score, row)):
            self.last_line = time.monotonic()
            say(f"step {row['step']} ({done:.0%})  {scores(row)}  {speed if self.bar.disable else ''}".rstrip())

    def close(self) -> None:
        with suppress(OSError):
            self.bar.close()


def layout_of(accelerator: Accelerator, sharded: bool, shares: list[range], step: int) -> dict[str, Any]:
    device = accelerator.device
    return {
        "step": step,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "precision": accelerator.mixed_precision.replace("no", "fp32"),
        "world_size": accelerator.num_processes,
        "parallelism": None if accelerator.num_processes == 1 else "FSDP" if sharded else "DDP",
        "threads": torch.get_num_threads(),
        "micro_batches": len(shares),
        "micro_batch_size": max(map(len, shares)),
    }


def say_header(
    folder: Path,
    layout: dict[str, Any],
    batch_size: int,
    params: int,
    frozen: int = 0,
    datasets: dict[str, Any] | None = None,
) -> None:
    device = layout["device_name"] if layout["device"] == "cuda" else layout["device"]
    if device == "cpu":
        device += "" if cpu_was_asked_for() else " (no GPU found)"
        device += f", {layout['threads']} thread{'s' * (layout['threads'] > 1)}"
    arithmetic = "{world_size} x {micro_batches} x {micro_batch_size}".format(**layout)
    sizes = [f"{name} {len(each):,}" for name, each in (datasets or {}).items() if isinstance(each, Sized)]
    # readers: begin
    from ..data.cache import describe_cache

    say_table({"data cache": describe_cache()})
    # readers: end
    say_table(
        {
            "examples": ", ".join(sizes),
            "device": f"{device}, {layout['precision']}",
            "processes": f"{layout['world_size']} {layout['parallelism'] or ''}".strip(),
            "batch": f"{batch_size} in {arithmetic} (processes x micro-batches x most examples)",
            "parameters": f"{params:,}" + f", beside {frozen:,} frozen pretrained ones" * (frozen > 0),
            "run folder": f"{folder}" + (f", continuing from step {layout['step']}" if layout["step"] else ""),
        }
    )


def say_summary(folder: Path, summary: dict[str, Any], command_to_continue: str = "") -> None:
    best = summary["best"]
    times = "{train_seconds:.1f} s training, {eval_seconds:.1f} s evaluating, {wall_seconds:.1f} s in all"
    rows = {
        summary["status"]: f"at step {summary['step']}, in {folder}",
        "time": times.format(**summary),
        "last": scores(summary["metrics"]),
        "best": f"{best['metric']} {number(best['value'])} at step {best['step']}" if best["step"] else "",
        "continue": command_to_continue if summary["status"] == "stopped" else "",
    }
    say("")
    say_table(rows)
