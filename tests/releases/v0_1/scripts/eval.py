"""Evaluates a run on its validation data, or on all of other data given as data.path, and prints one JSON object."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from template.run.console import say, warn
from template.run.failures import run_script
from template.run.wandb_log import WandbLog
from template.training.evaluation import Evaluation
from template.training.hardware import set_up

from template.config.command_line import Parser
from template.data.sources import data_fingerprints
from template.run.files import read_run, strict_json
from template.run.weights import WEIGHTS, load_task
from template.utils.rendezvous import from_main, main_first


def evaluate(run: Path, weights: str, overrides: list[str]) -> dict[str, Any]:
    overrides = [each.replace("data.path=", "data.val_path=", each.startswith("data.path=")) for each in overrides]
    config, saved = read_run(run, overrides)
    accelerator = set_up(config)
    if not any(each.startswith("data.val_path=") for each in overrides):
        key = "data.val_path" if config.data.val_path else "data.path"
        if from_main(lambda: data_fingerprints(config))[key] not in (saved["data"][key], ""):
            warn(f"the content of {key} has changed since training, so these are not the same validation examples")

    task = main_first(lambda: load_task(run, weights, overrides)).to(accelerator.device)
    evaluation = main_first(lambda: Evaluation(task, accelerator))
    metrics = evaluation({"val_ema" if weights == "ema" else "val": task})
    numbers = {key: value for key, value in metrics.items() if not isinstance(value, str)}
    result = numbers | {"val_count": evaluation.count}
    wandb = WandbLog(config, run, "eval")
    wandb.log(result)
    wandb.finish(patience=60)
    return result


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("--weights", choices=WEIGHTS, default="final")
    parser.add_overrides("laid over the run's config")
    args = parser.parse_intermixed_args()
    with redirect_stdout(sys.stderr):
        result = evaluate(args.run.expanduser(), args.weights, args.overrides)
    say(strict_json(result))


if __name__ == "__main__":
    run_script(main)
