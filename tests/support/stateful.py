"""Tasks whose state lies in odd places, and tasks that fail once, where FAIL_IN says."""

import copy
import functools
import os
import signal
import time

import torch
from torch import nn

from tests.support.idioms import ROWS, Base, layers, rows

from accelerate_template import AverageMeter, Mean, Rollouts, Section, frozen_copy, get_rank


class HalfMomentum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            (momentum,) = state.setdefault("momenta", [torch.zeros_like(weight, dtype=torch.bfloat16)])
            assert state.setdefault("kind", "half") == "half"
            weight.sub_(momentum.mul_(0.9).add_(weight.grad.bfloat16()), alpha=0.05)


class OtherType(Base):
    def optimizers(self):
        return [HalfMomentum(self.parameters(), {"lr": self.config.optim["lr"]})]


class Refreshed(Base):
    class Config(Section):
        beta: float = 1

    def build_model(self):
        model = super().build_model()
        self.reference = frozen_copy(model) if self.settings.beta else None
        return model

    def errors(self, batch):
        anchor = self.reference(batch["x"]) if self.reference else 0
        return super().errors(batch) + self.settings.beta * (self.model(batch["x"]) - anchor).square()[:, 0]

    def after_step(self, done):
        if self.run_info.step % 5 == 3 and self.reference:
            self.reference.load_state_dict(self.model.state_dict())


class PlainTensor(Base):
    def network(self):
        self.log_alpha = torch.zeros((), dtype=torch.float64, requires_grad=True)
        return layers()

    def optimizers(self):
        return [torch.optim.Adam([*self.parameters(), self.log_alpha], self.config.optim["lr"])]

    def errors(self, batch):
        return super().errors(batch) * self.log_alpha.exp() - self.log_alpha


class Objects(Base):
    """Keeps a meter, a module that it changes, and one that it does not."""

    def build_model(self):
        model = super().build_model()
        self.meter, self.hidden = AverageMeter(), {"target": copy.deepcopy(model), "teacher": nn.Linear(99, 99)}
        return model

    def errors(self, batch):
        return super().errors(batch | {"y": batch["y"] + self.meter.avg + self.hidden["target"](batch["x"]).detach()})

    def after_step(self, done):
        self.meter.update(self.model[-1].bias.item())
        self.hidden["target"][0].weight.data.lerp_(self.model[0].weight.data, 0.1)


class ManyMeters(Base):
    def build_model(self):
        self.meters = [AverageMeter() for _ in range(101)]
        return super().build_model()

    def errors(self, batch):
        return super().errors(batch) * (1 + self.meters[-1].count / 10)

    def after_step(self, done):
        self.meters[-1].update(1)


class Lazily(Base):
    @functools.cached_property
    def judge(self):
        torch.manual_seed(0)
        return nn.Linear(1, 1).eval()

    @functools.cached_property
    def meter(self):
        return AverageMeter()

    def errors(self, batch):
        return super().errors(batch) * (1 + self.judge.bias.item() ** 2 + self.meter.count / 10)

    def after_step(self, done):
        self.meter.update(1)


class Streamed(Base):
    class Config(Section):
        is_shuffled: bool = True

    def dataset(self, split):
        import datasets

        if split != "train":
            return rows(split)
        stream = datasets.Dataset.from_dict({"index": range(ROWS)}).to_iterable_dataset(4)
        return stream.shuffle(seed=3, buffer_size=32) if self.settings.is_shuffled else stream

    def collate(self, examples):
        return super().collate([rows("train")[each["index"]] if "index" in each else each for each in examples])


class Halves(Base):
    class Config(Section):
        first: int = 0

    def epoch_order(self, epoch):
        return list(range(self.settings.first, self.settings.first + ROWS // 2)) * 20


class Stepped(Base):
    def optimizers(self):
        found = super().optimizers()
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 5, 0.1)
        return found

    def after_step(self, done):
        self.scheduler.step()


class Noisy(Base):
    def network(self):
        return layers(nn.BatchNorm1d(6), nn.Dropout(0.3))

    def dataset(self, split):
        return rows(split, 148)

    def epoch_order(self, epoch):
        return None

    def collate(self, examples):
        batch = super().collate(examples)
        return batch | {"y": batch["y"] + torch.randn(()) / 10}

    def errors(self, batch):
        return super().errors(batch | {"x": batch["x"] + torch.randn_like(batch["x"]) / 10})


def fail_in(place):
    if os.environ.get("FAIL_IN") == place and get_rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        raise ZeroDivisionError(f"a bug in {place}")


class Fragile(Base):
    """Its faults come in step 8, or in the evaluation after step 9."""

    def network(self):
        return layers(nn.BatchNorm1d(6))

    def dataset(self, split):
        task = self

        class Rows(list):
            def __getitem__(self, index):
                if task.run_info.step == 7 and index == ROWS - 1:
                    fail_in("example")
                return super().__getitem__(index)

        return Rows(rows(split))

    def before_step(self, done):
        if self.run_info.step == 7:
            fail_in("before_step")
            if os.environ.get("PERTURB"):
                self.model[0].weight.data.add_(0.1)

    def forward(self, batch):
        if self.run_info.step == 7:
            fail_in("forward")
        return super().forward(batch)

    def after_eval(self, metrics):
        if self.run_info.step == 9:
            fail_in("after_eval")
            self.optimizer.param_groups[0]["lr"] /= 2
            fail_in("half of after_eval")


class Collector:
    def __init__(self, task):
        self.task, self.calls = task, 0

    def __call__(self, number):
        def rewards(items):
            if number == 7:
                fail_in("reward")
            return items

        examples = self.task.map_shares(rewards, rows("train")[self.calls % 4 * 12 :][:12])
        self.calls += 1
        if number == 7:
            fail_in("half of collect")
        return examples

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Collecting(Base):
    def dataset(self, split):
        self.rollouts = Rollouts(Collector(self), 1) if split == "train" else self.rollouts
        return self.rollouts if split == "train" else rows(split)


class Lonely(Collecting):
    class Config(Section):
        call: str

    def after_step(self, done):
        if get_rank() == 0 and self.run_info.step == 3:
            calls = {"end_run": self.end_run, "skip_rest": self.rollouts.skip_rest}
            calls.get(self.settings.call, lambda: self.map_shares(list, [1, 2]))()


class Signalled(Base):
    """With SIGNAL_IN, it is asked to stop just before its second evaluation or in it, which would then take long."""

    def signal_in(self, place, step):
        if os.environ.get("SIGNAL_IN") == place and self.run_info.step == step:
            signal.raise_signal(signal.SIGTERM)

    def before_step(self, done):
        self.signal_in("step", 5)

    def forward(self, batch):
        if not self.training:
            self.signal_in("evaluation", 6)
        return super().forward(batch)

    def evaluate(self):
        time.sleep(1000 if "SIGNAL_IN" in os.environ and self.run_info.step == 6 else 0)
        return {}


class Counter(nn.Module):
    """Has what torchmetrics' metrics have."""

    calls = 0
    update_count = property(lambda self: self.calls)

    def compute(self):
        return self.calls


class WithAMetric(Base):
    def network(self):
        self.accuracy = Counter()
        return layers()

    def forward(self, batch):
        self.accuracy.calls += 1
        assert self.accuracy.compute()
        return super().forward(batch)

    def evaluate(self):
        return {"accuracy": self.accuracy.compute()}


class Shown(Base):
    def forward(self, batch):
        errors = self.errors(batch) * (float("nan") if self.training and self.run_info.step in (3, 7) else 1)
        return {"loss": Mean.of(errors), "none": Mean.of(errors[:0])}

    def evaluate(self):
        import io

        from PIL import Image

        first, *rest = [Image.new("RGB", (4, 4), colour) for colour in ("red", "green", "blue")]
        first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=50)
        return {"film": Image.open(file)}
