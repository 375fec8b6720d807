"""A run's weights and the checksums of its data."""

from pathlib import Path
from typing import Any

from ...config.schema import Config
from ...distributed.rendezvous import run_on_main
from ...store.folder import data_checksums
from ...store.trained import export_task, load_checkpoint, load_final_file, open_checkpoint, save_final_weights
from ...store.weights import save_model
from ...task import Task

WEIGHTS = ("final", "best", "ema")


def load_run_weights(task: Task, run: Path, weights: str = "final") -> None:
    if checkpoint := open_checkpoint(run, "the run to load", weights == "best"):
        load_checkpoint(task, checkpoint, weights == "ema")
    else:
        load_final_file(task, run / ("ema.safetensors" if weights == "ema" else "model.safetensors"))


def save_weights(run: Path, task: Task, ema: Any) -> None:
    save_final_weights(run, task, [], None)
    if ema:
        save_model(ema.module.exported, run / "ema.safetensors")
    run_on_main(lambda: export_task(run, task, task.run_info.done))


def data_fingerprints(config: Config) -> dict[str, str]:
    return data_checksums(config.data)
