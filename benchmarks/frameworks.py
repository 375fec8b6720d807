"""Puts the README's three questions to a hand-written loop, Lightning, transformers' Trainer, and train.py.

Each has its default settings, and trains on 203 examples in global batches of 20. It validates on 53.
`python -m benchmarks.frameworks NAME FOLDER NOISY STOP` is one launch, which goes on from the checkpoint in FOLDER.
"""

import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from .measuring import print_table, python
from accelerate_template import Mean, Task

STEPS, BATCH, RATE = 30, 20, 0.05
PROCESSES, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))


class Points(Dataset):
    def __init__(self, count: int, noise: float = 0) -> None:
        self.x, self.noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(count)), noise

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"x": self.x[index] + self.noise * torch.randn(4), "labels": self.x[index].sum().sin()}


class Net(nn.Module):
    def __init__(self, noise: float = 0) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(noise), nn.Linear(16, 1))

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


def by_hand(net: Net, folder: Path, noise: float, stop: int) -> float:
    """As PyTorch's tutorials have it: a DistributedSampler, and a checkpoint of the weights and the step."""
    meeting = "env://" if PROCESSES > 1 else f"file://{folder}/{stop}"
    torch.distributed.init_process_group("gloo", meeting, world_size=PROCESSES, rank=RANK)
    model, step = nn.parallel.DistributedDataParallel(net), 0
    if (folder / "saved").exists():
        net.load_state_dict(load_file(folder / "saved"))
        step = int((folder / "step").read_text())
    optimizer, data = torch.optim.SGD(net.parameters(), RATE), Points(203, noise)
    sampler: Any = DistributedSampler(data)
    while step < stop:
        sampler.set_epoch(step // 11)
        for batch in list(DataLoader(data, BATCH // PROCESSES, sampler=sampler))[step % 11 :][: stop - step]:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            step += 1
    if RANK == 0:
        save_file(net.state_dict(), folder / "saved")
        (folder / "step").write_text(str(step))
    own = next(iter(DataLoader(Points(53), 53, sampler=DistributedSampler(Points(53), shuffle=False))))
    torch.distributed.all_reduce(loss := net.eval()(**own)["loss"].detach())
    return loss.item() / PROCESSES


def with_lightning(net: Net, folder: Path, noise: float, stop: int) -> float:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> Tensor:
            return net(**batch)["loss"]

        def validation_step(self, batch: Any) -> None:
            self.log("loss", net(**batch)["loss"], sync_dist=True)

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(net.parameters(), RATE)

    (module := Module()).net, saved = net, folder / "saved.ckpt"
    trainer = lightning.Trainer(accelerator="cpu", devices=PROCESSES, max_steps=stop, default_root_dir=folder)
    batches = DataLoader(Points(203, noise), BATCH // PROCESSES, shuffle=True)
    trainer.fit(module, batches, ckpt_path=saved if saved.exists() else None)
    trainer.save_checkpoint(saved)
    return trainer.validate(module, DataLoader(Points(53), BATCH // PROCESSES))[0]["loss"]


def with_trainer(net: Net, folder: Path, noise: float, stop: int) -> float:
    import transformers

    sizes = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], BATCH // PROCESSES)
    plain_sgd = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, max_steps=stop, **plain_sgd, **sizes)
    trainer = transformers.Trainer(net, arguments, train_dataset=Points(203, noise), eval_dataset=Points(53))
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return trainer.evaluate()["eval_loss"]


class PointsTask(Task):
    def dataset(self, split: str) -> Points:
        return Points(203, self.config.model["noise"]) if split == "train" else Points(53)

    def forward(self, batch: Any) -> dict[str, Mean]:
        return {"loss": Mean.of((self.model.layers(batch["x"])[:, 0] - batch["labels"]).square())}


def with_ours(net: Net, folder: Path, noise: float, stop: int) -> float:
    from train import train

    from accelerate_template import load_config

    settings = ["task._target_=benchmarks.frameworks.PointsTask", "model._target_=benchmarks.frameworks.Net"]
    settings += [f"model.noise={noise}", f"train.steps={stop}", f"train.batch_size={BATCH}", "schedule.kind=none"]
    settings += ["run.allow_changes=true", f"run.dir={folder}/run", "wandb.mode=disabled"]
    loss = train(load_config(overrides=settings))["metrics"]["val/loss"]
    net.load_state_dict(load_file(folder / "run" / "model.safetensors"))
    return loss


TRAINERS = {"by hand": by_hand, "lightning": with_lightning, "transformers": with_trainer, "train.py": with_ours}


def launches(name: str, noise: float, stops: list[int], processes: int = 1) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        for stop in stops:
            python("-m", "benchmarks.frameworks", name, folder, str(noise), str(stop), processes=processes, threads=1)
        return json.loads(Path(folder, "found.json").read_text())


def run() -> None:
    if not importlib.util.find_spec("lightning"):
        sys.exit("To compare: pip install lightning")
    rows = []
    for name in TRAINERS:
        resumed, unbroken = launches(name, 0.1, [13, STEPS]), launches(name, 0.1, [STEPS])
        one, two = (launches(name, 0, [STEPS], processes) for processes in (1, 2))
        pairs = [(resumed["weights"], unbroken["weights"]), (one["weights"], two["weights"])]
        gaps = [(torch.tensor(a) - torch.tensor(b)).abs().max().item() for a, b in pairs]
        rows.append([name, *gaps, abs(two["reported"] / two["true"] - 1)])
    print_table(["trainer", "weights, resumed", "weights, two processes", "validation loss, two processes"], rows)


if __name__ == "__main__":
    folder, net = Path(sys.argv[2]), Net(noise := float(sys.argv[3]))
    found: dict[str, Any] = {"reported": TRAINERS[sys.argv[1]](net, folder, noise, int(sys.argv[4]))}
    found["true"] = net.eval()(**next(iter(DataLoader(Points(53), 53))))["loss"].item()
    found["weights"] = nn.utils.parameters_to_vector(net.parameters()).tolist()
    if RANK == 0:
        (folder / "found.json").write_text(json.dumps(found))
