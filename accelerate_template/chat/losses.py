"""A language model's loss and log-probabilities, with logits only where there is a loss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.utils.import_utils import is_tracing

from .examples import Example
from .packing import model_inputs

MASKED = -100
LOGITS_AT_ONCE = 1 << 24


class Abilities(NamedTuple):
    packs: bool = True  # the model keeps the examples of a row apart, by their positions
    has_linear_head: bool = True


def collate(examples: Sequence[Example]) -> dict[str, Any]:
    """Puts one example after another. The last token of each predicts nothing, and is left out."""
    inputs, targets = [], []
    for tokens, trained, _ in examples:
        length = max(1, np.flatnonzero(trained).max(initial=0))
        inputs.append(tokens[:length])
        targets.append(np.append(np.where(trained, tokens, MASKED)[1:], MASKED)[:length])
    flat = np.concatenate(targets)
    places = np.flatnonzero(flat != MASKED)
    chosen = places if len(places) else [0]  # FSDP needs a loss that depends on the model
    return {
        "tokens": torch.from_numpy(np.concatenate(inputs)).long(),
        "targets": torch.from_numpy(flat[chosen]).long(),
        "places": np.array(chosen),
        "lengths": list(map(len, inputs)),
        "counts": [int((own != MASKED).sum()) for own in targets],  # of each example's tokens with a loss
        "count": len(places),
    }


def summed_loss(model: Any, batch: dict[str, Any], abilities: Abilities) -> Tensor:
    """Returns the cross-entropy, summed over the tokens that have a loss."""
    if not (abilities.has_linear_head and hasattr(nn, "LinearCrossEntropyOptions")):  # which came with torch 2.13
        return -log_probs(model, batch, abilities).sum()
    return _at_the_head(model, batch, abilities, _fused_loss).sum()


def log_probs(model: Any, batch: dict[str, Any], abilities: Abilities, temperature: float = 1.0) -> Tensor:
    """Returns that of each token with a loss, one example after another, in fp32."""

    def at_the_head(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
        # Autocast would cast a frozen head anew for each chunk. The gradients of a trained one must add up in fp32.
        weight = head.weight if head.weight.requires_grad else head.weight.to(_compute_dtype(head))
        return _chunked_log_probs(hidden, lambda rows: F.linear(rows, weight, head.bias), targets, temperature)

    if abilities.has_linear_head:
        return _at_the_head(model, batch, abilities, at_the_head)[: batch["count"]]
    inputs, places = _inputs(model, batch, abilities)
    logits = model(**inputs, use_cache=False).logits.flatten(0, 1)[places]
    return _chunked_log_probs(logits, lambda rows: rows, batch["targets"], temperature)[: batch["count"]]


def _inputs(model: Any, batch: dict[str, Any], abilities: Abilities) -> tuple[dict[str, Any], Tensor]:
    config = model.config.get_text_config()
    return model_inputs(config, batch["tokens"], batch["lengths"], batch["places"], abilities.packs)


def _at_the_head(
    model: Any, batch: dict[str, Any], abilities: Abilities, compute: Callable[[Tensor, Any, Tensor], Tensor]
) -> Tensor:
    """Runs the model with `compute(hidden, head, targets)` in place of its head."""
    (inputs, places), head = _inputs(model, batch, abilities), model.get_output_embeddings()
    with _forward_of(head, lambda hidden: compute(hidden.flatten(0, 1)[places], head, batch["targets"]).view(1, -1, 1)):
        return model(**inputs, use_cache=False).logits.flatten()


@contextmanager
def _forward_of(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Under FSDP a module's weights are whole only inside its own call, so the loss is computed there."""
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


@torch.compiler.disable
def _chunked_log_probs(
    inputs: Tensor, to_logits: Callable[[Tensor], Tensor], targets: Tensor, temperature: float
) -> Tensor:
    """Where the logits would be large, each chunk's are made again in the backward pass instead of kept."""

    def of_chunk(rows: Tensor, own_targets: Tensor) -> Tensor:
        logits = to_logits(rows)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return -F.cross_entropy(logits if temperature == 1 else logits / temperature, own_targets, reduction="none")

    size = _rows_at_once(vocabulary=to_logits(inputs[:0]).shape[1])
    if len(inputs) <= size:
        return of_chunk(inputs, targets)
    chunks = zip(inputs.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


@torch.compiler.disable
def _fused_loss(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    device, dtype = hidden.device.type, _compute_dtype(head)
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=_rows_at_once(len(head.weight)), chunking_method=None)
    reduction = "sum" if dtype.itemsize >= 4 else "none"  # a sum in half precision would have three digits
    bias = None if head.bias is None else head.bias.to(dtype)
    with torch.autocast(device, enabled=False):
        losses = F.linear_cross_entropy(
            hidden.to(dtype), head.weight.to(dtype), targets, linear_bias=bias, reduction=reduction, options=options
        )
    return losses.to(torch.promote_types(dtype, torch.float32)).sum()


def _compute_dtype(head: nn.Linear) -> torch.dtype:
    device = head.weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype


def _rows_at_once(vocabulary: int) -> int:
    return max(256, LOGITS_AT_ONCE // vocabulary)


@torch.compiler.disable
@torch.no_grad()
def find_abilities(model: Any, like: Tensor) -> Abilities:
    """Finds them by trying, as no flag tells: a model with a recurrent layer or a capped head takes the same inputs."""
    if is_tracing(like):  # as under plan.py, where tensors have no values
        return Abilities()
    head, magnified = model.get_output_embeddings(), []

    def magnify(_head: nn.Module, _inputs: object, logits: Tensor) -> Tensor:  # so that a cap shows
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
