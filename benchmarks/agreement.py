"""`python -m benchmarks.agreement FLOW_RUN IMAGE_RUN`: how often a classifier sees the class that was asked for."""

import sys
from typing import Any

import torch

from .measuring import print_table
from accelerate_template import load_task

SAMPLES = 50  # of each class


@torch.no_grad()
def agreement(flow: Any, classifier: Any) -> float:
    torch.manual_seed(0)
    labels = torch.arange(len(flow.assets["classes"])).repeat(SAMPLES)
    seen = classifier.model(flow.sample(labels) / 127.5 - 1).argmax(1)
    return (seen == labels).float().mean().item()


if __name__ == "__main__":
    judge = load_task(sys.argv[2])
    rows = [[weights, agreement(load_task(sys.argv[1], weights), judge)] for weights in ("final", "ema")]
    print_table(["weights", "agreement"], rows)
