"""Writes a run's predictions. For a table, these are its rows in order, with a column `prediction`."""

from pathlib import Path

import torch
from template.run.console import say
from template.run.failures import run_script
from template.training.hardware import set_up

from template.config.command_line import Parser
from template.run.weights import WEIGHTS, load_task
from template.utils import UserError, world_info_from_env
from template.utils.files import replacing


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("run", help="a run folder")
    parser.add_argument("input", help="a file, a folder or a glob")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="must not exist yet")
    parser.add_argument("--weights", choices=WEIGHTS, default="final")
    parser.add_overrides("laid over the run's config")
    args = parser.parse_intermixed_args()
    output = args.output.expanduser()
    if output.exists():
        raise UserError(f"{output} exists: remove it, or choose another --output")
    if not output.parent.is_dir():
        raise UserError(f"--output: there is no folder {output.parent}")
    if world_info_from_env()[2] > 1:
        raise UserError("predict.py runs in one process")

    task = load_task(args.run, args.weights, args.overrides)
    task.to(set_up(task.config).device)
    with torch.no_grad(), replacing(output) as partial:
        task.predict(args.input, partial)
    say(f"wrote {output}")


if __name__ == "__main__":
    run_script(main)
