"""A task whose constructor does much to its weights."""

import torch
from torch import nn

from tests.support.idioms import Base
from tests.toy import Toy

from accelerate_template import Mean, Section


class Crafted(Base):
    class Config(Section):
        peeks: bool = False

    def build_model(self):
        model = nn.ModuleList(nn.Linear(*sizes) for sizes in [(4, 65), (65, 65), (65, 65), (65, 65), (65, 1)]).double()
        for layer in model:
            nn.init.trunc_normal_(layer.weight, std=0.1)
        nn.init.orthogonal_(model[1].weight)
        model[1].weight.data[3] = model[2].weight.data.sum(0) / model[2].weight.norm()
        model[3].weight = model[2].weight
        self.register_buffer("table", torch.rand(65), persistent=False)
        self.hidden = [nn.Linear(65, 65).double().requires_grad_(False)]  # no module of the task
        self.held = [each.untyped_storage().nbytes() for each in model.parameters() if each.shape == (65, 65)]
        return model

    def dataset(self, split):
        if self.settings.peeks:
            self.model[1](torch.ones(65).double())
        return super().dataset(split)

    def errors(self, batch):
        x = batch["x"]
        for layer in self.model[:-1]:
            x = layer(x).tanh() * self.table
        return (self.model[-1](self.hidden[0](x)) - batch["y"]).square()[:, 0]

    def evaluate(self):
        return {"were_whole": all(self.held)}

    def export(self, folder):
        (folder / "export.txt").write_text(
            f"{self.model[3].weight is self.model[2].weight} {self.model[1].weight.sum().item()}"
        )


class SingleUnfreezing(Base):
    """Its first block is frozen in the first pass."""

    def build_model(self):
        self.model = nn.ModuleList([nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6)), nn.Linear(6, 1)])
        self.model[1].register_forward_hook(lambda layer, *_: vars(self).update(bytes=layer.weight.element_size()))
        self.model[0].requires_grad_(False)
        return self.model

    def before_step(self, done):
        self.model[0].requires_grad_(done >= 0.25)

    def forward(self, batch):
        errors = self.model[1](self.model[0](batch["x"].float())).float() - batch["y"].float()
        return {"loss": Mean.of(errors.square() + 1), "bytes": Mean(torch.tensor(self.bytes), 1)}


class Routed(Base):
    """The halves of a batch of 12 go to different experts, so each of two processes uses only one."""

    def network(self):
        return nn.ModuleDict({"low": nn.Linear(4, 1), "high": nn.Linear(4, 1)})

    def dataset(self, split):
        return [row | {"is_low": index % 12 < 6} for index, row in enumerate(super().dataset(split))]

    def errors(self, batch):
        routes = [("low", batch["is_low"]), ("high", ~batch["is_low"])]
        errors = [self.model[name](batch["x"][rows]) - batch["y"][rows] for name, rows in routes if rows.any()]
        return torch.cat(errors).square()[:, 0]


class Units(Toy):
    def after_step(self, done):
        units = [type(each).__name__ for each in self.modules() if hasattr(each, "reshard")]
        (self.run_info.dir / "units.txt").write_text(f"{' '.join(units)} {self.model.first.weight.device_mesh.shape}")


class NeverMoved(Base):
    def to(self, *args):
        raise MemoryError("it does not fit one device")
