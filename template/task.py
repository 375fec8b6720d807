"""The one interface between your data, model and loss, and the loop."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from . import config as configuration
from .optimizer import build_optimizer
from .utils import UserError
from .utils.instantiation import build, resolve
from .utils.paging import building_model
from .utils.seeds import reseed
from .utils.weights import plain_state


class Mean(NamedTuple):
    """A metric as a sum and a count, so that it adds up over micro-batches and processes."""

    total: Tensor
    count: Tensor | int  # type: ignore[assignment]

    @classmethod
    def of(cls, values: Tensor) -> "Mean":
        """The mean of one value for each example, token or pixel."""
        is_narrow = values.element_size() < 4  # a sum in half precision overflows, or stops growing
        return cls(values.sum(dtype=torch.float32) if is_narrow else values.sum(), values.numel())


class Collect(NamedTuple):
    """A value of `forward` with a row for each example. `evaluate` gets the rows of the whole split."""

    values: Any


class RunInfo(NamedTuple):
    step: int = 0  # global batches done, so 0 during the first
    done: float = 0.0  # the fraction of training that has passed
    dir: Path | None = None  # the run folder, from the first step on
    is_ema: bool = False  # the weights under evaluation are the average


class Task(nn.Module):
    """Write `dataset` and `forward`. Everything else has a default."""

    class Config(configuration.Section):
        """The keys under `task:`, which arrive as `self.settings`."""

    settings: Any
    run_info = RunInfo()
    depends_on_layout = False  # true for dropout, BatchNorm, noise drawn in `forward`, and in-batch negatives
    prepared_from: tuple[str, ...] = ()  # keys that `prepare` reads, which cannot change under trained weights
    eval_defaults: dict[str, int] = {}  # for eval.batch_size and eval.max_examples, where the config has none

    def __init__(self, config: configuration.Config, assets: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.config = config
        self.settings = self.Config(**{key: value for key, value in config.task.items() if key != "_target_"})
        self.is_restored = assets is not None  # if so, saved weights will replace those of `build_model`
        values = configuration.flatten(config.model_dump(mode="json"))
        choices = {key: values.get(key) for key in self.prepared_from}
        self.assets: dict[str, Any] = self.prepare() | {"prepared_from": choices} if assets is None else assets
        for key, value in self.assets.get("prepared_from", {}).items():
            if choices.get(key, value) != value:
                raise UserError(f"{key} is {choices[key]}, but the trained weights need {value}")
        reseed(config.seed % 2**32)  # the same model, whatever `prepare` drew or found in a cache
        with building_model():
            self.model = self.build_model()

    def prepare(self) -> dict[str, Any]:
        """What the model needs to know of the data, as JSON: labels, statistics, a vocabulary. The run keeps it."""
        return {}

    def build_model(self, **arguments: Any) -> Any:
        """Builds `model:`. Override it to pass arguments from `self.assets`, or to add other modules."""
        model = build("model", self.config.model, **arguments)
        if not isinstance(model, nn.Module):
            raise UserError(f"model._target_: {self.config.model['_target_']} does not give an nn.Module")
        return model

    def dataset(self, split: str) -> Any:
        """The examples of "train" or of a split to evaluate: anything with a length and an index.

        Training also takes an iterable, and a split that needs only `evaluate` may be None.
        Draw augmentation in `__getitem__` from the global generators. They are seeded for each example.
        """
        raise NotImplementedError

    def epoch_order(self, epoch: int) -> Iterable[int] | None:
        """The indices of one pass over the training data, equally many each time. None shuffles them all."""
        return None

    def collate(self, examples: list[Any]) -> Any:
        return default_collate(examples)

    def forward(self, batch: Any) -> dict[str, Any]:
        """The "loss" and other metrics, each a `Mean`. With phases, training passes the phase's name too."""
        raise NotImplementedError

    def count_items(self, batch: Any) -> dict[str, Tensor | int]:
        """If the loss is a dict of terms: the count that each will have in this micro-batch."""
        return {}

    def optimizers(self) -> Any:
        """A list, or for phases that take turns {name: optimizer or list}. Each follows the schedule from its rate."""
        return [build_optimizer(self.config.optim, self.parameters(), self.config.train.decay_all)]

    def before_step(self, done: float) -> None:
        """For ramps. `done` is the fraction of training that has passed."""

    def after_step(self, done: float) -> None:
        """Runs after each update. Move a target network here."""

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Metrics that are not means, text, and pictures. Runs on every process, without gradients.

        If it takes an argument, that is a split's `Collect` values by name.
        """
        return {}

    def after_eval(self, metrics: dict[str, float]) -> None:
        """Runs on every process, with the same numbers. Lower a rate on a plateau here."""

    def predict(self, source: str, output: Path) -> None:
        """Writes the predictions for a file, folder or glob."""
        raise UserError(f"{type(self).__name__} has no `predict` method")

    def export(self, folder: Path) -> None:
        """Adds files to the folder of a finished run."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def exported(self) -> nn.Module:
        """What model.safetensors holds: the model alone, unless the task has other weights too."""
        weights = self
        if overrides(self, "get_extra_state"):  # a plain module with the same content leaves that state out
            weights = nn.Module()  # type: ignore[assignment]
            vars(weights).update({name: vars(self)[name] for name in vars(weights)})
        return self.model if all(key.startswith("model.") for key in plain_state(weights)) else weights

    # compat: begin
    def __deepcopy__(self, memo: dict[int, Any]) -> "Task":
        """The copy in an `EMA` has its own weights, and shares what else the task holds, such as data."""
        import copy

        memo[id(self)] = twin = copy.copy(self)
        vars(twin).update({name: copy.deepcopy(vars(self)[name], memo) for name in vars(nn.Module())})
        return twin

    # compat: end


def overrides(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


def build_task(config: configuration.Config, assets: dict[str, Any] | None = None) -> Task:
    return resolve("task", config.task["_target_"])(config, assets)
