"""A compact GPT, tuned to learn much from few steps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GPT(nn.Module):
    def __init__(
        self, vocabulary: int, width: int = 96, depth: int = 3, heads: int = 3, pairs: int = 4096, expansion: int = 4
    ) -> None:
        super().__init__()
        if width % (2 * heads):
            raise ValueError("width must be a multiple of twice the heads")
        self.vocabulary, self.pairs, self.head_width = vocabulary, pairs, width // heads
        # Looking up the token before, and the pair of both, saves attention from learning to do that.
        self.tokens, self.previous = nn.Embedding(vocabulary, width), nn.Embedding(vocabulary + 1, width)
        self.pair = nn.Embedding(pairs, width)
        self.blocks = nn.ModuleList(Block(width, heads, expansion) for _ in range(depth))
        self.output = nn.Linear(width, vocabulary)
        nn.init.normal_(self.tokens.weight, std=0.3)
        for weight in (self.previous.weight, self.pair.weight, self.output.weight):
            nn.init.zeros_(weight)

    def forward(self, tokens: Tensor) -> Tensor:
        before = F.pad(tokens[:, :-1], (1, 0), value=self.vocabulary)
        x = self.tokens(tokens) + self.previous(before) + self.pair((before * self.vocabulary + tokens) % self.pairs)
        rates = 100 ** -torch.linspace(0, 1, self.head_width // 2, device=tokens.device)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None, None] * rates
        rotation = torch.stack([angles.cos(), angles.sin()], -1)
        for block in self.blocks:
            x = block(x, rotation)
        return self.output(norm(x) * 0.4)  # so that the output can share the embeddings' high rate


class Block(nn.Module):
    def __init__(self, width: int, heads: int, expansion: int) -> None:
        super().__init__()
        self.heads = heads
        self.queries_keys, self.values = nn.Linear(width, 2 * width, bias=False), nn.Linear(width, width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up, self.down = (
            nn.Linear(width, expansion * width, bias=False),
            nn.Linear(expansion * width, width, bias=False),
        )
        nn.init.zeros_(self.mix.weight)  # so that each block starts as the identity
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        normed = norm(x)
        both = rotate(norm(self.queries_keys(normed).unflatten(-1, (2 * self.heads, -1))), rotation)
        queries, keys = both.transpose(1, 2).chunk(2, 1)
        values = self.values(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        hidden = self.up(norm(x)).relu_()
        return x + self.down(hidden * hidden)


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])  # on a CPU this is one kernel, and RMSNorm is several


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Applies rotary positions. A complex product is one kernel, but the compiler cannot make code for it."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        (first, second), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
        return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(x)
    turned = torch.view_as_complex(pairs) * torch.view_as_complex(rotation)
    return torch.view_as_real(turned).flatten(-2).type_as(x)
