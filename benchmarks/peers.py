"""The loops that people write themselves."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from template.models.gpt import GPT
from template.models.mlp import MLP

GPT_BATCH, VOCABULARY = 12, 100


def steps_of(kind: str, loop: str, steps: int) -> Iterator[None]:
    """Builds the loop, and returns an iterator that takes one of its steps for each item."""
    model: nn.Module = MLP(64, 10) if kind == "mlp" else GPT(VOCABULARY, width=96, depth=2, heads=3)
    x, y, size = torch.randn(1438, 64), torch.randint(10, (1438,)), 64
    if kind == "gpt":
        x, y, size = torch.randint(VOCABULARY, (6000, 64)), torch.randint(VOCABULARY, (6000, 64)), GPT_BATCH
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True if loop == "fused" else None)
    backward: Any = torch.Tensor.backward
    batches: Any = ((x[rows], y[rows]) for rows in (torch.randint(len(x), (size,)) for _ in range(steps)))
    if loop == "accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        loader = DataLoader(TensorDataset(x, y), size, shuffle=True, drop_last=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        batches, backward = (batch for _ in range(steps) for batch in loader), accelerator.backward

    if loop == "ddp":  # under torchrun; each process takes its half of the batch
        torch.distributed.init_process_group("gloo")
        model, size = nn.parallel.DistributedDataParallel(model), size // 2

    def train() -> Iterator[None]:
        log, warmup = [], steps // 20
        for step, (inputs, targets) in zip(range(steps), batches, strict=False):
            loss = F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
            optimizer.zero_grad()
            backward(loss)
            if loop != "limit":
                past_warmup = (step - warmup) / (steps - warmup)
                factor = (step + 1) / warmup if step < warmup else (1 + math.cos(math.pi * past_warmup)) / 2
                for group in optimizer.param_groups:
                    group["lr"] = 1e-3 * factor
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                if step % 10 == 0:
                    log.append(loss.item())
            yield

    return train()


def seconds_for(steps: Iterator[None], count: int) -> float:
    start = time.perf_counter()
    for _ in itertools.islice(steps, count):
        pass
    return time.perf_counter() - start
