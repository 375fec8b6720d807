"""Evaluation that counts each example once, on any number of processes."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator

from ..data.loader import Loader, Part
from ..task import Collect, Task, overrides
from ..utils import GlobalTimer, UserError, warn
from ..utils.gathering import micro_batch
from ..utils.processes import from_each_process, to_host
from ..utils.rendezvous import wait_for_all
from ..utils.seeds import derive_seed, reseed
from .modes import eval_mode
from .replicas import Buffers, take_from_main
from .results import Sums, add_to, as_result, averages, means_of, terms_of

Results = dict[str, float | str | bytes]  # numbers, text and pictures


class Share(NamedTuple):
    """What one process found in a split."""

    sums: Sums
    gathered: dict[str, list[tuple[float, float, int]]]  # total, count and examples, in each pass that gathers
    rows: dict[str, list[tuple[int, Any]]]  # each `Collect`'s values, with their first place


class Evaluator:
    def __init__(self, task: Task, loaders: dict[str, list[Loader]], accelerator: Accelerator, seed: int) -> None:
        """Each split has its whole data, and then perhaps a sample of it."""
        self.task, self.loaders, self.accelerator, self.seed = task, loaders, accelerator, seed
        self.has_sample = any(len(each) > 1 for each in loaders.values())
        self.buffers, self.timer = Buffers(task), GlobalTimer()
        self.count = 0  # the items that the first split's loss is a mean of
        self.needs_gradients = self.collects = self.has_warned = False

    def __call__(self, suffix: str = "", sample: bool = False, most_batches: int | None = None) -> Results:
        """The results of the task's weights as they are now, under SPLIT + suffix + /NAME."""
        take_from_main(list(self.buffers.current().values()))
        results: Results = {}
        with eval_mode(self.task), self.accelerator.autocast():
            for index, (split, loaders) in enumerate(self.loaders.items()):
                limit = None if self._takes_rows() else most_batches  # a metric may not be defined for a few rows
                sums, collected = self._measure(loaders[-1 if sample else 0], limit) if loaders else ({}, {})
                own: Results = {**averages(sums)}
                if index == 0 and most_batches is None:
                    self.count = round(sum(count for _, count in terms_of(sums).values()))
                if self._takes_rows():
                    own |= self._evaluate(collected)
                elif index == 0 and overrides(self.task, "evaluate"):
                    own |= self._evaluate()
                results |= {f"{split}{suffix}/{name}": value for name, value in own.items()}
        return results

    def try_out(self, spare: Loader | None = None) -> list[str]:
        """Runs one micro-batch, which gives lazy modules their shapes, and returns the names of its metrics."""
        loader = next((each[0] for each in self.loaders.values() if each), spare)
        if loader is None:
            return []
        try:
            inspect.signature(self.task.forward).bind("batch")
        except TypeError:
            raise UserError("evaluation calls forward(batch) without a phase: give that a default") from None

        def first() -> Sums:
            part = next(loader.load(self.accelerator.device)).parts[0]
            reseed(derive_seed(self.seed, "try-out"), self.accelerator.device)  # the same new weights on all processes
            means, rows = self._forward(part)
            self.collects = bool(rows)
            micro_batch.begin()
            return means

        with eval_mode(self.task), self.accelerator.autocast(), _taking_back_appends(self.task):
            try:
                return list(averages(first()))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # such as from a gradient penalty. Any other fault comes again below
                if hasattr(self.task, "reshard"):  # FSDP, which could not go on
                    raise
                self.needs_gradients = True
            return list(averages(first()))

    def _forward(self, part: Part) -> tuple[Sums, dict[str, Any]]:
        micro_batch.begin(part.is_filler)
        with torch.set_grad_enabled(self.needs_gradients):
            metrics = self.task(part.data)
        means = means_of(metrics, self.task)
        numbers = iter(to_host([number for mean in means.values() for number in mean]))
        rows = {name: _on_cpu(name, each.values, part) for name, each in metrics.items() if isinstance(each, Collect)}
        return {name: (float(next(numbers)), float(next(numbers))) for name in means}, rows

    def _measure(self, loader: Loader, most_batches: int | None) -> tuple[Sums, dict[str, Any]]:
        own, device = Share({}, defaultdict(list), defaultdict(list)), self.accelerator.device
        for index, batch in enumerate(itertools.islice(loader.load(device), most_batches)):
            reseed(derive_seed(self.seed, loader.settings.split, index, self.accelerator.process_index), device)
            for part in batch.parts:
                means, rows = self._forward(part)
                for name, mean in means.items():
                    add_to(own.sums, name, *((0.0, 0.0) if part.is_filler else mean))
                    if micro_batch.was_gathered:
                        own.gathered[name].append((*mean, len(part.places)))
                for name, values in rows.items() if not part.is_filler else ():
                    own.rows[name].append((part.places[0], values))
            if own.gathered and len(batch.parts) > 1 and not self.has_warned:
                self.has_warned = True
                warn("`gather` sees one micro-batch of each process in evaluation too: set eval.batch_size")
        micro_batch.begin()
        wait_for_all()
        shares = from_each_process(own)
        names = dict.fromkeys(name for share in shares for name in share.rows)
        return _total(shares), {name: _joined(name, shares) for name in names}

    def _takes_rows(self) -> bool:
        _, *arguments = inspect.signature(type(self.task).evaluate).parameters.values()
        if not (overrides(self.task, "evaluate") and arguments):
            return False
        return self.collects or (arguments[0].default is arguments[0].empty and arguments[0].name != "args")

    def _evaluate(self, *collected: dict[str, Any]) -> Results:
        reseed(derive_seed(self.seed, "evaluate"), self.accelerator.device)
        with torch.no_grad():
            values = self.task.evaluate(*collected)
        if not isinstance(values, dict):
            raise UserError(f"{type(self.task).__name__}.evaluate must return a dict, not {type(values).__name__}")
        results = {name: as_result(name, value, self.task) for name, value in values.items()}
        wait_for_all()
        return from_each_process(results if self.accelerator.is_main_process else {})[0]  # all must agree on the best

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, **self.timer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.timer.load_state_dict(state)


@contextmanager
def _taking_back_appends(task: Task) -> Iterator[None]:
    lists = {name: (each, len(each)) for name, each in vars(task).items() if isinstance(each, list)}
    yield
    for name, (each, length) in lists.items():
        if len(each) > length:
            del each[length:]
            warn(f"forward adds to self.{name}, which gets only one process's examples: for a whole split, use Collect")


def _total(shares: list[Share]) -> Sums:
    """A metric of gathered rows is the same on every process, and counts once."""
    sums: Sums = {}
    for share in shares:
        for name, pair in share.sums.items():
            add_to(sums, name, *pair)
    for name in shares[0].gathered:
        passes = [share.gathered[name] for share in shares]
        if len(set(map(len, passes))) == 1:
            totals, counts, examples = np.array(passes).transpose(2, 0, 1)  # each by process and pass
            if np.allclose(totals, totals[0], 1e-6, 0) and (counts == counts[0]).all() and (counts != examples).any():
                sums[name] = float(totals[0].sum()), float(counts[0].sum())
    return sums


def _on_cpu(name: str, values: Any, part: Part) -> Any:
    rows = len(values) if hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0 else 0
    if rows != len(part.places):
        raise UserError(f"Collect needs a row for each example, but {name} has {rows} for {len(part.places)} examples")
    if not torch.is_tensor(values):
        return values
    is_half = values.dtype in (torch.float16, torch.bfloat16)  # numpy has no bf16
    return values.detach().to("cpu", torch.float32 if is_half else values.dtype, copy=True)


def _joined(name: str, shares: list[Share]) -> Any:
    placed = sorted((each for share in shares for each in share.rows[name]), key=lambda each: each[0])
    pieces = [values for _, values in placed]
    if not isinstance(pieces[0], torch.Tensor | np.ndarray):
        return list(itertools.chain(*pieces))
    if len(shapes := {tuple(piece.shape[1:]) for piece in pieces}) > 1:
        raise UserError(f"the rows of Collect {name} have the shapes {sorted(shapes)[:2]}: pad them, or give a list")
    return torch.cat(pieces) if torch.is_tensor(pieces[0]) else np.concatenate(pieces)
