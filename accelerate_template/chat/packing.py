"""Lays a micro-batch's examples out as the rows that a model takes, with next to no padding."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

NARROWEST = 32  # tokens in a row on a GPU


class Arrangement(NamedTuple):
    rows: int
    width: int
    starts: np.ndarray  # of each example, counted through all rows


@torch.compiler.disable
def model_inputs(
    config: Any, tokens: Tensor, lengths: list[int], places: np.ndarray, packs: bool
) -> tuple[dict[str, Any], Tensor]:
    """Takes the examples' tokens one after another. Returns the model's arguments, and where `places` are in those."""
    is_flash = packs and "flash" in str(config._attn_implementation)
    hidden_size = getattr(config, "hidden_size", 1)
    longest = getattr(config, "max_position_embeddings", None) or 1 << 30
    rows, width, starts = arrange(lengths, _row_counts(len(lengths), packs, is_flash), hidden_size, not tokens.is_cpu)
    is_packed = is_flash or rows < len(lengths)
    if not is_packed:  # then the padding has positions too, and the model may have no more
        starts, width = starts // width, max(*lengths, min(width, longest))
        starts = starts * width
    within = np.concatenate([np.arange(length) for length in lengths])
    slots = np.repeat(starts, lengths) + within
    sources, positions = np.zeros((2, rows * width), np.int64)  # padding is so many examples of one token
    sources[slots], positions[slots] = np.arange(len(slots)), within

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(
            tokens.device, non_blocking=tokens.is_cuda
        )  # a Mac would copy from freed memory

    inputs: dict[str, Any] = {"input_ids": tokens[on_device(sources)].view(rows, width)}
    if is_packed:
        inputs["position_ids"] = on_device(positions).view(rows, width)
    else:  # no token attends to the padding after it
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if is_flash:  # which would otherwise read the examples' bounds back from the device, in every layer
        bounds = on_device(np.append(np.flatnonzero(positions == 0), width).astype(np.int32))
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        inputs |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    return inputs, on_device(slots[places])


def arrange(lengths: list[int], row_counts: list[int], hidden_size: int, is_on_gpu: bool) -> Arrangement:
    """Returns the cheapest one. Attention costs a row its squared width, so a few rows may be cheaper than one.

    On a GPU, kernels are planned anew for each shape, so there are only a few shapes to choose from.
    """

    def cost(choice: Arrangement) -> float:
        skips_the_future = is_on_gpu and choice.rows == len(lengths)  # flash attention does, where it needs no mask
        return choice.rows * choice.width * (6 * hidden_size + choice.width / (2 if skips_the_future else 1))

    if is_on_gpu:
        row_counts = [rows for rows in row_counts if rows.bit_count() == 1 or rows == len(lengths)]
    return min((_spread(lengths, rows, is_on_gpu) for rows in row_counts), key=cost)


def _row_counts(examples: int, packs: bool, is_flash: bool) -> list[int]:
    if is_flash or not packs:
        return [1 if is_flash else examples]
    return [rows for rows in range(1, examples + 1) if rows <= 16 or rows == examples or rows.bit_count() <= 2]


def _spread(lengths: list[int], rows: int, rounds_up: bool) -> Arrangement:
    """Puts each example, the longest first, into the emptiest row."""
    filled = np.zeros(rows, int)
    row_of, offset_of = np.zeros((2, len(lengths)), int)
    for index in np.argsort(lengths, kind="stable")[::-1]:
        row_of[index] = row = filled.argmin()
        offset_of[index] = filled[row]
        filled[row] += lengths[index]
    width = int(filled.max())
    if rounds_up:  # to one of four widths between two powers of two
        unit = max(NARROWEST, 2 ** (width.bit_length() - 1) // 4)
        width += -width % unit
    return Arrangement(rows, width, row_of * width + offset_of)
