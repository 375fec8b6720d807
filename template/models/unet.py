"""A small U-Net for images of any size, conditioned on a time and a class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONDITION = 128


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
        self.second = nn.Sequential(nn.SiLU(), last := nn.Conv2d(width, width, 3, padding=1))
        self.modulation = nn.Linear(CONDITION, 2 * width)
        nn.init.zeros_(last.weight)  # so that each block starts as the identity

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition)[..., None, None].chunk(2, 1)
        return x + self.second(self.first(x) * (1 + scale) + shift)


class UNet(nn.Module):
    def __init__(self, channels: int, classes: int, width: int = 32) -> None:
        """It has `width` channels at half the image's side, and twice as many at a quarter."""
        super().__init__()
        if width % 8:
            raise ValueError("width must be a multiple of 8")
        self.time, self.label = nn.Linear(32, CONDITION), nn.Embedding(classes, CONDITION)
        self.condition = nn.Sequential(nn.SiLU(), nn.Linear(CONDITION, CONDITION), nn.SiLU())
        self.enter, self.down = nn.Conv2d(4 * channels, width, 3, padding=1), nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.up, self.leave = nn.Conv2d(2 * width, width, 1), nn.Conv2d(width, 4 * channels, 3, padding=1)
        self.blocks = nn.ModuleList(Block(size) for size in (width, 2 * width, 2 * width, width))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor, time: Tensor, label: Tensor) -> Tensor:
        angles = time[:, None] * 1.35 ** torch.arange(16, device=time.device)
        condition = self.condition(self.time(torch.cat([angles.sin(), angles.cos()], 1)) + self.label(label))
        height, width = image.shape[-2:]
        patches = F.pixel_unshuffle(F.pad(image, (0, width % 2, 0, height % 2)), 2)
        fine = self.blocks[0](self.enter(patches), condition)
        coarse = self.blocks[2](self.blocks[1](self.down(fine), condition), condition)
        fine = self.blocks[3](fine + F.interpolate(self.up(coarse), fine.shape[-2:]), condition)
        return F.pixel_shuffle(self.leave(fine), 2)[..., :height, :width]
