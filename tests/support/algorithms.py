"""Tasks with phases, terms, gathered rows, orders, own iterables and whole-split metrics."""

import os
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.idioms import Base, Offset, rows

from accelerate_template import Arrays, Collect, Mean, Section, gather, get_rank


def blocks(*sizes):
    return nn.ModuleList(nn.Linear(*pair) for pair in zip(sizes, sizes[1:], strict=False)).double()


def through(modules, x):
    for module in modules[:-1]:
        x = module(x).tanh()
    return modules[-1](x)


class GAN(Base):
    """The generator acts in every other step."""

    def network(self):
        self.judge = blocks(2, 7, 1)
        return blocks(4, 5, 2)

    def optimizers(self):
        first, *rest = self.model
        return {
            "judge": torch.optim.Adam(self.judge.parameters(), 0.02),
            "forger": [
                torch.optim.Adam(first.parameters(), self.config.optim["lr"]),
                torch.optim.SGD(rest[0].parameters(), 0.1),
            ],
        }

    def losses(self, batch, phase):
        fake = through(self.judge, through(self.model, batch["x"].to(self.judge[0].weight.dtype)))[:, 0]
        if phase == "forger":
            return F.softplus(-fake)
        return F.softplus(fake) + F.softplus(-through(self.judge, batch["y"].expand(-1, 2).to(fake.dtype))[:, 0])

    def forward(self, batch, phase=None):
        if phase == "forger" and self.run_info.step % 2:
            return {}
        return {"loss": Mean.of(self.losses(batch, phase))}


class SingleGAN(GAN):
    def build_model(self):
        model = super().build_model()
        self.judge.float()
        return model.float()

    def losses(self, batch, phase):
        return super().losses({name: each.float() for name, each in batch.items()}, phase)

    def forward(self, batch, phase=None):
        return {"loss": Mean.of(self.losses(batch, phase))}


class Uneven(Base):
    """37 rows in batches of 12 leave one for the last, so that some processes have none."""

    def dataset(self, split):
        return rows(split, 37 if split == "train" else 26)

    def epoch_order(self, epoch):
        return range(37)


class Contrastive(Uneven):
    def network(self):
        self.scale = nn.Parameter(torch.ones(1, dtype=torch.float64))
        return nn.Linear(2, 3)

    def losses(self, batch, join):
        left, right = (join(self.model(half)) for half in batch["x"].chunk(2, 1))
        return F.cross_entropy(left @ right.T * self.scale, torch.arange(len(left)), reduction="none") + left[:, 0] ** 2

    def forward(self, batch):
        return {"loss": Mean.of(self.losses(batch, gather)), "own": Mean.of(batch["y"])}

    def whole_loss(self, batch):
        return self.losses(batch, lambda each: each).mean()


class Terms(Uneven):
    """Few rows have a label, and all count in the other term."""

    def terms(self, batch):
        return {"labelled": self.errors(batch)[batch["x"][:, 0] > 0.5], "all": self.model(batch["x"]).abs()}

    def count_items(self, batch):
        counts = {"labelled": (batch["x"][:, 0] > 0.5).sum(), "all": len(batch["x"])}
        return {name: count for name, count in counts.items() if count}

    def forward(self, batch):
        return {"loss": {name: Mean.of(each) for name, each in self.terms(batch).items()}}

    def whole_loss(self, batch):
        return sum(each.mean() for each in self.terms(batch).values() if len(each))


class GatheredTerm(Terms):
    def terms(self, batch):
        outputs = gather(self.model(batch["x"]))
        return super().terms(batch) | {"all": (outputs - outputs.mean() / 2).square()}


class Weighted(Base):
    """Notes the rows that it sees."""

    def dataset(self, split):
        return [row | {"index": index} for index, row in enumerate(rows(split))]

    def epoch_order(self, epoch):
        return torch.utils.data.WeightedRandomSampler([9] * 4 + [1] * 12 + [0] * 32, 30)

    def forward(self, batch):
        index = batch["index"].double()
        return super().forward(batch) | {
            "heavy": Mean.of(index < 4),
            "never": Mean.of(index >= 16),
            "index": Mean.of(index),
        }


class Walk:
    """Each item follows from the last one and from the weights. An episode ends after 29."""

    def __init__(self, task):
        self.task, self.x, self.place = task, np.zeros(4), 0

    def __iter__(self):
        while self.place < 29:
            with torch.no_grad():
                pull = self.task.model(torch.tensor(self.x)).item() if self.task.settings.acts else 0
            self.x, self.place = self.x / 2 + np.random.randn(4) + random.random() + pull, self.place + 1
            yield {"x": self.x + self.task.settings.drift * get_rank(), "y": np.sin(self.x[:1])}
        self.place = 0


class SavedWalk(Walk):
    def state_dict(self):
        return {"x": self.x, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


class Online(Base):
    class Config(Section):
        kind: str = "saved"
        acts: bool = True
        drift: float = 0

    def dataset(self, split):
        if split != "train":
            return rows(split)
        if self.settings.kind == "batches":
            return (Arrays(x=(x := torch.randn(12, 4).double()), y=x[:, :1]) for _ in range(5))
        return {"saved": SavedWalk, "plain": Walk}[self.settings.kind](self)


class Ranked(Base):
    def dataset(self, split):
        return [
            row | {"name": f"{split}-{n}"} for n, row in enumerate(rows(split, {"train": 48, "val": 37}.get(split, 21)))
        ]

    def forward(self, batch):
        scores, names = self.model(batch["x"])[:, 0], batch["name"]
        return super().forward(batch) | {
            "scores": Collect(scores),
            "truth": Collect(batch["x"][:, 0] > 0),
            "names": Collect(names),
        }

    def evaluate(self, collected):
        scores, truth, names = collected["scores"], collected["truth"], collected["names"]
        numbers = [int(name.partition("-")[2]) for name in names]
        assert numbers == sorted(set(numbers))
        return {
            "auroc": (scores[truth, None] > scores[~truth]).double().mean(),
            "rows": len(names),
            "sum": sum(numbers),
        }


class Plateau(Base):
    def optimizers(self):
        found = super().optimizers()
        self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, "max", 0.5, patience=1)
        return found

    def after_eval(self, metrics):
        self.scheduler.step(-metrics["val/step"])

    def evaluate(self):
        return {"step": self.run_info.step}


class Drawing(Base):
    def after_step(self, done):
        if os.environ.get("OWN_LOG"):
            import wandb

            for _ in range(3):
                wandb.log({"mine": done})

    def evaluate(self):
        from matplotlib.figure import Figure
        from PIL import Image

        (figure := Figure(figsize=(1, 1))).subplots().plot([0, self.run_info.step])
        shade = self.run_info.step + 100 * self.run_info.is_ema
        return {"picture": Image.new("L", (4, 4), shade), "plot": figure, "../words": f"<b>step {self.run_info.step}"}


class Misused(Base):
    class Config(Section):
        flaw: str

    def optimizers(self):
        if self.settings.flaw == "shared":
            return {"a": Offset(self.parameters(), 0.1), "b": torch.optim.SGD(self.parameters(), 0.1)}
        return {"a": super().optimizers()} if self.settings.flaw == "no_phase" else super().optimizers()

    def dataset(self, split):
        if self.settings.flaw == "pickle" and split == "train":
            walk = SavedWalk(self)
            walk.state_dict = lambda: {"generator": np.random.default_rng()}
            return walk
        if self.settings.flaw == "loader":
            return torch.utils.data.DataLoader(rows(split), 4)
        return iter(rows(split)) if self.settings.flaw == "endless" and split == "train" else rows(split)

    def epoch_order(self, epoch):
        return {"order": [48], "length": range(12 + epoch)}.get(self.settings.flaw)

    def forward(self, batch, *phase):
        loss = Mean.of(self.errors(batch))
        return {"rows": {"loss": loss, "some": Collect(batch["x"][:3])}, "terms": {"loss": {"a": loss}}}.get(
            self.settings.flaw, {"loss": loss}
        )


class NoPhase(Misused):
    def forward(self, batch):
        return super().forward(batch)


class Miscounted(Terms):
    def count_items(self, batch):
        return {"labelled": len(batch["x"]), "all": len(batch["x"])}
