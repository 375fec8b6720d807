"""A language model's loss without work on padding, and with logits only where there is a loss."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from .examples import Example

MASKED = -100
LOGITS_AT_ONCE = 1 << 24


class Abilities(NamedTuple):
    packs: bool = True  # the model keeps the examples of a row apart, by their positions
    has_linear_head: bool = True


def collate(examples: list[Example]) -> dict[str, Any]:
    """One example after another. The last token of each predicts nothing, and is left out."""
    inputs = [each.tokens[: max(1, np.flatnonzero(each.trained).max(initial=0))] for each in examples]
    targets = [np.append(np.where(each.trained, each.tokens, MASKED)[1:], MASKED) for each in examples]
    flat = np.concatenate([target[: len(own)] for target, own in zip(targets, inputs, strict=True)])
    places = np.flatnonzero(flat != MASKED)
    chosen = places if len(places) else [0]  # FSDP needs a loss that depends on the model
    return {
        "tokens": torch.from_numpy(np.concatenate(inputs)).long(),
        "targets": torch.from_numpy(flat[chosen]).long(),
        "places": np.array(chosen),
        "lengths": [len(own) for own in inputs],
        "count": len(places),
    }


def summed_loss(model: Any, batch: dict[str, Any], abilities: Abilities) -> Tensor:
    tokens, targets = batch["tokens"], batch["targets"]
    inputs, places = _arranged(model, tokens, batch["lengths"], batch["places"], abilities.packs)
    if not abilities.has_linear_head:
        logits = model(**inputs, use_cache=False).logits.flatten(0, 1)[places]
        return F.cross_entropy(logits.float(), targets, reduction="sum")
    head = model.get_output_embeddings()
    with _forward_of(head, lambda hidden: _head_loss(hidden.flatten(0, 1)[places], head, targets).view(1, 1, 1)):
        return model(**inputs, use_cache=False).logits.sum()


@torch.compiler.disable
def _arranged(model: Any, tokens: Tensor, lengths: list[int], places: np.ndarray, packs: bool) -> tuple[Any, Tensor]:
    """The model's inputs as rows, and where `places` are in those."""
    config = model.config.get_text_config()
    counts = [1] if "flash" in str(config._attn_implementation) else range(1, len(lengths) + 1)
    # Attention costs a row its squared width, so a few rows of even width are cheaper than one.
    choices = [
        _spread(lengths, rows)
        for rows in (counts if packs else [len(lengths)])
        if rows < 17 or rows == len(lengths) or rows.bit_count() <= 2
    ]
    rows, width, starts = min(
        choices, key=lambda each: each[0] * each[1] * (6 * getattr(config, "hidden_size", 1) + each[1])
    )
    within = np.concatenate([np.arange(length) for length in lengths])
    slots = np.repeat(starts, lengths) + within
    sources, positions = np.zeros((2, rows * width), np.int64)  # padding is so many examples of one token
    sources[slots], positions[slots] = np.arange(len(slots)), within
    on_device = functools.partial(torch.as_tensor, device=tokens.device)
    inputs = {"input_ids": tokens[on_device(sources)].view(rows, width)}
    if rows < len(lengths):
        inputs["position_ids"] = on_device(positions).view(rows, width)
    else:  # no token attends to the padding after it
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs, on_device(slots[places])


def _spread(lengths: list[int], rows: int) -> tuple[int, int, np.ndarray]:
    """Each example, the longest first, goes to the emptiest row. Returns the rows, their width and each one's start."""
    filled, places = np.zeros(rows, int), np.zeros((2, len(lengths)), int)
    for index in np.argsort(lengths, kind="stable")[::-1]:
        row = filled.argmin()
        places[:, index] = row, filled[row]
        filled[row] += lengths[index]
    return rows, int(filled.max()), places[0] * filled.max() + places[1]


@contextmanager
def _forward_of(module: nn.Module, forward: Any) -> Iterator[None]:
    """Under FSDP a module's weights are whole only inside its own call, so the loss is computed there."""
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


@torch.compiler.disable
def _head_loss(hidden: Tensor, head: Any, targets: Tensor) -> Tensor:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    rows = max(256, LOGITS_AT_ONCE // len(head.weight))
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    reduction = "sum" if dtype.itemsize >= 4 else "none"  # a sum in half precision would have three digits
    bias = None if head.bias is None else head.bias.to(dtype)
    with torch.autocast(device, enabled=False):
        losses = F.linear_cross_entropy(
            hidden.to(dtype), head.weight.to(dtype), targets, linear_bias=bias, reduction=reduction, options=options
        )
    return losses.to(torch.promote_types(dtype, torch.float32)).sum()


@torch.compiler.disable
@torch.no_grad()
def find_abilities(model: Any, like: Tensor) -> Abilities:
    """By trying, as no flag tells: a model with a recurrent layer or a capped head takes the same arguments."""
    if is_tracing(like):  # as under plan.py, where tensors have no values
        return Abilities()
    head, magnified = model.get_output_embeddings(), []

    def magnify(_: Any, __: Any, logits: Tensor) -> Tensor:  # so that a cap shows
        magnified.append(logits * 1024)
        return magnified[-1].clone()

    def run(*first: int) -> Tensor:
        tokens, positions = like.new_tensor([[*first, 5, 6]]), like.new_tensor([[0, 1, 0, 1]])
        return model(input_ids=tokens, position_ids=positions, use_cache=False).logits.float()

    with head.register_forward_hook(magnify):
        logits = run(3, 4)
    is_linear = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
    has_linear_head = is_linear and len(magnified) == 1 and logits.equal(magnified[0].float())
    one, other = run(3, 4)[0, 2:], run(7, 8)[0, 2:]
    torch.clear_autocast_cache()  # whose casts have no gradients
    return Abilities(bool((one - other).abs().max() <= 1e-5 * one.abs().max()), has_linear_head)
