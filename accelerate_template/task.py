"""The one interface between your data, model and loss, and the loop."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from .config import trust
from .config.loading import flat_values
from .config.schema import Config as RunConfig
from .config.schema import Section
from .config.targets import build, resolve
from .data.seeds import Seed, fork_rng, reseed, spawn_seed
from .distributed.agreement import failing_together, require_on_all
from .distributed.fsdp import call_with_whole_weights
from .distributed.group import all_gather_object, current_forward
from .errors import UserError
from .model.exports import export_pretrained, pretrained_part
from .model.frozen import frozen_tensors, plain_state
from .model.large_models import building_model
from .model.metrics import Sums, add_to
from .model.modes import eval_mode
from .model.modules import map_leaves
from .model.optim import build_optimizer
from .model.serialize import pack
from .ranks import get_rank, get_world_size
from .redaction import hide_setting
from .store.folder import AssetsAlone

Item = TypeVar("Item")
Result = TypeVar("Result")


class RunInfo(NamedTuple):
    step: int = 0  # global batches done, so 0 during the first
    done: float = 0.0  # the fraction of training that has passed
    dir: Path | None = None  # the run folder, from the first step on
    is_ema: bool = False  # the weights under evaluation are the average
    metrics: Mapping[str, float] = {}  # of the last step, over its whole batch


class Task(nn.Module):
    """Write `dataset` and `forward`. Everything else has a default."""

    class Config(Section):
        """The keys under `task:`, which arrive as `self.settings`."""

    settings: Any
    run_info = RunInfo()
    depends_on_layout = False  # true for BatchNorm, noise drawn in `forward`, and in-batch negatives
    has_private_text = False  # true if the text of `evaluate` may quote the data, so that no tracker gets it unasked
    prepared_from: tuple[str, ...] = ()  # keys that `prepare` reads, which cannot change under trained weights
    eval_defaults: dict[str, int] = {}  # for eval.batch_size and eval.max_examples, where the config has none

    def __init__(self, config: RunConfig, assets: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.config, self.run_link = config.with_hold_out(config.hold_out), RunLink()
        self.settings = self.Config(**{key: value for key, value in config.task.items() if key != "_target_"})
        # If so, saved weights will replace those of `build_model`.
        self.is_restored = assets is not None and not isinstance(assets, AssetsAlone)
        values = flat_values(config)
        choices = {key: values.get(key) for key in self.prepared_from}
        self.assets: dict[str, Any] = self.prepare() | {"prepared_from": choices} if assets is None else assets
        for key, value in self.assets.get("prepared_from", {}).items():
            if choices.get(key, value) not in (value, hide_setting(key, value)):
                raise UserError(f"{key} is {choices[key]}, but the trained weights need {value}")
        reseed(config.seed % 2**32)  # the same model, whatever `prepare` drew or found in a cache
        with building_model():
            self.model = self.build_model()

    # What you can write.

    def prepare(self) -> dict[str, Any]:
        """Returns what the model needs to know of the data, as JSON: labels, a vocabulary. The run keeps it."""
        return {}

    def build_model(self, **arguments: Any) -> Any:
        """Builds `model:`. Override it to pass arguments from `self.assets`, or to add other modules."""
        model = build("model", self.config.model, **arguments)
        if not isinstance(model, nn.Module):
            raise UserError(f"model._target_: {self.config.model['_target_']} does not give an nn.Module")
        return model

    def dataset(self, split: str) -> Any:
        """Returns the examples of "train" or of a split to evaluate: anything with a length and an index.

        It may also be `Shards` or `Batches`, and for training a `Mixture`, an iterable or `Rollouts`.
        A split that needs only `evaluate` may be None.
        Draw augmentation in `__getitem__` from the global generators. They are seeded for each example.
        """
        raise NotImplementedError

    def epoch_order(self, epoch: int) -> Iterable[int] | None:
        """Returns the indices of one pass over the training data, equally many each time. None shuffles them all."""
        return None

    def example_length(self, example: Any) -> int:
        """For train.micro_batch_tokens: an example's length in tokens, frames or nodes."""
        raise NotImplementedError

    def collate(self, examples: list[Any]) -> Any:
        return default_collate(examples)

    def forward(self, batch: Any) -> dict[str, Any]:
        """Returns the "loss" and other metrics, each a `Mean`. With phases, training passes the phase's name too."""
        raise NotImplementedError

    def count_items(self, batch: Any) -> dict[str, Tensor | int]:
        """If the loss is a dict of terms, returns the count that each will have in this micro-batch."""
        return {}

    def optimizers(self) -> Any:
        """Returns a list, or for phases that take turns {name: optimizer or list}. All follow the schedule."""
        return [build_optimizer(self.config.optim, self.parameters(), self.config.train.decay_all)]

    def before_step(self, done: float) -> None:
        """Runs before each step. Set ramps here, by `done`, the fraction of training that has passed."""

    def after_step(self, done: float) -> None:
        """Runs after each update. Move a target network here."""

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Returns metrics that are not means, text, and pictures. Runs on every process, without gradients.

        If it takes an argument, that is a split's `Collect` values by name.
        """
        return {}

    def after_eval(self, metrics: dict[str, float]) -> None:
        """Runs on every process, with the same numbers. Lower a rate on a plateau here."""

    def predict(self, source: str, output: Path) -> None:
        """Writes the predictions for a file, folder or glob."""
        raise UserError(f"{type(self).__name__} has no `predict` method")

    def export(self, folder: Path) -> None:
        """Adds files to the folder of a finished run. By default a model of transformers goes into pretrained/."""
        if model := pretrained_part(self):
            export_pretrained(model, getattr(self, "tokenizer", None), folder / "pretrained")

    # What you can call.

    def map_shares(
        self, function: Callable[[list[Item]], Iterable[Result]], items: Sequence[Item], uses_frozen_copies: bool = True
    ) -> list[Result]:
        """Has each process call `function` on its share of the items, and gives all results to all. Collective.

        `function` returns a result for each item. It runs without gradients, under autocast and in eval mode.
        Under FSDP each process holds the whole task meanwhile, or all but its frozen copies if it uses none.
        """
        self._require_whole_view("map_shares")
        require_on_all("map_shares", self.run_info.step, len(items))
        share = [items[index] for index in _share_of(len(items))]
        seed = spawn_seed(Seed.SHARE, get_rank())

        def work() -> list[Result]:
            with failing_together(), eval_mode(self), self.run_link.autocast():
                reseed(seed, self.device)
                return _checked_results(function(share), len(share))

        unused = set() if uses_frozen_copies else set(map(id, frozen_tensors(self, of_copies=True).values()))
        self.run_link.is_in_share = True
        try:
            with fork_rng(self.device), torch.no_grad():
                results = call_with_whole_weights(self, work, unused)
        finally:
            self.run_link.is_in_share = False
        on_cpu = map_leaves(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), results)
        return [result for theirs in all_gather_object(on_cpu) for result in theirs]

    def log_metrics(self, **values: float | Tensor) -> None:
        """Logs train/NAME, the mean of the values since the last line. Call it from the training data or a hook."""
        self._require_whole_view("log_metrics")
        for name, value in values.items():
            try:
                add_to(self.run_link.logged, name, float(value), 1)
            except (TypeError, ValueError, RuntimeError):
                raise UserError(f"log_metrics takes one number for each name, but {name} is not one") from None

    def end_run(self) -> None:
        """Ends the run after this step: it is evaluated, saved and finished. All processes must call it alike."""
        self._require_whole_view("end_run")
        self.run_link.wants_to_end = True

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def exported(self) -> nn.Module:
        """What model.safetensors holds: the model alone, unless the task has other weights too."""
        weights: nn.Module = self
        if overrides(self, "get_extra_state"):  # a plain module with the same content leaves that state out
            weights = nn.Module()
            vars(weights).update({name: vars(self)[name] for name in vars(weights)})
        return self.model if all(key.startswith("model.") for key in plain_state(weights)) else weights

    def _require_whole_view(self, method: str) -> None:
        if self.run_link.is_in_share or current_forward.get():
            where = "a share" if self.run_link.is_in_share else "forward"
            raise UserError(
                f"{method} cannot be called in {where}, where each process sees only a part. "
                "Call it from the training data or a hook such as after_step"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Task":
        """A copy, as in an `EMA`, has its own weights, and shares what else the task holds, such as data."""
        memo[id(self)] = twin = copy.copy(self)
        vars(twin).update({name: copy.deepcopy(vars(self)[name], memo) for name in vars(nn.Module())})
        return twin


class RunLink:
    """What a task and its run tell each other, beside `run_info`."""

    def __init__(self) -> None:
        self.half: torch.dtype | None = None  # of autocast
        self.device_type = "cpu"
        self.is_in_share = self.wants_to_end = False
        self.logged: Sums = {}  # since the log's last line
        self.last_metrics: Mapping[str, float] = {}

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device_type, self.half) if self.half else nullcontext()

    def state_dict(self) -> dict[str, Any]:
        return {"wants_to_end": self.wants_to_end, "logged": dict(self.logged), "last_metrics": self.last_metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _checked_results(results: Iterable[Result], count: int) -> list[Result]:
    if not isinstance(results, Iterable):
        raise UserError(f"the function of map_shares must return a list, not a {type(results).__name__}")
    if len(results := list(results)) != count:
        raise UserError(f"the function of map_shares returned {len(results)} results for {count} items")
    pack({"a result of map_shares": results})  # raises if a checkpoint could not hold them
    return results


def _share_of(count: int) -> range:
    rank, world_size = get_rank(), get_world_size()
    size, rest = divmod(count, world_size)
    return range(rank * size + min(rank, rest), (rank + 1) * size + min(rank + 1, rest))


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


def build_task(config: RunConfig, assets: dict[str, Any] | None = None) -> Task:
    """Builds the task that a config names. With a run's `assets`, `prepare` is not called."""
    for key, value in flat_values(config).items():  # such as Gymnasium's "module:Name-v0", which it would import
        module = re.fullmatch(r"([\w.]+):[A-Za-z][\w./-]*", value) if isinstance(value, str) else None
        is_there = module and Path(module[1].partition(".")[0]).is_dir()
        if module and is_there and not (trust.is_vouched_for(value) or trust.may_import(f"{module[1]}._")):
            raise trust.refusal(key, value)
    return resolve("task._target_", config.task["_target_"])(config, assets)
