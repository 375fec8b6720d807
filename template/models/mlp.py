"""A multilayer perceptron."""

from torch import nn


class MLP(nn.Sequential):
    def __init__(self, in_features: int, out_features: int, width: int = 128, depth: int = 2, dropout: float = 0.0):
        if width < 1 or depth < 0:
            raise ValueError("width must be at least 1, and depth at least 0")
        layers: list[nn.Module] = []
        for size in [in_features, *[width] * depth][:depth]:
            layers += [nn.Linear(size, width), nn.GELU(), *([nn.Dropout(dropout)] if dropout else [])]
        super().__init__(*layers, nn.Linear(width if depth else in_features, out_features))
