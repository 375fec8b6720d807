"""The loops that people write themselves. `python -m benchmarks.peers MODEL LOOP STEPS` prints the seconds."""

import math
import os
import sys
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from template.models.gpt import GPT
from template.models.mlp import MLP

GPT_BATCH, VOCABULARY = 12, 100


def seconds(kind: str, loop: str, steps: int) -> float:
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

    log, warmup, start = [], steps // 20, time.perf_counter()
    for step, (inputs, targets) in zip(range(steps), batches, strict=False):
        loss = F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        optimizer.zero_grad()
        backward(loss)
        if loop == "limit":
            continue
        factor = (
            (step + 1) / warmup if step < warmup else (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        )
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * factor
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 10 == 0:
            log.append(loss.item())
    taken = time.perf_counter() - start
    if loop == "ddp":
        torch.distributed.barrier()
    return taken


if __name__ == "__main__":
    found = seconds(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    if os.environ.get("RANK", "0") == "0":
        print(found, flush=True)
    os._exit(0)  # gloo's threads can abort an orderly exit
