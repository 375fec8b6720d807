"""Image classification, from one folder for each class."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field

from ..utils import LerpTensor
from accelerate_template import Mean, Section, Task, UserError, note, say_table, write_rows
from accelerate_template.readers import images


class Augmented:
    """The loop seeds `random` for each example, so augmentation is the same after a resume, and on any processes."""

    def __init__(self, pixels: np.ndarray, classes: np.ndarray, rows: np.ndarray, shift: float, flip: bool) -> None:
        self.pixels, self.classes, self.rows = pixels, classes, rows
        self.shift, self.flip = round(shift * pixels.shape[-1]), flip

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.pixels[self.rows[index]]
        down, right = (np.arange(image.shape[-1]) + random.randint(-self.shift, self.shift) for _ in range(2))
        right = right[::-1] if self.flip and random.random() < 0.5 else right
        return torch.from_numpy(image.take(down, 1, mode="clip").take(right, 2, mode="clip")), int(
            self.classes[self.rows[index]]
        )

    def identities(self) -> Iterator[bytes]:
        return (self.pixels[row].tobytes() for row in self.rows)


class ImageTask(Task):
    class Config(Section):
        size: int | None = Field(None, ge=1, description="The side that images are scaled to. Unset: theirs, up to 64.")
        shift: float = Field(0.04, ge=0, le=1, description="Shift images by up to this share of their side.")
        flip: bool = Field(False, description="Mirror half of the images.")
        smoothing: float = Field(0.1, ge=0, lt=1, description="Label smoothing at the start; it falls to 0.")

    prepared_from = ("task.size",)

    def prepare(self) -> dict[str, Any]:
        assets = images.survey(self.config, self.settings.size)
        if len(assets["classes"]) < 2:
            raise UserError(f"{self.config.data.path} needs one folder for each class, but has {assets['classes']}")
        classes, shape = assets["classes"], "{channels} x {size} x {size} pixels".format(**assets)
        say_table(
            {"pictures": shape, "classes": ", ".join(classes[:10]) + f", of {len(classes):,}" * (len(classes) > 10)}
        )
        return assets

    def build_model(self, **arguments: Any) -> Any:
        self.smoothing = LerpTensor(self.settings.smoothing, 0, 0.01)  # a float would make torch.compile recompile
        return super().build_model(channels=self.assets["channels"], out_features=len(self.assets["classes"]))

    def dataset(self, split: str) -> Augmented:
        pixels, classes, rows = images.load_split(self.config, split, self.assets)
        if unseen := (classes[rows] < 0).sum():
            note(f"{unseen} images count as wrong, since training never saw their label")
        training = split == "train"
        return Augmented(pixels, classes, rows, self.settings.shift * training, self.settings.flip and training)

    def before_step(self, done: float) -> None:
        self.smoothing(done)

    def forward(self, batch: list[torch.Tensor]) -> dict[str, Mean]:
        pixels, classes = batch
        scores = self._scores(pixels)
        loss = F.nll_loss(scores, classes, ignore_index=-1, reduction="sum")
        if self.training:
            loss = loss + self.smoothing.tensor * (-scores.mean(1).sum() - loss)
        return {"loss": Mean(loss, (classes >= 0).sum()), "accuracy": Mean.of(scores.argmax(1) == classes)}

    def _scores(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels / 127.5 - 1).float().log_softmax(1)

    def predict(self, source: str, output: Path) -> None:
        pixels, _, names = images.load_images(source, None, self.assets)
        size = self.config.train.batch_size
        batches = (
            torch.tensor(pixels[start : start + size], device=self.device) for start in range(0, len(names), size)
        )
        found = [self.assets["classes"][index] for batch in batches for index in self._scores(batch).argmax(1).tolist()]
        write_rows(output, [("file", "prediction"), *zip(names, found, strict=True)])
