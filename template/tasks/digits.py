"""Your task. As it stands it tells handwritten digits apart: overwrite it with your data, model and loss.

docs/your-task.md has all that a task can do. The settings are in configs/default.yaml.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from accelerate_template import Arrays, Mean, Section, Task, find_files, split_mask, split_source


class Digits(Task):
    class Config(Section):
        """Your own keys under `task:`. They arrive as `self.settings`."""

        smoothing: float = 0.05

    def build_model(self, **arguments: Any) -> Any:
        """Builds `model:` from the config, with what only the task knows. Any nn.Module will do."""
        return super().build_model(in_features=64, out_features=10)

    def dataset(self, split: str) -> Any:
        """Any torch Dataset will do. `Arrays` is the fastest for what fits in memory."""
        files = find_files(split_source(self.config, split))  # of data.path, data.val_path or data.test_path
        table = np.concatenate([np.loadtxt(file, np.float32, delimiter=",", skiprows=1, ndmin=2) for file in files])
        table = table[split_mask(self.config, split, table[:, :-1])]  # without data.val_path, some inputs are held out
        return Arrays(pixels=table[:, :-1] / 8 - 1, label=table[:, -1].astype(np.int64))

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, Mean]:
        """Give each metric for each example. The loop makes them means over the whole batch, on any processes."""
        logits, label = self.model(batch["pixels"]), batch["label"]
        losses = F.cross_entropy(logits, label, reduction="none", label_smoothing=self.settings.smoothing)
        return {"loss": Mean.of(losses), "accuracy": Mean.of(logits.argmax(1) == label)}
