"""The first check for a new task: can it learn one batch by heart?"""

import functools
import math
from typing import Any

import torch

from ...errors import RunError
from ...log.console import say
from ...modules import tensors_in
from ...task import Task
from ..v0_2 import project_utilities
from .batches import Batches
from .optimizers import Optimizers

STEPS = 200


def overfit(task: Task, batches: Batches) -> None:
    """Prints what it finds, and raises if something is wrong. Each process works alone, in fp32."""
    batch = next(batches.load(task.device)).parts[0].data
    optimizers = Optimizers(task.optimizers())
    adjust_lr = project_utilities().cosine_lr(
        optimizers, [group["lr"] for group in optimizers.param_groups], STEPS // 20, STEPS, floor=0.5
    )
    without_gradient = {name for name, parameter in task.named_parameters() if parameter.requires_grad}
    not_finite: list[str] = [] if _is_finite(batch) else ["the batch itself"]

    def watch(name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if not _is_finite(output):
            not_finite.append(f"the output of {name or 'forward'} ({type(module).__name__})")

    for name, module in task.named_modules():
        module.register_forward_hook(functools.partial(watch, name))

    losses, findings = [], []
    for step in range(STEPS):
        adjust_lr(step)
        task.before_step(step / STEPS)
        task.zero_grad()
        total, count = task(batch)["loss"]
        if total.requires_grad:
            (total / count).backward()
        losses.append((total / count).item())
        if not math.isfinite(losses[-1] + project_utilities().get_grad_norm(task).item()):
            findings.append(f"at step {step + 1}, {(not_finite or ['the gradient'])[0]} is not finite")
            break
        without_gradient -= {
            name for name, weight in task.named_parameters() if weight.grad is not None and weight.grad.any()
        }
        optimizers.step()
        task.after_step(step / STEPS)
        if step % 50 == 0 or step == STEPS - 1:
            say(f"step {step + 1:>3}  loss {losses[-1]:.4g}")
    else:
        if min(losses[-10:]) > losses[0] - abs(losses[0]) / 2:
            findings.append(
                f"the loss went from {losses[0]:.4g} to {losses[-1]:.4g} and did not halve: "
                "check optim.lr, and that the inputs determine the targets"
            )
        if without_gradient:
            findings.append(f"these parameters never got a gradient: {', '.join(sorted(without_gradient))}")
    if findings:
        raise RunError("\n  - ".join(["the task did not pass the check on one batch:", *findings]))
    say("The task learns one batch: the loss falls, every parameter gets a gradient, and all is finite.")


def _is_finite(value: Any) -> bool:
    return all(leaf.isfinite().all() for leaf in tensors_in(value))
