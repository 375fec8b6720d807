"""A loop with nothing of ours, which a run on any layout must match."""

import copy
import math

import numpy as np
import pytest
import torch

from tests.launching import TOY, curve, summary, train
from tests.toy import Net, examples


def noted(folder, name, rank=0):
    return [list(map(float, line.split())) for line in (folder / f"{name}-{rank}").read_text().splitlines()]


def masked_loss(model, rows):
    x, y, mask = (torch.stack([row[key] for row in rows]) for key in ("x", "y", "mask"))
    return (model(x) - y)[mask].square().mean()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Forty steps with nothing of ours, on the batches that a run noted."""
    folder = tmp_path_factory.mktemp("plain")
    train(folder / "run", TOY, f"task.notes={folder}").ok()
    torch.manual_seed(0)
    model, data = Net(), examples("train")
    average = copy.deepcopy(model)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == dim], "weight_decay": 0.01 * (dim - 1)} for dim in (1, 2)
    ]
    optimizer, losses, norms = torch.optim.AdamW(groups), [], []
    for step, indices in enumerate(noted(folder, "seen")):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * ((step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 38)) / 2)
        optimizer.zero_grad()
        loss = masked_loss(model, [data[int(index)] for index in indices])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item())
        if len(norms) >= 10:
            torch.nn.utils.clip_grad_norm_(model.parameters(), np.percentile(norms, 99))
        optimizer.step()
        decay = min(0.99, (1 + step) / (10 + step))
        for mean, now in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = decay * mean.data + (1 - decay) * now.data
    val = {key: [masked_loss(m, examples("val")).item()] for key, m in [("val/loss", model), ("val_ema/loss", average)]}
    return {"train/loss": losses, "grad_norm": norms, **val}


def assert_plain(run, plain):
    for key, expected in plain.items():
        assert curve(run, key)[-len(expected) :] == pytest.approx(expected, abs=1e-5, rel=1e-5), key
    assert summary(run)["val_count"] == sum(row["mask"].sum() for row in examples("val"))
