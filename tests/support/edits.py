"""Edits of the step, written once for train.py and for a loop with nothing of ours. As a script it is many.py."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.utils.checkpoint
from torch import nn

from tests.support.idioms import BATCH, ROWS, STEPS, Base, layers

from accelerate_template import Mean, Section, load_config, run_script

IN_A_PASS = ["two_losses", "twice_the_items", "two_backwards", "some_inputs", "reentrant", "sparse", "unrelated"]
AROUND_IT = ["two_passes", "every_second", "surgery", "keeps_zeros", "penalty_before", "penalty_after", "never_zeroes"]


class Edited(Base):
    """A token mean, with a layer that few batches use. Its `edits` begin at the step `start`."""

    class Config(Section):
        edits: list[str] = []
        start: int = 0
        has_rare: bool = True

    def network(self):
        self.rare, self.table = nn.Linear(4, 1).double(), nn.Embedding(3, 1, sparse=True).double()
        return layers()

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)]

    def forward(self, batch, edits=()):
        x, hidden = batch["x"], self.model[0](batch["x"])
        if "reentrant" in edits:
            output = torch.utils.checkpoint.checkpoint(self.model[1:], hidden, use_reentrant=True)
        else:
            output = self.model[1:](hidden)
        if self.settings.has_rare and (is_rare := batch["y"] > 0.995).any():
            output = output + is_rare * self.rare(x)
        if "sparse" in edits:
            output = output + self.table((x[:, 0] > 0).long())
        tokens = 1 + (batch["y"] > 0) * 2
        return {"loss": Mean(((output - batch["y"]).square() * tokens).sum(), tokens.sum())}


def edited_step(task, optimizer, loop, step):
    """`loop` gives the `parts` of the batch, a part's mean `loss`, and `clip`."""
    edits = task.settings.edits if step >= task.settings.start else []
    weights = list(task.parameters())

    def one_pass(shift=0):
        for part in loop.parts():
            metrics = task(part | {"x": part["x"] + shift}, edits)
            loss = first = loop.loss(metrics)
            if "two_losses" in edits:
                loss = loss + 0.5 * loop.loss(task(part | {"x": -part["x"]}, edits))
            if "twice_the_items" in edits:
                loss = loss + loop.loss(task({name: torch.cat([rows, rows]) for name, rows in part.items()}, edits))
            if "unrelated" in edits:
                (other := torch.ones((), requires_grad=True)).mul(first.detach()).backward()
                assert other.grad == first.detach().float()
            loss.backward(inputs=weights[2:] if "some_inputs" in edits and "reentrant" not in edits else None)
            if "two_backwards" in edits:
                loop.loss(task(part | {"x": part["x"] / 2}, edits)).backward()
            if "stray" in edits:
                task.model[0].weight.square().sum().backward()
            if "other_items" in edits:
                loop.loss({"loss": Mean.of(task.model(part["x"]).square())}).backward()

    if not ("never_zeroes" in task.settings.edits or ("every_second" in task.settings.edits and step % 2)):
        optimizer.zero_grad(set_to_none="keeps_zeros" not in edits)
    if "penalty_before" in edits:
        (0.01 * task.model[0].weight.abs().sum()).backward()
    one_pass()
    if "two_passes" in edits:
        one_pass(0.3)
    if "surgery" in edits:
        kept = task.model[-1].weight.grad
        optimizer.zero_grad()
        one_pass(-0.3)
        task.model[-1].weight.grad -= 0.5 * kept
    if "penalty_after" in edits and step % 3:
        (0.1 * task.rare.weight.square().sum()).backward()
    if "every_second" not in task.settings.edits or step % 2:
        loop.clip()
        optimizer.step()


def plain_weights(task):
    def clip():
        gradients = [weight.grad for weight in task.parameters() if weight.grad is not None]
        if (norm := torch.cat([gradient.to_dense().flatten() for gradient in gradients]).norm()) > 0.5:
            for gradient in gradients:
                gradient.mul_(0.5 / (norm + 1e-6))

    (optimizer,), data = task.optimizers(), task.dataset("train")
    loop = SimpleNamespace(loss=lambda metrics: metrics["loss"].total / metrics["loss"].count, clip=clip)
    for step in range(STEPS):
        loop.parts = lambda start=step * BATCH % ROWS: [task.collate(data[start:][:BATCH])]
        edited_step(task, optimizer, loop, step)
    return task.state_dict()


def in_train_py(run, batch, optimizer, clipper):
    loop = SimpleNamespace(parts=lambda: run.micro_batches(batch, optimizer), loss=run.loss)
    loop.clip = lambda: clipper.clip_gradients(run.grad_norm)
    edited_step(run.task, optimizer, loop, run.progress.step)


def train(settings):
    source, names = (Path(__file__).parents[2] / "train.py").read_text(), {"in_train_py": in_train_py}
    source = re.sub(
        r"(?s)optimizer.zero_grad.*threshold=threshold\)", "in_train_py(run, batch, optimizer, clipper)", source
    )
    if any("never_zeroes" in setting for setting in settings):
        source = source.replace("ema, timer)", "ema, timer, check_calls=False)")
    exec(source, names)
    return names["train"](load_config(overrides=settings))


if __name__ == "__main__":
    run_script(lambda: [train(each) for each in json.loads(sys.argv[1])])
