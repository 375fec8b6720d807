"""BYOL (Grill et al., 2020): one view of an image predicts what a slowly moving target network makes of another."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ..utils import EMA, FreezeParameters
from accelerate_template import Mean, Section, Task
from accelerate_template.readers import images


class Views:
    """An image, and the dice for its two views, which are then cut in one batch on the device."""

    def __init__(self, pixels: np.ndarray, rows: np.ndarray) -> None:
        self.pixels, self.rows = pixels, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.pixels[self.rows[index]]), torch.rand(2, 7)


def view(pixels: Tensor, dice: Tensor, smallest: float) -> Tensor:
    """A random crop, mirror, brightness and gamma."""
    sides = smallest + (1 - smallest) * dice[:, :2]
    zoom = torch.diag_embed(torch.stack([sides[:, 0] * torch.where(dice[:, 2] < 0.5, -1, 1), sides[:, 1]], 1))
    crop = torch.cat([zoom, ((2 * dice[:, 3:5] - 1) * (1 - sides))[..., None]], 2)
    grid = F.affine_grid(crop, list(pixels.shape), align_corners=False)
    cut = F.grid_sample(pixels / 255, grid.float(), padding_mode="border", align_corners=False)
    brightness, gamma = (0.6 + 0.8 * dice[:, 5:, None, None, None]).unbind(1)
    return (cut**gamma * brightness).clamp(0, 1) * 2 - 1


def head(before: int, hidden: int, after: int) -> nn.Module:
    return nn.Sequential(nn.Linear(before, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, after))


class ByolTask(Task):
    class Config(Section):
        size: int | None = Field(None, ge=1, description="The side that images are scaled to. Unset: theirs, up to 64.")
        features: int = Field(256, ge=1, description="The encoder's outputs.")
        smallest_crop: float = Field(0.6, gt=0, le=1, description="As a share of the side.")
        target_decay: float = Field(0.98, ge=0, le=1, description="The target's first decay; it rises to 1.")
        probe_examples: int = Field(10_000, ge=2, description="Labelled training images for the linear probe.")

    depends_on_layout = True  # BatchNorm
    prepared_from = ("task.size",)

    def prepare(self) -> dict[str, Any]:
        return images.survey(self.config, self.settings.size)

    def build_model(self, **arguments: Any) -> Any:
        features = self.settings.features
        encoder = super().build_model(channels=self.assets["channels"], out_features=features)
        online = nn.Sequential(encoder, head(features, 512, 64))
        self.predictor = head(64, 512, 64)
        self.target = EMA(online, self.settings.target_decay, "cosine")
        return online

    def dataset(self, split: str) -> Views:
        pixels, _, rows = images.load_split(self.config, split, self.assets, needs_labels=False)
        return Views(pixels, rows)

    def forward(self, batch: list[Tensor]) -> dict[str, Mean]:
        pixels, dice = batch
        views = torch.cat([view(pixels, draws, self.settings.smallest_crop) for draws in dice.unbind(1)])
        guesses, targets = self.predictor(self.model(views)), self.target(views).roll(len(pixels), 0)
        return {"loss": Mean.of((2 - 2 * F.cosine_similarity(guesses.float(), targets.float())).view(2, -1).mean(0))}

    def after_step(self, done: float) -> None:
        self.target.update(done)

    def evaluate(self) -> dict[str, float | str]:
        """The accuracy of logistic regression on the encoder's features."""
        with torch.enable_grad(), FreezeParameters(self.parameters()), torch.autocast(self.device.type, enabled=False):
            known, labels = self._features("train", self.settings.probe_examples)
            mean, spread = known.mean(0), known.std(0) + 1e-6
            probe = nn.Linear(known.shape[1], len(self.assets["classes"]), device=self.device)
            optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=200, line_search_fn="strong_wolfe")

            def loss() -> Tensor:
                optimizer.zero_grad()
                value = F.cross_entropy(probe((known - mean) / spread), labels) + 1e-4 * probe.weight.square().sum()
                value.backward()
                return value

            optimizer.step(loss)
        unknown, truth = self._features("val", None)
        return {"probe_accuracy": (probe((unknown - mean) / spread).argmax(1) == truth).float().mean().item()}

    def _features(self, split: str, limit: int | None) -> tuple[Tensor, Tensor]:
        pixels, classes, rows = images.load_split(self.config, split, self.assets)
        rows = np.random.permutation(rows)[:limit]
        batches = (
            torch.tensor(pixels[some], device=self.device) for some in np.array_split(rows, 1 + len(rows) // 256)
        )
        features = torch.cat([self.model[0](batch / 127.5 - 1).float() for batch in batches])
        return features, torch.tensor(classes[rows], device=self.device)
