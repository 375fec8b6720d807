"""Turns key=a,b into one checked run for each combination."""

import io
import itertools
import math
import re
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from torch.nn.parameter import is_lazy

from ..config import Config, load_config
from ..data.checksums import digest
from ..data.files import is_run
from ..data.fingerprints import fingerprints_of
from ..run.folder import state_of
from ..task import build_task
from ..utils import UserError
from .folders import Folders

MAX_RUNS = 1000


class Job(NamedTuple):
    folder: Path
    arguments: list[str]  # for train.py
    config: Config
    is_finished: bool


def split_values(text: str) -> list[str]:
    """Splits at commas, but not inside brackets, inside a value in quotes, or after a backslash."""
    values, depth = [""], 0
    for token in re.findall(r"""(?<![^,\[{:\s])(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|\\,|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}") and depth > 0)
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += "," if token == "\\," else token
    return values


def plan(files: list[str], overrides: list[str]) -> list[Job]:
    """Every combination, after each has been checked against its folder and its task has been built once."""
    grid = _read_grid(overrides)
    choices = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    configs = [load_config(files, [f"{key}={value}" for key, value in chosen.items()]) for chosen in choices]
    if not configs[0].run.dir:
        raise UserError("a sweep needs run.dir, the folder for its runs")
    if is_run(root := Path(configs[0].run.dir).expanduser()):
        raise UserError(f"run.dir: {root} is a run, and a sweep needs a folder of its own")
    folders = Folders(root, configs)
    jobs, built = [], set()
    for chosen, config in zip(choices, configs, strict=True):
        chosen.pop("run.dir", None)
        folder = folders.choose(config, chosen, [key for key in chosen if len(grid[key]) > 1])
        config = config.model_copy(update={"run": config.run.model_copy(update={"dir": str(folder)})})
        is_finished = state_of(folder, config, fingerprints_of(config.data)) == "finished"
        if not is_finished and (parts := digest([config.task, config.model, config.optim, config.data])) not in built:
            built.add(parts)
            _try_to_build(config)
        settings = [f"{key}={value}" for key, value in (chosen | {"run.dir": str(folder)}).items()]
        jobs.append(Job(folder, [f"--config={file}" for file in files] + settings, config, is_finished))
    return jobs


def _read_grid(overrides: list[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        values = [text] if key == "run.dir" else split_values(text)
        if not equals or key in grid or len(set(values)) < len(values) or (len(values) > 1 and "" in values):
            raise UserError(f"expected each key once, as key=a,b with different values, but got {override!r}")
        grid[key] = values
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise UserError(f"this grid has {count:,} runs, and the limit is {MAX_RUNS:,}")
    return grid


def _try_to_build(config: Config) -> None:
    with redirect_stdout(io.StringIO()):
        task = build_task(config)
        try:
            if not any(map(is_lazy, task.parameters())):
                task.optimizers()
        except UserError:
            raise
        except Exception:  # they may need what `dataset` sets. Any other fault shows in the run
            pass
