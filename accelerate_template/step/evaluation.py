"""Evaluation that counts each example once on any number of ranks."""

import copy
import inspect
import io
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ..console import warn
from ..data.batch import MicroBatch
from ..data.loader import Loader
from ..data.seeds import Seed, derive_seed, reseed
from ..data.workers import Workers
from ..distributed.fsdp import is_fsdp
from ..distributed.group import ForwardPass, all_gather_object, broadcast_tensors, current_forward
from ..distributed.rendezvous import barrier
from ..errors import UserError
from ..model.buffers import Buffers
from ..model.metrics import Collect, Sums, add_to, averages, loss_terms, sums_of, sums_on_host
from ..model.modes import eval_mode
from ..ranks import is_distributed
from ..task import Task, overrides

if TYPE_CHECKING:
    from accelerate import Accelerator

Scores = dict[str, float | str | bytes]  # numbers, text and PNG pictures


class RankResult(NamedTuple):
    """What one rank found in a split."""

    sums: Sums
    gathered: dict[str, list[tuple[float, float, int]]]  # total, count and examples, in each pass that gathers
    rows: dict[str, list[tuple[Sequence[int], Any]]]  # each `Collect`'s values, with their places


class Evaluator:
    """Each split has a loader of its whole data, and then perhaps one of a sample."""

    def __init__(self, task: Task, loaders: dict[str, list[Loader]], accelerator: "Accelerator", seed: int) -> None:
        self.task, self.loaders, self.accelerator, self.seed = task, loaders, accelerator, seed
        self.has_sample = any(len(of_split) > 1 for of_split in loaders.values())
        self.buffers = Buffers(task)
        self.count = 0  # the items that the first split's loss is a mean of
        self.seconds = 0.0
        self.before_batch: Callable[[], None] = lambda: None
        self.needs_gradients = self.collects = self.has_gathered = self._has_warned = False
        self.own_batch_size: int | None = None  # if that is not training's

    def score(self, suffix: str = "", sample: bool = False, most_batches: int | None = None) -> Scores:
        """Scores the task's weights as they are now, under SPLIT + suffix + /NAME. Collective."""
        scores: Scores = {}
        with eval_mode(self.task), self.accelerator.autocast():
            for index, (split, loaders) in enumerate(self.loaders.items()):
                limit = None if self._takes_rows() else most_batches  # a metric may not be defined for a few rows
                sums, rows = self._measure(loaders[-1 if sample else 0], limit) if loaders else ({}, {})
                own: Scores = {**averages(sums)}
                if index == 0 and most_batches is None:
                    items = sum(count for _, count in loss_terms(sums).values())
                    self.count = round(items) if sums else max(map(len, rows.values()), default=0)
                if self._takes_rows():
                    own |= self._call_evaluate(rows)
                elif index == 0 and overrides(self.task, "evaluate"):
                    own |= self._call_evaluate()
                scores |= {f"{split}{suffix}/{name}": value for name, value in own.items()}
        broadcast_tensors(list(self.buffers.current().values()))  # if evaluation has changed any
        return scores

    def dry_run(self, spare: Loader | None = None) -> list[str]:
        """Runs one micro-batch, which gives lazy modules their shapes, and returns the names of its metrics."""
        loader = next((of_split[0] for of_split in self.loaders.values() if of_split), spare)
        if loader is None:
            return []
        try:
            inspect.signature(self.task.forward).bind("batch")
        except TypeError:
            raise UserError("evaluation calls forward(batch) without a phase: give that a default") from None

        if self.task.config.train.micro_batch_size == "auto":  # a whole share may not fit, and nothing could halve yet
            loader = copy.copy(loader)
            loader.settings, loader.workers = loader.settings._replace(micro_batch_size=2, workers=0), Workers(0, False)

        def first_batch() -> list[str]:
            if not (batch := next(loader.load(self.accelerator.device), None)):
                raise UserError(f"the {loader.settings.split} data is empty")
            part = batch.parts[0]
            reseed(derive_seed(self.seed, Seed.DRY_RUN), self.accelerator.device)  # the same new weights on all ranks
            sums, rows, self.has_gathered = self.forward(part)
            self.collects = bool(rows)
            return list(averages(sums))

        with eval_mode(self.task), self.accelerator.autocast(), _keeping_nothing(self.task, first_batch):
            try:
                return first_batch()
            except RuntimeError as error:  # such as from a gradient penalty. Any other fault comes again below
                if isinstance(error, torch.OutOfMemoryError) or is_fsdp(self.task):
                    raise
                self.needs_gradients = True
            return first_batch()

    def forward(self, part: MicroBatch) -> tuple[Sums, dict[str, Any], bool]:
        """Returns a micro-batch's metrics, its `Collect` rows, and whether the task called `gather`."""
        current_forward.set(forward_pass := ForwardPass(part.is_padding))
        try:
            with torch.set_grad_enabled(self.needs_gradients):
                metrics = self.task(part.data)
        finally:
            current_forward.set(None)
        only_collects = (
            isinstance(metrics, dict) and metrics and all(type(item) is Collect for item in metrics.values())
        )
        sums = {} if only_collects else sums_on_host(sums_of(metrics, self.task))
        rows = {
            name: _rows_on_cpu(name, item.values, part) for name, item in metrics.items() if isinstance(item, Collect)
        }
        return (
            {name: (float(total), float(count)) for name, (total, count) in sums.items()},
            rows,
            forward_pass.was_gathered,
        )

    def close(self) -> None:
        for loader in itertools.chain(*self.loaders.values()):
            loader.workers.close()

    def _measure(self, loader: Loader, most_batches: int | None) -> tuple[Sums, dict[str, Any]]:
        own, device = RankResult({}, defaultdict(list), defaultdict(list)), self.accelerator.device
        for index, batch in enumerate(itertools.islice(loader.load(device), most_batches)):
            self.before_batch()
            for part in batch.parts:
                reseed(derive_seed(self.seed, loader.settings.split, index, part.offset), device)
                sums, rows, was_gathered = self.forward(part)
                for name, (total, count) in sums.items():
                    add_to(own.sums, name, *((0.0, 0.0) if part.is_padding else (total, count)))
                    if was_gathered:
                        own.gathered[name].append((total, count, len(part.places or ())))
                for name, values in rows.items() if not part.is_padding else ():
                    own.rows[name].append((part.places or [index << 40 | part.offset] * len(values), values))
            if own.gathered and len(batch.parts) > 1 and not self._has_warned:
                self._has_warned = True
                warn("`gather` sees one micro-batch of each process in evaluation too: set eval.batch_size")
        barrier()
        results = all_gather_object(own)
        names = dict.fromkeys(name for result in results for name in result.rows)
        return _add_up(results), {name: _join_rows(name, results) for name in names}

    def _takes_rows(self) -> bool:
        _, *arguments = inspect.signature(type(self.task).evaluate).parameters.values()
        if not (overrides(self.task, "evaluate") and arguments):
            return False
        return self.collects or (arguments[0].default is arguments[0].empty and arguments[0].name != "args")

    def _call_evaluate(self, *rows: dict[str, Any]) -> Scores:
        reseed(derive_seed(self.seed, Seed.EVALUATE), self.accelerator.device)
        with torch.no_grad():
            values = self.task.evaluate(*rows)
        if not isinstance(values, dict):
            raise UserError(f"{type(self.task).__name__}.evaluate must return a dict, not {type(values).__name__}")
        scores = {name: _as_score(name, value, self.task) for name, value in values.items()}
        barrier()
        return all_gather_object(scores if self.accelerator.is_main_process else {})[0]  # all must agree on the best

    def state_dict(self) -> dict[str, float]:
        return {"count": self.count, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.seconds = state["count"], state["seconds"]


def numbers_of(scores: Scores) -> dict[str, float]:
    return {key: value for key, value in scores.items() if isinstance(value, float)}


@contextmanager
def _keeping_nothing(task: Task, run_again: Callable[[], object]) -> Iterator[None]:
    """`forward` also sees examples that do not count: this dry run's, and those that keep an idle rank in step."""

    def lengths() -> dict[str, int]:
        return {name: len(items) for name, items in vars(task).items() if isinstance(items, list)}

    before, updates = lengths(), _torchmetrics_updates(task)
    yield
    for name, count in _torchmetrics_updates(task).items():
        if count > updates.get(name, 0):
            _refuse_totals(task.get_submodule(name), name)
    grown = {name: length for name, length in lengths().items() if length > before.get(name, length)}
    if is_distributed() and any(all_gather_object(bool(grown))):
        run_again()  # a list that each call fills anew is harmless
        for name in [name for name, length in grown.items() if lengths()[name] > length]:
            raise UserError(f"forward adds to self.{name}, which gets only one process's examples: use Collect")
    for name in grown:
        del vars(task)[name][before[name] :]


def _refuse_totals(metric: Any, name: str) -> None:
    """Its value for one batch is right, as when it is a loss."""
    compute = metric.compute

    def compute_in_forward(*args: Any, **kwargs: Any) -> Any:
        if not current_forward.get():
            raise UserError(
                f"forward updates the metric self.{name}, so it also counts examples that only fill a batch. "
                "Return its inputs as Collect, and update it in `evaluate`"
            )
        return compute(*args, **kwargs)

    vars(metric)["compute"] = compute_in_forward


def _torchmetrics_updates(task: Task) -> dict[str, int]:
    modules: dict[str, Any] = dict(task.named_modules())
    return {name: module.update_count for name, module in modules.items() if hasattr(type(module), "update_count")}


def _add_up(results: list[RankResult]) -> Sums:
    """Sums the ranks' metrics. One that is computed from gathered rows is the same on every rank, and counts once."""
    sums: Sums = {}
    for result in results:
        for name, (total, count) in result.sums.items():
            add_to(sums, name, total, count)
    for name in results[0].gathered:
        passes = [result.gathered[name] for result in results]
        if len(set(map(len, passes))) == 1:
            totals, counts, examples = np.array(passes).transpose(2, 0, 1)  # each by rank and pass
            is_same_on_all = np.allclose(totals, totals[0], 1e-6, 0) and (counts == counts[0]).all()
            if is_same_on_all and (counts != examples).any():
                sums[name] = float(totals[0].sum()), float(counts[0].sum())
    return sums


def _rows_on_cpu(name: str, values: Any, part: MicroBatch) -> Any:
    rows = len(values) if hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0 else 0
    if part.places and rows != len(part.places):
        raise UserError(f"Collect needs a row for each example, but {name} has {rows} for {len(part.places)} examples")
    if not torch.is_tensor(values):
        return values
    is_half = values.dtype in (torch.float16, torch.bfloat16)  # numpy has no bf16
    return values.detach().to("cpu", torch.float32 if is_half else values.dtype, copy=True)


def _join_rows(name: str, results: list[RankResult]) -> Any:
    places, pieces = zip(*(piece for result in results for piece in result.rows[name]), strict=True)
    order = np.argsort(np.concatenate(places), kind="stable")
    if not isinstance(pieces[0], torch.Tensor | np.ndarray):
        return list(map(list(itertools.chain(*pieces)).__getitem__, order))
    if len(shapes := {tuple(piece.shape[1:]) for piece in pieces}) > 1:
        raise UserError(f"the rows of Collect {name} have the shapes {sorted(shapes)[:2]}: pad them, or give a list")
    return (torch.cat(pieces) if torch.is_tensor(pieces[0]) else np.concatenate(pieces))[order]


def _as_score(name: str, value: Any, task: Task) -> float | str | bytes:
    """Returns a value of `evaluate` as a number, text, or the bytes of a PNG file."""
    if isinstance(value, str):
        return value
    png = io.BytesIO()
    if hasattr(value, "savefig"):
        value.savefig(png, format="png")
        if pyplot := sys.modules.get("matplotlib.pyplot"):  # which would keep every figure
            pyplot.close(getattr(value, "figure", value))
        return png.getvalue()
    if getattr(value, "is_animated", False):
        from PIL import ImageSequence

        first, *rest = frames = [frame.convert("RGBA") for frame in ImageSequence.Iterator(value)]
        durations = [frame.info.get("duration", 100) for frame in frames]
        first.save(png, "PNG", save_all=True, append_images=rest, duration=durations)
        return png.getvalue()
    if hasattr(value, "getbands"):  # a PIL image
        fits_png = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (value if fits_png else value.convert("RGB")).save(png, "PNG")
        return png.getvalue()
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"{type(task).__name__}.evaluate: {name} must be one number, text, a PIL image or a matplotlib figure"
        ) from None
