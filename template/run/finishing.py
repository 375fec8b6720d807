"""Writes the weights that a run ends with."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..task import Task, build_task, overrides
from ..training.phases import OptimizerGroup, weights_to_use
from ..training.sharding import is_fsdp
from ..utils import WeightEMA, get_param_count, is_main_process, save_model
from ..utils.files import sha256_of
from ..utils.paging import SMALL_MODEL, without_weights
from ..utils.rendezvous import from_main
from ..utils.seeds import derive_seed, reseed
from ..utils.weights import plain_name
from .claims import require_own
from .files import read_json
from .weights import load_finished, set_attributes_from_data


def save_final_weights(
    run: Path, task: Task, optimizers: dict[str, OptimizerGroup], ema: WeightEMA | None
) -> dict[str, str]:
    """Every process must call this. Returns the files' checksums."""
    require_own(run)
    with weights_to_use(task, optimizers):
        save_model(task.exported, run / "model.safetensors")
    if ema:
        require_own(run)
        with ema.applied():
            save_model(task.exported, run / "ema.safetensors")
    elif is_main_process():  # of an earlier finish, before the EMA was turned off
        (run / "ema.safetensors").unlink(missing_ok=True)
    names = ["model.safetensors", "ema.safetensors"][: 2 if ema else 1]
    return from_main(lambda: {name: sha256_of(run / name) for name in names})


def export_task(run: Path, task: Task, last_done: float) -> None:
    """`export` gets a whole model, even if this one is sharded."""

    def export() -> None:
        is_large = is_fsdp(task) and 4 * get_param_count(task) > SMALL_MODEL
        with without_weights() if is_large else nullcontext():  # they are then mapped from the file
            fresh = build_task(task.config, task.assets)
        set_attributes_from_data(fresh, read_json(run / "task.json"))
        load_finished(fresh, run, "model", task.run_info, last_done)
        reseed(derive_seed(task.config.seed, "export"))
        require_own(run)
        fresh.eval().export(run)

    if overrides(task, "export"):
        from_main(export)


class UsedWeights:
    """For a checkpoint: the weights that evaluation saw, where an optimizer trains at another point."""

    def __init__(self, task: Task, optimizers: dict[str, OptimizerGroup]) -> None:
        self.task, self.optimizers = task, optimizers

    def state_dict(self) -> dict[str, Any]:
        with weights_to_use(self.task, self.optimizers) as differ:
            return {plain_name(name): each.detach().clone() for name, each in self.task.named_parameters() if differ}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Training does not need them."""
