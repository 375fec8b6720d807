"""The one interface between your data, model and loss, and the loop."""

import copy
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from . import config as configuration
from .training.optimizers import build_optimizer
from .utils import UserError
from .utils.instantiation import build, resolve
from .utils.seeds import reseed


class Mean(NamedTuple):
    """A metric as a sum and a count, so that it adds up over micro-batches and processes."""

    total: Tensor
    count: Tensor | int  # type: ignore[assignment]

    @classmethod
    def of(cls, values: Tensor) -> "Mean":
        """The mean of one value for each example, token or pixel."""
        return cls(values.sum(), values.numel())


class Task(nn.Module):
    """Write `dataset` and `forward`. Everything else has a default."""

    class Config(configuration.Section):
        """The keys under `task:`, which arrive as `self.settings`."""

    settings: Any
    depends_on_layout = False  # true for dropout, BatchNorm, noise drawn in `forward`, and in-batch negatives
    prepared_from: tuple[str, ...] = ()  # keys that `prepare` reads, which cannot change under trained weights

    def __init__(self, config: configuration.Config, assets: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.config = config
        self.settings = self.Config(**{key: value for key, value in config.task.items() if key != "_target_"})
        self.is_restored = assets is not None  # if so, saved weights will replace those of `build_model`
        values = configuration.flatten(config.model_dump(mode="json"))
        choices = {key: values[key] for key in self.prepared_from}
        self.assets = self.prepare() | {"prepared_from": choices} if assets is None else assets
        for key, value in self.assets.get("prepared_from", {}).items():
            if choices.get(key, value) != value:
                raise UserError(f"{key} is {choices[key]}, but the trained weights need {value}")
        reseed(config.seed % 2**32)  # the same model, whatever `prepare` drew or found in a cache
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
        """The examples of "train" or "val": anything with a length and an index, or for training a Stream.

        Draw augmentation in `__getitem__` from the global generators. They are seeded for each example.
        """
        raise NotImplementedError

    def collate(self, examples: list[Any]) -> Any:
        return default_collate(examples)

    def forward(self, batch: Any) -> dict[str, Mean]:
        """The "loss" and other metrics, under the same names for every batch."""
        raise NotImplementedError

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """All follow one schedule, each from its own peak rate."""
        return [build_optimizer(self.config.optim, self.parameters())]

    def before_step(self, done: float) -> None:
        """For ramps. `done` is the fraction of training that has passed."""

    def after_step(self, done: float) -> None:
        """Runs after each update. Move a target network here."""

    def evaluate(self) -> dict[str, float | str]:
        """Metrics that are not means, and text to print. Runs on every process, without gradients."""
        return {}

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
        return self.model if all(key.startswith("model.") for key in self.state_dict()) else self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The EMA's copy has its own weights, and shares what else the task holds, such as data."""
        memo[id(self)] = twin = copy.copy(self)
        vars(twin).update({name: copy.deepcopy(vars(self)[name], memo) for name in vars(nn.Module())})
        return twin


def build_task(config: configuration.Config, assets: dict[str, Any] | None = None) -> Task:
    return resolve("task", config.task["_target_"])(config, assets)
