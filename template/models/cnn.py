"""A small convolutional network for images of any size."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class RegionMeans(nn.Module):
    """nn.AdaptiveAvgPool2d, which on Apple's GPUs fails unless the sizes divide, and on CUDA is not repeatable."""

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, x: Tensor) -> Tensor:
        for axis in (-2, -1):
            size = x.shape[axis]
            spans = [(n * size // self.grid, math.ceil((n + 1) * size / self.grid)) for n in range(self.grid)]
            if size != self.grid:
                x = torch.stack([x.narrow(axis, start, end - start).mean(axis) for start, end in spans], axis)
        return x


class CNN(nn.Sequential):
    def __init__(
        self,
        channels: int,
        out_features: int,
        widths: Sequence[int] = (24, 48, 96),
        grid: int = 3,
        batch_norm: bool = False,
    ) -> None:
        """Each width is a stage that halves the image. The last is averaged over `grid` x `grid` regions."""
        layers: list[nn.Module] = []
        for before, width in zip([channels, *widths], widths, strict=False):
            layers += [nn.Conv2d(before, width, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True)]
            layers += [nn.BatchNorm2d(width) if batch_norm else nn.GroupNorm(1, width), nn.GELU()]
        layers += [RegionMeans(grid), nn.Flatten(), nn.Linear(widths[-1] * grid**2, out_features)]
        super().__init__(*layers)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
