"""Text as tokens, by characters or with a Hub tokenizer, and tokens as windows to predict."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..console import progress_bar
from ..data.datasets import Batched
from ..errors import UserError
from .cache import cached, remark
from .formats import reading
from .records import Source

PADDING = -100
PIECE = 1 << 20  # characters that are tokenised at once


class Tokenizer:
    """From assets that hold `characters`, where token 0 is any other character, or a Hub `tokenizer`."""

    def __init__(self, assets: dict[str, Any]) -> None:
        self.assets, self.hub, self.has_met_unknown = assets, None, False
        self.characters = "\ufffd" + assets.get("characters", "")
        if "tokenizer" in assets:
            import tokenizers

            self.hub = tokenizers.Tokenizer.from_str(assets["tokenizer"])
            self.hub.no_truncation()
        self.size = self.hub.get_vocab_size() if self.hub else len(self.characters)

    def encode(self, text: str) -> np.ndarray:
        if self.hub:
            return np.array(self.hub.encode(text, add_special_tokens=False).ids, np.int32)
        known, points = (
            np.frombuffer(letters.encode("utf-32-le"), np.uint32) for letters in (self.characters[1:], text)
        )
        places = np.searchsorted(known, points).clip(max=len(known) - 1)
        tokens = np.where(known[places] == points, places + 1, 0).astype(np.int32)
        if not (self.has_met_unknown or tokens.all()):
            self.has_met_unknown = True
            remark(f"characters that the vocabulary lacks, such as {text[tokens.argmin()]!r}, all become one token")
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return self.hub.decode(tokens) if self.hub else "".join(self.characters[token] for token in tokens)


def hub_tokenizer(name: str) -> dict[str, Any]:
    with reading(f"the tokenizer {name}"):
        from transformers import AutoTokenizer

        return {"tokenizer": AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str()}


def characters_in(pieces: Iterable[str]) -> dict[str, Any]:
    if not (found := {character for piece in pieces for character in set(piece)}):
        raise UserError("the training text is empty")
    return {"characters": "".join(sorted(found))}


def join(texts: Iterable[Any], are_lines: bool) -> str:
    """Lines of a text file bring their own ends. Documents get one."""
    return "".join(f"{text or ''}" + "\n" * (not are_lines) for text in texts)


def pieces(path: str, column: str) -> Iterator[str]:
    """The whole text, in pieces that end after 2,000 records or before a space."""
    source = Source(path, [column], with_totals=True)
    texts = (join([record.text(column)], source.kind == "text") for record in progress_bar(source, f"reading {path}"))
    held: list[str] = []
    size = 0
    for number, text in enumerate(itertools.chain.from_iterable(map(_cut, texts)), 1):
        held.append(text)
        size += len(text)
        if number % 2000 == 0 or size > PIECE:
            yield "".join(held)
            held, size = [], 0
    yield "".join(held)


def _cut(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > PIECE:
        end = max(text.rfind(" ", start + 1, start + PIECE), 0) or start + PIECE
        yield text[start:end]
        start = end
    yield text[start:]


def load_tokens(path: str, column: str, tokenizer: Tokenizer) -> np.ndarray:
    def fill(folder: Path) -> int:
        with (folder / "tokens").open("wb") as file:
            return sum(file.write(tokenizer.encode(piece).tobytes()) for piece in pieces(path, column))

    folder, size = cached([Source(path, [column]).key, tokenizer.assets], fill)
    return np.asarray(np.memmap(folder / "tokens", np.int32, "r")) if size else np.zeros(0, np.int32)


def python_manual() -> str:
    """The data for when data.path is null."""
    from pydoc_data.topics import topics

    text = "\n".join(topics.values())
    return str(cached(text, lambda folder: (folder / "manual.txt").write_text(text, "utf-8"))[0] / "manual.txt")


class Windows(Batched):
    """A window starts at every `stride` tokens. With `stride == length`, each token but the first is a target once."""

    def __init__(self, tokens: np.ndarray, length: int, stride: int) -> None:
        self.tokens, self.offsets, self.stride = tokens, np.arange(length + 1), stride

    def __len__(self) -> int:
        return math.ceil(max(len(self.tokens) - 1, 0) / self.stride)

    def __getitem__(self, index: Any) -> tuple[torch.Tensor, torch.Tensor]:
        places = np.asarray(index)[..., None] * self.stride + self.offsets
        window = self.tokens.take(places, mode="clip").astype(np.int64)
        targets = np.where(places < len(self.tokens), window, PADDING)[..., 1:]
        return torch.from_numpy(window[..., :-1]), torch.from_numpy(targets)
