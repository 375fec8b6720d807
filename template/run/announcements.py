"""The header before a run and the summary after it."""

import platform
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from ..data.batches import Batches
from ..training.hardware import is_fsdp
from ..utils import get_param_count
from ..utils.devices import cpu_was_asked_for
from .console import number, say, say_table, scores
from .files import read_json


def describe_layout(accelerator: Accelerator, batches: Batches, step: int) -> dict[str, Any]:
    device, shares = accelerator.device, batches.shares(batches.config.train.batch_size)
    return {
        "step": step,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "precision": accelerator.mixed_precision.replace("no", "fp32"),
        "world_size": accelerator.num_processes,
        "parallelism": None if accelerator.num_processes == 1 else "FSDP" if is_fsdp(batches.task) else "DDP",
        "threads": torch.get_num_threads(),
        "micro_batches": len(shares),
        "micro_batch_size": max(map(len, shares)),
    }


def announce_start(folder: Path, batches: Batches, layout: dict[str, Any]) -> None:
    device = layout["device_name"] if layout["device"] == "cuda" else layout["device"]
    if device == "cpu":
        device += "" if cpu_was_asked_for() else " (no GPU found)"
        device += f", {layout['threads']} thread{'s' * (layout['threads'] > 1)}"
    arithmetic = "{world_size} x {micro_batches} x {micro_batch_size}".format(**layout)
    say_table(
        {
            "device": f"{device}, {layout['precision']}",
            "processes": f"{layout['world_size']} {layout['parallelism'] or ''}".strip(),
            "batch": f"{batches.config.train.batch_size} in {arithmetic} (processes x micro-batches x most examples)",
            "parameters": f"{get_param_count(batches.task):,}",
            "run folder": f"{folder}" + (f", continuing from step {layout['step']}" if layout["step"] else ""),
        }
    )


def announce_end(folder: Path, command_to_continue: str = "") -> None:
    summary = read_json(folder / "summary.json")
    if not summary:  # only the main process has written it by now
        return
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
    say_table({name: text for name, text in rows.items() if text})
