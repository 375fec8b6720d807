"""The record of a run: its header, metrics.jsonl, and the pictures and text in media/."""

import json
import math
import platform
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import torch
from torch import Tensor, nn

from ..checks import StallCheck
from ..data.paths import optional_reader
from ..distributed.accelerator import cpu_was_asked_for, precision_name
from ..distributed.fsdp import is_sharded, local_part, replica_count
from ..distributed.group import all_reduce_numbers, is_main_process, to_host
from ..errors import UserError
from ..files import atomic_write, strict_json
from ..modules import plain_name
from ..step.metrics import AverageMeter, Sums, averages, loss_terms
from ..step.optimizers import PhaseOptimizer
from .console import ProgressDisplay, is_of_ema, is_score, say, say_table
from .trackers import AccelerateTracker, Row, Tracker, WandbTracker

if TYPE_CHECKING:
    from accelerate import Accelerator

GIB = 2**30


def phase_key(name: str, phase: str | None) -> str:
    return f"{name}/{phase}" if phase else name


class MetricWindow:
    """What has happened since the log's last line. Phases go by name, and a task without any has the name ""."""

    def __init__(self) -> None:
        self.launched, self.earlier_wall_seconds = time.monotonic(), 0.0
        self.latest: Row = {}  # the last value of each metric
        self.has_had_items = False
        self.means: dict[str, dict[str, AverageMeter]] = defaultdict(lambda: defaultdict(AverageMeter))
        self.norms: dict[str, dict[str, float]] = {}  # their `max`, its `step`, their `sum`, and what clipping `cut`
        self.updates: Row = {}  # numbers that are logged as the latest step had them
        self._items = 0.0
        self._totals = (0.0, 0.0, 0.0, 0.0)  # at the last line: seconds, examples, items, and the wait for data
        self._stalls: dict[str, StallCheck] = defaultdict(StallCheck)

    def start(self, seconds: float, examples: int) -> None:
        self._totals = (seconds, examples, 0.0, 0.0)

    def add(self, phase: str | None, sums: Sums, items: float, grad_norm: float, step: int) -> None:
        """Takes a phase of a step. One whose loss is not finite was skipped, and stays out of the means."""
        self._items += items
        self.has_had_items |= items > 0
        meters, counts = self.means[phase or ""], all(math.isfinite(total) for total, _ in loss_terms(sums).values())
        for name, (total, count) in sums.items():
            meters[name].update(*((total / count, count) if count and counts else (0.0, 0)))
        self.updates[phase_key("grad_norm", phase)] = grad_norm
        self.updates[phase_key("clip_threshold", phase)] = None
        if math.isfinite(grad_norm):
            norms = self.norms.setdefault(phase or "", {"max": -1.0, "step": 0, "sum": 0.0, "cut": 0.0})
            norms["sum"] += grad_norm
            if grad_norm > norms["max"]:
                norms["max"], norms["step"] = grad_norm, step

    def add_rates(self, optimizer: PhaseOptimizer) -> None:
        key = phase_key("lr", optimizer.phase)
        self.updates[key] = optimizer.lr
        for group, rate in optimizer.other_rates():
            self.updates[f"{key}/{group}"] = rate

    def add_clip(self, phase: str | None, grad_norm: float, threshold: float, is_autoclip: bool) -> None:
        self.updates[phase_key("clip_threshold", phase)] = threshold
        if math.isfinite(grad_norm) and (norms := self.norms.get(phase or "")):
            norms["cut"] += max(0.0, grad_norm - threshold)
            if is_autoclip:
                self._stalls[phase or ""].add(grad_norm, threshold)

    def add_layers(self, task: nn.Module, parameters: Sequence[Tensor]) -> None:
        """Collective under FSDP."""
        for layer, norms in layer_norms(task, parameters).items():
            self.updates |= {f"layers/{layer}/{name}": norm for name, norm in norms.items()}

    def take_row(self, seconds: float, examples: int, waited: float, logged: Sums | None = None) -> Row:
        """Returns the line's training metrics, and begins the next. `logged` is from the task's `log_metrics`."""
        row: Row = {}
        for phase, meters in self.means.items():
            means = averages({name: (meter.sum, meter.count) for name, meter in meters.items()})
            row |= {f"{phase_key('train', phase)}/{name}": mean for name, mean in means.items()}
        for name, (total, count) in (logged or {}).items():
            if f"train/{name}" in row:
                raise UserError(f"log_metrics and forward both give a metric named {name}: rename one")
            row[f"train/{name}"] = total / count
        before, self._totals = self._totals, (seconds, examples, self._items, waited)
        seconds, new_examples, items, waited = (now - then for now, then in zip(self._totals, before, strict=True))
        row |= {"speed/examples": new_examples / seconds, "speed/items": items / seconds}
        row["speed/data_wait"] = waited / seconds
        if torch.cuda.is_initialized():
            row["memory/peak_gib"] = torch.cuda.max_memory_allocated() / GIB
            row["memory/reserved_gib"] = torch.cuda.max_memory_reserved() / GIB
        row |= self.updates
        for phase, norms in self.norms.items():
            row[phase_key("grad_norm_max", phase)] = norms["max"]
            row[phase_key("grad_norm_max_step", phase)] = norms["step"]
            row[phase_key("clip_share", phase)] = norms["cut"] / (norms["sum"] or 1)
        self.means.clear()
        self.norms, self.updates = {}, {}
        return row

    def remember(self, row: Row) -> None:
        numbers = {key: value for key, value in row.items() if not isinstance(value, str | bytes)}
        if any(map(is_score, numbers)):  # no score of an earlier evaluation stays beside the new ones
            self.latest = {key: value for key, value in self.latest.items() if not is_score(key)}
        self.latest |= numbers

    @property
    def wall_seconds(self) -> float:
        return self.earlier_wall_seconds + time.monotonic() - self.launched

    def state_dict(self) -> dict[str, Any]:
        phases = {phase: {name: own[name].state_dict() for name in own} for phase, own in self.means.items()}
        kept = ("updates", "latest", "wall_seconds", "has_had_items", "norms")
        return {"phases": phases} | {name: getattr(self, name) for name in kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest, self.updates, self.norms = state["latest"], state["updates"], state["norms"]
        self.has_had_items, self.earlier_wall_seconds = state["has_had_items"], state["wall_seconds"]
        for phase, meters in state["phases"].items():
            for name, meter in meters.items():
                self.means[phase][name].load_state_dict(meter)


@torch.no_grad()
def layer_norms(task: nn.Module, parameters: Sequence[Tensor]) -> dict[str, dict[str, float]]:
    """Returns the grad_norm and weight_norm of each module's own among these parameters. Collective under FSDP."""
    chosen = {id(parameter) for parameter in parameters if parameter.requires_grad}
    owners, squares = [], []
    for name, parameter in task.named_parameters():
        if id(parameter) in chosen:
            owners.append(plain_name(name).rpartition(".")[0])
            for tensor in (parameter.grad, parameter):
                values = torch.zeros(0) if tensor is None else local_part(tensor).to_dense()
                dtype = torch.promote_types(values.dtype, torch.float32)
                squares.append(torch.linalg.vector_norm(values, dtype=dtype).square())
    if is_sharded(first := next(task.parameters())):
        totals = [total / replica_count(first) for total in all_reduce_numbers(squares)]
    else:
        totals = to_host(squares)
    by_layer: dict[str, tuple[float, float]] = {}
    for owner, of_gradient, of_weight in zip(owners, totals[::2], totals[1::2], strict=True):
        so_far = by_layer.get(owner, (0.0, 0.0))
        by_layer[owner] = so_far[0] + of_gradient, so_far[1] + of_weight
    return {layer: {"grad_norm": sums[0] ** 0.5, "weight_norm": sums[1] ** 0.5} for layer, sums in by_layer.items()}


class Logger:
    """Writes a run's lines from rank 0, and passes them on to the console and the trackers."""

    def __init__(
        self,
        run: Path,
        step: int,
        done: float,
        config: object,
        tracker_names: Sequence[str] = (),
        check_folder: Callable[[], None] = lambda: None,
    ) -> None:
        """Drops the lines after `step`. `config` is for wandb, which records all of it."""
        self.run, self.check_folder, self.display = run, check_folder, ProgressDisplay(done)
        self.trackers: list[Tracker] = []
        self.file = None
        if is_main_process():
            earlier = _rewind(run, step)
            self.file = (run / "metrics.jsonl").open("a", buffering=1)
            self.trackers += [AccelerateTracker(name, run, earlier) for name in tracker_names]
            self.trackers.append(WandbTracker(config, run, "train", earlier))

    def write(self, row: Row, done: float) -> None:
        """Writes a step's line. Text and pictures go to files of their own."""
        if self.file is None:
            return
        self.check_folder()
        media = {key: value for key, value in row.items() if isinstance(value, str | bytes)}
        numbers = {key: value for key, value in row.items() if key not in media}
        files = {key: _save_media(self.run, key, row["step"], content) for key, content in media.items()}
        self.file.write(strict_json(numbers) + "\n")
        for tracker in self.trackers:
            tracker.log(numbers | files)
        self.display.show(numbers, done)
        for key, text in media.items():
            if isinstance(text, str) and not is_of_ema(key):
                say(f"{key}:\n{text}\n")

    def close(self, status: str) -> None:
        self.display.close()
        for tracker in self.trackers:
            tracker.finish(status)
        if self.file:
            self.file.close()


def parse_row(line: bytes) -> Row | None:
    """Returns a line of metrics.jsonl, unless it is torn."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_lines(file: Path) -> list[bytes]:
    try:
        return file.read_bytes().splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []


def _rewind(run: Path, step: int) -> list[Row]:
    """Drops torn lines and all of the steps that will be run again, and returns the rest."""
    path = run / "metrics.jsonl"
    kept = [(line, row) for line in read_lines(path) if (row := parse_row(line)) and row["step"] <= step]
    with atomic_write(path) as partial:
        partial.write_bytes(b"".join(line + b"\n" for line, _ in kept))
    rows = {row["step"]: row for _, row in kept}
    for its_step, key, file in find_media(run):
        if its_step > step:
            file.unlink()
        elif its_step in rows:
            rows[its_step][key] = file
    return list(rows.values())


def copy_log(parent: Path, run: Path, step: int) -> None:
    """Gives a branch its parent's curve and media. Opening the log then cuts it at the step."""
    (run / "metrics.jsonl").write_bytes(b"\n".join(read_lines(parent / "metrics.jsonl")))
    for its_step, key, file in find_media(parent):
        if its_step <= step:
            _save_media(run, key, its_step, file.read_bytes(), file.suffix)


def _save_media(run: Path, key: str, step: int, content: str | bytes, suffix: str = ".png") -> Path:
    if isinstance(content, str):
        content, suffix = content.encode(errors="backslashreplace"), ".txt"
    names = [quote(name, safe=" ") if name.strip(".") else "%2E" * len(name) for name in key.split("/")]
    file = run.joinpath("media", *names, f"step-{step}{suffix}")
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file) as partial:
        partial.write_bytes(content)
    return file


def find_media(run: Path) -> Iterator[tuple[int, str, Path]]:
    """Gives each file of media/ with its step and its key."""
    for file in sorted((run / "media").rglob("step-*")):
        if found := re.fullmatch(r"step-(\d+)\.(png|txt)", file.name):
            yield int(found[1]), unquote(file.parent.relative_to(run / "media").as_posix()), file


def describe_layout(accelerator: "Accelerator", sharded: bool, shares: list[range], step: int) -> dict[str, Any]:
    """Returns the facts of a launch that its bits depend on, for the header and launches.jsonl."""
    device = accelerator.device
    return {
        "step": step,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "precision": precision_name(accelerator.mixed_precision),
        "world_size": accelerator.num_processes,
        "parallelism": None if accelerator.num_processes == 1 else "FSDP" if sharded else "DDP",
        "threads": torch.get_num_threads(),
        "micro_batches": len(shares),
        "micro_batch_size": max(map(len, shares)),
    }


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
    cache = optional_reader("cache")
    say_table(
        {
            "data cache": cache.describe_cache() if cache else "",
            "examples": ", ".join(sizes),
            "device": f"{device}, {layout['precision']}",
            "processes": f"{layout['world_size']} {layout['parallelism'] or ''}".strip(),
            "gradients": layout.get("gradient_sum", ""),
            "batch": f"{batch_size} in {arithmetic} (processes x micro-batches x most examples)",
            "parameters": f"{params:,}" + (f", beside {frozen:,} frozen pretrained ones" if frozen else ""),
            "run folder": f"{run}" + (f", continuing from step {layout['step']}" if layout["step"] else ""),
        }
    )
