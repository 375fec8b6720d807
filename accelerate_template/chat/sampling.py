"""Samples completions in batches. A prompt is computed once however often it occurs, and a finished row is dropped.

Each completion draws from a generator of its own, so it does not depend on what else is in its batch. That makes
sampling in fp32 the same on any number of processes, which transformers' `generate` cannot be.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from ..distributed.devices import attention_for_sampling
from ..errors import UserError


class Request(NamedTuple):
    prompt: Sequence[int]
    seed: int | None = None  # without one, the answer is the greedy one


class Completion(NamedTuple):
    tokens: list[int]  # with the end mark, if it came to one
    log_probs: list[float]


@torch.no_grad()
@attention_for_sampling()
def sample(
    model: Any, requests: Sequence[Request], max_new_tokens: int, ends: Collection[int], temperature: float = 1.0
) -> list[Completion]:
    """Returns a completion for each request, from one batch."""
    device = model.get_input_embeddings().weight.device
    prompts = list(dict.fromkeys(tuple(request.prompt) for request in requests))
    tokens, mask = pad_left(prompts, device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(input_ids=tokens, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1)
    cache_name = next((name for name, value in output.items() if isinstance(value, Cache)), None)  # it varies
    if cache_name is None or not hasattr(model.config.get_text_config(), "num_attention_heads"):
        raise UserError(f"sampling needs attention with a key-value cache, which {model.config.model_type} lacks")
    cache = output[cache_name]

    completions = [Completion([], []) for _ in requests]
    generators = [None if request.seed is None else _generator(request.seed, device) for request in requests]
    active = list(range(len(requests)))
    rows = torch.tensor([prompts.index(tuple(request.prompt)) for request in requests], device=device)
    logits, mask = output.logits[rows, -1], mask[rows]
    cache.reorder_cache(rows)
    while True:
        log_probs = (logits.float() / temperature).log_softmax(1)
        chosen = _draw(log_probs, [generators[index] for index in active])
        drawn = torch.cat([chosen, log_probs.gather(1, chosen)], 1).tolist()  # one read; fp32 holds 16M tokens exactly
        for index, (token, log_prob) in zip(active, drawn, strict=True):
            completions[index].tokens.append(int(token))
            completions[index].log_probs.append(log_prob)

        going_on = [row for row, index in enumerate(active) if completions[index].tokens[-1] not in ends]
        if not going_on or len(completions[active[0]].tokens) == max_new_tokens:
            return completions
        if len(going_on) < len(active):
            rows = torch.tensor(going_on, device=device)
            active, chosen, mask = [active[row] for row in going_on], chosen[rows], mask[rows]
            cache.reorder_cache(rows)
        positions, mask = mask.sum(1, keepdim=True), torch.cat([mask, torch.ones_like(chosen)], 1)
        output = model(input_ids=chosen, attention_mask=mask, position_ids=positions, **{cache_name: cache})
        logits = output.logits[:, -1]


def pad_left(prompts: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the tokens, and a mask of those that are not padding."""
    width = max(map(len, prompts))
    tokens = [[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(tokens, device=device), torch.tensor(mask, device=device)


def _generator(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)


def _draw(log_probs: Tensor, generators: list[torch.Generator | None]) -> Tensor:
    """Adds Gumbel noise and takes the largest. Unlike a search in the cumulative sum, rounding hardly ever moves it."""
    if not (first := next(filter(None, generators), None)):
        return log_probs.argmax(1, keepdim=True)
    uniform = torch.full(log_probs.shape, 0.5, device=first.device)
    for row, generator in zip(uniform, generators, strict=True):
        if generator:
            row.uniform_(generator=generator)
    return (log_probs - uniform.log_().neg_().log_().to(log_probs.device)).argmax(1, keepdim=True)
