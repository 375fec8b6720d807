"""Flow matching (Lipman et al., 2023): learns the velocity that carries noise to a picture of a given class."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from accelerate_template import Mean, Section, Task
from accelerate_template.readers import images

MOST_ROWS = 16  # of the grid of samples


class Noised:
    """The loop seeds each example, so its noise is the same on any processes, and in every evaluation."""

    def __init__(self, pixels: np.ndarray, classes: np.ndarray, rows: np.ndarray) -> None:
        self.pixels, self.classes, self.rows = pixels, classes, rows[classes[rows] >= 0]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int, Tensor, Tensor]:
        picture = torch.tensor(self.pixels[self.rows[index]]) / 127.5 - 1
        return picture, int(self.classes[self.rows[index]]), torch.randn_like(picture), torch.rand(())


class FlowTask(Task):
    class Config(Section):
        size: int | None = Field(None, ge=1, description="The side that images are scaled to. Unset: theirs, up to 64.")
        samples: int = Field(10, ge=1, description="Of each class, in the grid that an evaluation draws.")
        sampling_steps: int = Field(20, ge=1, description="Euler steps from noise to a picture.")

    prepared_from = ("task.size",)

    def prepare(self) -> dict[str, Any]:
        return images.survey(self.config, self.settings.size)

    def build_model(self, **arguments: Any) -> Any:
        return super().build_model(channels=self.assets["channels"], classes=len(self.assets["classes"]))

    def dataset(self, split: str) -> Noised:
        return Noised(*images.load_split(self.config, split, self.assets))

    def forward(self, batch: list[Tensor]) -> dict[str, Mean]:
        picture, label, noise, time = batch
        between = noise.lerp(picture, time[:, None, None, None])
        return {"loss": Mean.of((self.model(between, time, label).float() - (picture - noise)).square())}

    @torch.no_grad()
    def sample(self, labels: Tensor) -> Tensor:
        """A picture of each class number, as bytes."""
        size, steps = self.assets["size"], self.settings.sampling_steps
        x = torch.randn(len(labels), self.assets["channels"], size, size, device=self.device)
        for step in range(steps):
            x += self.model(x, x.new_full([len(x)], step / steps), labels.to(self.device)) / steps
        return ((x + 1) * 127.5).round().clamp(0, 255).byte().cpu()

    def evaluate(self) -> dict[str, Any]:
        """A row for each class. The loop calls this for the model and for its EMA, under the same seed."""
        rows, columns = min(len(self.assets["classes"]), MOST_ROWS), self.settings.samples
        pictures = self.sample(torch.arange(rows).repeat_interleave(columns)).unflatten(0, (rows, columns))
        grid = pictures.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)  # rows x height, columns x width, channels
        return {"samples": Image.fromarray(grid.squeeze(-1).numpy())}
