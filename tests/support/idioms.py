"""Things that people do in PyTorch, each as a task, and a loop with nothing of ours to compare them with."""

import copy
import functools
import os
import signal

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.lr_scheduler import LambdaLR

from accelerate_template import Mean, Section, Task, get_rank

ROWS, BATCH, STEPS = 48, 12, 16
SETTINGS = [
    "data.path=null",
    f"train.steps={STEPS}",
    f"train.batch_size={BATCH}",
    "optim.lr=0.05",
    "schedule.kind=none",
    "clip.mode=norm",
    "clip.max_norm=0.5",
    "ema.decay=0.5",
    "ema.schedule=constant",
    "eval.every=3",
    "log.every=1",
    "checkpoint.every=3",
]


def rows(split, count=ROWS):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(len(split)), dtype=torch.float64)
    return [{"x": each, "y": each.sum(0, keepdim=True).sin()} for each in x]


def layers(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 1))


def plain_loop(task, max_norm=0.5, decay=0.5):
    """Returns the state, and the average of the parameters."""
    data, batches = task.dataset("train"), ROWS // BATCH
    if any(map(nn.parameter.is_lazy, task.parameters())):
        raise ValueError("give it its weights first")
    optimizers = task.optimizers()
    average = {name: each.detach().clone() for name, each in task.named_parameters()}
    task.train()
    for step in range(STEPS):
        task.before_step(step / STEPS)
        task.zero_grad()
        total, count = task(task.collate(data[step % batches * BATCH :][:BATCH]))["loss"]
        (total / count).backward()
        norm = torch.cat([p.grad.to_dense().flatten() for p in task.parameters() if p.grad is not None]).norm()
        for gradient in [p.grad for p in task.parameters() if p.grad is not None and norm > max_norm]:
            gradient.mul_(max_norm / (norm + 1e-6))
        for optimizer in optimizers:
            optimizer.step()
        for name, now in task.named_parameters():
            average[name] = decay * average.get(name, now.detach()) + (1 - decay) * now.detach()
        task.after_step(step / STEPS)
    return task.state_dict(), average


class Base(Task):
    """In float64 and in a fixed order. With KILL_AT, it dies in that step."""

    def network(self):
        return layers()

    def build_model(self):
        return self.network().double()

    def dataset(self, split):
        return rows(split)

    def epoch_order(self, epoch):
        return range(ROWS)

    def optimizers(self):
        self.optimizer = torch.optim.AdamW(self.parameters(), self.config.optim["lr"], weight_decay=0.1)
        return [self.optimizer]

    def errors(self, batch):
        return (self.model(batch["x"]) - batch["y"]).square()[:, 0]

    def forward(self, batch):
        if self.training and os.environ.get("KILL_AT") == str(self.run_info.step):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": Mean.of(self.errors(batch))}


class Unfreezing(Base):
    def network(self):
        (model := layers())[0].requires_grad_(False)
        return model

    def optimizers(self):
        return Task.optimizers(self)

    def before_step(self, done):
        self.model[0].requires_grad_(done >= 0.25)
        self.model[-1].bias.requires_grad_(done < 0.75)


class OnceOnly(Unfreezing):
    """What a resumed run does not see again."""

    def before_step(self, done):
        if done == 0.25:
            self.model[0].requires_grad_(True)
            self.model[-1].bias.requires_grad_(False)


class LaterGroup(Base):
    """The group is added once, at a step that a resumed run does not see again."""

    def optimizers(self):
        self.optimizer = torch.optim.Adam(self.model[-1].parameters(), self.config.optim["lr"])
        return [self.optimizer]

    def before_step(self, done):
        if done == 0.25:
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.01})


class LaterModule(Base):
    def before_step(self, done):
        if done >= 0.25 and len(self.model) == 3:
            self.model.append(nn.Linear(1, 1).double())
            nn.init.ones_(self.model[-1].weight), nn.init.zeros_(self.model[-1].bias)
            self.optimizer.add_param_group({"params": self.model[-1].parameters()})


class Scheduler(Base):
    def optimizers(self):
        found = super().optimizers()
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=STEPS + 1)
        return found

    def after_step(self, done):
        self.scheduler.step()


class Hooks(Base):
    def network(self):
        model = layers().double()
        model[0].register_forward_hook(lambda module, inputs, output: output * 2)
        model[0].weight.register_hook(lambda gradient: gradient * 0.1)
        return model

    def optimizers(self):
        def clamp(*_):
            self.model[-1].weight.data.clamp_(-0.2, 0.2)

        found = super().optimizers()
        self.optimizer.register_step_post_hook(clamp)
        return found


class Shrinking(Base):
    """`before_step` changes the weights, so calling it once more would show."""

    def before_step(self, done):
        self.model[0].weight.data.mul_(0.9)


class Parametrized(Base):
    def network(self):
        model = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 6)), nn.Tanh(), nn.Linear(6, 1)).double()
        prune.l1_unstructured(model[-1], "weight", 2)  # which leaves a tensor that cannot be deep-copied
        return model


class Tied(Base):
    def network(self):
        model = layers(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        model[3].weight = model[1].weight
        return model


class Experts(Base):
    """A step may use an expert on one process only, or on none, and then it must not decay."""

    def network(self):
        self.rare = nn.Linear(4, 1).double()
        return layers()

    def errors(self, batch):
        chosen, errors = batch["x"][:, 0] > 1.3, super().errors(batch)
        return errors + chosen * self.rare(batch["x"])[:, 0].square() if chosen.any() else errors


class Sparse(Base):
    def network(self):
        return nn.EmbeddingBag(40, 1, mode="sum", sparse=True)

    def optimizers(self):
        return [torch.optim.SparseAdam(self.parameters(), self.config.optim["lr"])]

    def errors(self, batch):
        return super().errors(batch | {"x": (batch["x"] * 5 + 20).long()}) * (batch["x"][:, 0] > 0)


class Penalty(Base):
    def errors(self, batch):
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
        return super().errors(batch) + slope.square().sum(1)


class Skipping(Base):
    """Some micro-batches, and some processes' whole share, have nothing in them."""

    def collate(self, examples):
        kept = [each for each in examples if each["x"][0] < -0.3]
        return torch.utils.data.default_collate(kept) if kept else None

    def forward(self, batch):
        if batch is None:
            return {"loss": Mean(torch.zeros(()), 0)}
        return super().forward(batch) | {"size": Mean.of(batch["x"].abs())}


class Growing(Base):
    """Buffers that grow, begin as None, are sparse, or are not finite."""

    def network(self):
        self.register_buffer("history", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("first", None)
        self.register_buffer("places", torch.arange(4).expand(3, 4), persistent=False)
        self.register_buffer("links", torch.eye(4, dtype=torch.float64).to_sparse())
        self.register_buffer("mask", torch.tensor([0, -torch.inf], dtype=torch.float64))
        return layers()

    def after_step(self, done):
        self.history = torch.cat([self.history, self.model[-1].bias.detach()])
        self.first = self.history.clone() if self.first is None else self.first

    def errors(self, batch):
        shift = self.history.sum() / 10 + (0 if self.first is None else self.first)
        return super().errors(batch | {"x": torch.sparse.mm(self.links, batch["x"].T).T * self.mask.exp()[0] + shift})


class Warming(nn.Linear):
    """Has a state that is no tensor."""

    heat = 0

    def forward(self, x):
        return super().forward(x) * (1 + self.heat / 10)

    def get_extra_state(self):
        return {"heat": self.heat, "table": np.arange(3)}

    def set_extra_state(self, state):
        self.heat = state["heat"] + int(state["table"][0])


class ExtraState(Base):
    offset = 0.0

    def network(self):
        return nn.Sequential(Warming(4, 1))

    def after_step(self, done):
        self.model[0].heat += 1
        self.offset += 0.01

    def errors(self, batch):
        return super().errors(batch | {"y": batch["y"] + self.offset})

    def get_extra_state(self):
        return self.offset

    def set_extra_state(self, state):
        self.offset = state


class Merging(nn.Linear):
    """Folds a second matrix into the first for evaluation, as some adapters do, and keeps a norm layer fixed."""

    def __init__(self):
        super().__init__(4, 6)
        self.extra, self.norm = nn.Parameter(torch.randn(6, 4) * 3.3), nn.BatchNorm1d(6)

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += self.extra.data * (-0.1 if mode else 0.1)
        super().train(mode).norm.eval()
        return self

    def forward(self, x):
        return self.norm(super().forward(x) + (x @ self.extra.T * 0.1 if self.training else 0))


class OwnTrain(Base):
    def network(self):
        return nn.Sequential(Merging(), nn.Linear(6, 1))


class Ramp(Base):
    weight = 0.0

    def before_step(self, done):
        self.weight = done

    def errors(self, batch):
        return super().errors(batch) * (1 + self.weight)

    def evaluate(self):
        return {"weight": self.weight, "step": self.run_info.step, "is_ema": self.run_info.is_ema}


class WithBothHooks(Ramp):
    def after_step(self, done):
        pass


class Reentrant(Base):
    def errors(self, batch):
        hidden = self.model[0](batch["x"])
        return (torch.utils.checkpoint.checkpoint(self.model[1:], hidden, use_reentrant=True) - batch["y"]).square()[
            :, 0
        ]


class WithOwnRate(Base):
    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), 0.01)]


class FarFromZero(Base):
    def network(self):
        return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))

    def errors(self, batch):
        return super().errors(batch | {"x": batch["x"] * 1000})


class Popping(Base):
    def errors(self, batch):
        return super().errors({"y": batch.pop("y"), "x": batch["x"].mul_(0.5)})


LIKE_A_PLAIN_LOOP = [
    *[Unfreezing, LaterGroup, LaterModule, Scheduler, Hooks, Shrinking, Parametrized, Tied, Experts, Sparse],
    *[OnceOnly, Penalty, Skipping, Growing, ExtraState, OwnTrain, Ramp, Popping],
]


class Drawn(Base):
    """A model, an optimizer and idioms, by the settings."""

    class Config(Section):
        widths: list[int]
        optimizer: str
        idioms: list[str]

    def network(self):
        sizes, idioms = [4, *self.settings.widths], self.settings.idioms
        model = nn.Sequential()
        for before, width in zip(sizes, sizes[1:], strict=False):
            linear = nn.Linear(before, width).double()
            model.append(parametrizations.spectral_norm(linear) if "spectral" in idioms else linear)
            model.extend([nn.BatchNorm1d(width) if "batch_norm" in idioms else nn.LayerNorm(width), nn.GELU()])
        model[0].requires_grad_("unfreeze" not in idioms)
        self.spare = nn.Linear(4, 1).double()
        return model.append(nn.Linear(sizes[-1], 1))

    def optimizers(self):
        self.optimizer = getattr(torch.optim, self.settings.optimizer)(self.parameters(), 0.01, weight_decay=0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(
            self.optimizer, 5, 0.5 if "step_lr" in self.settings.idioms else 1
        )
        if "hook" in self.settings.idioms:
            self.optimizer.register_step_pre_hook(lambda *_: self.model[-1].bias.grad.mul_(3) is None or None)
        return [self.optimizer]

    def before_step(self, done):
        self.model[0].requires_grad_("unfreeze" not in self.settings.idioms or done > 0.3)
        self.uses_spare = "unused" in self.settings.idioms and round(done * STEPS) % 3 == 0

    def after_step(self, done):
        self.scheduler.step()

    def errors(self, batch):
        return super().errors(batch) + (self.spare(batch["x"])[:, 0].square() if getattr(self, "uses_spare", 0) else 0)


class Lazy(Base):
    def network(self):
        return nn.Sequential(nn.LazyLinear(6), nn.Tanh(), nn.LazyLinear(1))

    def optimizers(self):
        self.first = copy.deepcopy(self.state_dict())
        return Task.optimizers(self)

    def evaluate(self):
        return {"first": self.first["model.0.weight"].sum()}


class Noisy(Base):
    """Draws wherever the loop calls it."""

    def dataset(self, split):
        return [{"x": torch.randn(4).double(), "y": torch.randn(1).double()} for _ in range(ROWS)]

    def before_step(self, done):
        self.shift = torch.randn(()).item() + np.random.rand()

    def after_step(self, done):
        self.model[0].bias.data += torch.randn(6) / 10

    def errors(self, batch):
        return super().errors(batch | {"y": batch["y"] + getattr(self, "shift", 0)})


class SplitOnce(Base):
    """Whichever split is asked for first draws both."""

    @functools.cached_property
    def halves(self):
        return dict(zip(["train", "val"], torch.utils.data.random_split(rows("", 2 * ROWS), [ROWS] * 2), strict=True))

    def dataset(self, split):
        return self.halves[split]


class Curriculum(Base):
    def after_step(self, done):
        self.reach = int(6 + 42 * done)

    def epoch_order(self, epoch):
        return torch.randint(getattr(self, "reach", 6), [ROWS + 5])

    def get_extra_state(self):
        return getattr(self, "reach", 6)

    def set_extra_state(self, state):
        self.reach = state


class Halving(Base):
    def optimizers(self):
        (optimizer,) = Task.optimizers(self)
        self.parts = {"optimizer": optimizer, "scheduler": LambdaLR(optimizer, lambda step: 0.5 ** (step // 4))}
        return [optimizer]

    def after_step(self, done):
        self.parts["scheduler"].step()


class Offset(torch.optim.SGD):
    """Trains at one point and is used at another, and its way back rounds."""

    is_training = False

    def train(self):
        self.move(True)

    def eval(self):
        self.move(False)

    def move(self, is_training):
        for parameter in self.param_groups[0]["params"] if is_training != self.is_training else []:
            parameter.data += 0.3 if is_training else -0.3
        self.is_training = is_training

    def step(self):
        assert self.is_training
        super().step()


class Switching(Base):
    def optimizers(self):
        return [Offset(self.parameters(), 0.05)]

    def evaluate(self):
        return {"bias": self.model[-1].bias[0]}


class Normed(Base):
    def network(self):
        return layers(nn.BatchNorm1d(6), parametrizations.spectral_norm(nn.Linear(6, 6)))

    def dataset(self, split):
        return rows(split, 4 * BATCH + 1)

    epoch_order = Task.epoch_order

    def evaluate(self):
        return {"updates": self.model[1].num_batches_tracked}


class Resting(Base):
    def network(self):
        return layers(nn.Dropout(0.5)).eval()


class Half(Base):
    def build_model(self):
        return layers().bfloat16()

    def errors(self, batch):
        return super().errors(batch | {"x": batch["x"].bfloat16()})


class Wide(Base):
    def build_model(self):
        return layers()

    def forward(self, batch):
        output = self.model(batch["x"].float())
        return {"loss": Mean.of(output.square()), "level": Mean.of(torch.ones_like(output).expand(-1, 8192))}


class Unlabelled(Base):
    def forward(self, batch):
        return {"loss": Mean(self.errors(batch).sum() * 0, 0)}


class Detached(Base):
    def errors(self, batch):
        return super().errors(batch).detach()


class Mostly(Base):
    """Three of four steps have no gradient."""

    def errors(self, batch):
        return super().errors(batch) * (not self.training or self.run_info.step % 4 == 0)


class OwnGenerator(Base):
    class Rows(list):
        generator = np.random.default_rng(0)

        def __getitem__(self, index):
            row = super().__getitem__(index)
            return row | {"x": row["x"] + self.generator.normal()}

    def dataset(self, split):
        return self.Rows(rows(split)) if split == "train" else rows(split)


class Scores(Base):
    def forward(self, batch):
        errors = self.errors(batch)
        good, bad = Mean.of(1 / (1 + errors.detach())), Mean.of(errors.detach())
        return {"loss": Mean.of(errors), "mAP": good, "brier_score": bad, "vibe": good}


class Spectral(Base):
    def network(self):
        hidden = [[parametrizations.spectral_norm(nn.Linear(24, 24)), nn.LeakyReLU(0.5)] for _ in range(8)]
        return nn.Sequential(nn.Linear(4, 24), *sum(hidden, []), nn.Linear(24, 1))

    def evaluate(self):
        """1, if the power iteration's vectors fit the weights."""
        return {"gain": max(torch.linalg.matrix_norm(layer.weight, 2) for layer in self.model[1:-1:2])}


class Tally(Base):
    def network(self):
        self.register_buffer("seen", torch.zeros(()))
        return layers(nn.Dropout(0.2))

    def errors(self, batch):
        self.seen += (batch["x"] > 0).sum() * self.training
        return super().errors(batch)


class Outside(Base):
    def before_step(self, done):
        self.model(torch.ones(4, dtype=torch.float64))


class Faulty(Base):
    class Config(Section):
        fault: str

    def evaluate(self):
        print("evaluating" * (get_rank() == 0))
        if self.run_info.is_ema and self.settings.fault == "none":
            return {"of_the_ema": 1}
        return {"vector": torch.ones(2)} if self.settings.fault == "evaluate" else {"one": 1}

    def after_step(self, done):
        self.handle = object() if self.settings.fault == "state" else None

    def get_extra_state(self):
        return {"handle": getattr(self, "handle", None)}

    def set_extra_state(self, state):
        pass


class WithClosure(Base):
    def optimizers(self):
        return [torch.optim.LBFGS(self.parameters(), 0.2, max_iter=3)]


class FromTheData(Base):
    """What `dataset("train")` leaves on the task is needed wherever the model is used."""

    scale = 1.0

    def dataset(self, split):
        if split == "train":
            self.scale, self.length = torch.rand(()).item(), ROWS
            self.register_buffer("mean", torch.ones(4).double())
        return [row | {"x": row["x"] - self.mean} for row in rows(split)]

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), 1 / self.length)]

    def errors(self, batch):
        return super().errors(batch) * self.scale

    def export(self, folder):
        (folder / "scale").write_text(str(self.scale))


class Decaying(Base):
    class Config(Section):
        gamma: float = 0.5

    def optimizers(self):
        found = super().optimizers()
        self.schedulers = {"all": [torch.optim.lr_scheduler.StepLR(self.optimizer, 2, self.settings.gamma)]}
        return found

    def after_step(self, done):
        self.schedulers["all"][0].step()


class LateScheduler(Base):
    def after_step(self, done):
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)


class SecondOptimizer(Base):
    def optimizers(self):
        self.second = torch.optim.Adam(self.model[0].parameters())
        return super().optimizers()


class Appending(Base):
    def network(self):
        self.errors_seen = []
        return layers()

    def forward(self, batch):
        if not self.training:
            self.errors_seen += self.errors(batch).tolist()
        return super().forward(batch)

    def evaluate(self):
        seen, self.errors_seen = self.errors_seen, []
        return {"seen": len(seen)}


class Centring(Base):
    def network(self):
        self.register_buffer("centre", torch.zeros(4).double())
        return layers()

    def forward(self, batch):
        self.centre.lerp_(batch["x"].mean(0), 0.1)
        return super().forward(batch)


class InitFromData(Base):
    def forward(self, batch):
        if self.training and not self.run_info.step:
            self.model[-1].bias.data.copy_(batch["y"].mean())
        return super().forward(batch)
