"""Turns key=a,b into one checked run for each combination, and trains those that are not finished."""

import glob
import io
import itertools
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ..config.loading import Layers, flat_values, load_config, secret_overrides, settings_to_keep
from ..config.schema import FREE_KEYS, Config
from ..config.yaml import dump_yaml
from ..console import say
from ..data.cache import caching_lookups
from ..distributed.stopping import stop_signals
from ..errors import RunError, UserError
from ..files import digest
from ..log.display import format_metrics
from ..log.launches import earlier_code
from ..project import is_run, project_root
from ..redaction import hide_argument, hide_setting
from ..remote import fetch, url_of
from ..store.records import read_json, read_run, without_secrets
from ..store.states import state_of_folder
from ..store.storage import open_runs, storage_of
from ..task import build_task

MAX_RUNS = 1000


class SweepRun(NamedTuple):
    folder: Path
    arguments: list[str]  # for train.py
    config: Config
    is_finished: bool


def run_sweep(
    files: list[str], overrides: list[str], at_once: int | None = None, slurm: bool = False, processes: int = 1
) -> None:
    """Trains every combination of the overrides' values that is not finished yet, here or as a SLURM array."""
    with caching_lookups():
        jobs = plan_sweep(files, overrides)
    root, left = jobs[0].folder.parent, [job for job in jobs if not job.is_finished]
    say(f"{len(jobs)} runs in {root}, {len(left)} of them left to do. To compare them: python report.py {root}")
    for job in jobs:
        if job.is_finished and (doubt := earlier_code(job.folder)):
            say(f"{'finished':>16}  {job.folder.name}  ({doubt})")
    try:
        root.mkdir(parents=True, exist_ok=True)
        if slurm and left:
            submit_array(left, at_once, processes)
        else:
            run_here(left, at_once or 1, processes)
    except OSError as error:
        raise UserError(f"run.dir: cannot write {root}: {error.strerror}") from None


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


def plan_sweep(files: list[str], overrides: list[str]) -> list[SweepRun]:
    """Returns every combination, after each has been checked against its folder and its task has been built once."""
    grid = _read_grid(overrides)
    choices = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    configs = [load_config(files, _as_overrides(chosen)) for chosen in choices]
    if not configs[0].run.dir:
        raise UserError("a sweep needs run.dir, the folder for its runs")
    if is_run(root := open_runs(configs[0].run.dir, depth=1)):
        raise UserError(f"run.dir: {root} is a run, and a sweep needs a folder of its own")
    given = set(Layers([project_root() / "configs" / "default.yaml", *files], _as_overrides(choices[0])).sources)
    folders = Folders(root, configs, given)
    jobs, built = [], set()
    for chosen, config in zip(choices, configs, strict=True):
        chosen.pop("run.dir", None)
        public = dict(hide_argument(override).split("=", 1) for override in _as_overrides(chosen))
        folder = folders.choose(config, public, [key for key in chosen if len(grid[key]) > 1])
        settings = _as_overrides(chosen | {"run.dir": url_of(folder) or str(folder)})
        if is_run(folder):  # whose settings stand where the defaults have changed
            config = load_config(files, settings)
        config = config.model_copy(update={"run": config.run.model_copy(update={"dir": url_of(folder) or str(folder)})})
        is_finished = state_of_folder(folder, config) == "finished"
        if not is_finished and (parts := digest([config.task, config.model, config.optim, config.data])) not in built:
            built.add(parts)
            _dry_run(config)
        jobs.append(SweepRun(folder, [f"--config={file}" for file in files] + settings, config, is_finished))
    return jobs


def _as_overrides(chosen: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in chosen.items()]


def _read_grid(overrides: list[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        values = [text] if key == "run.dir" else split_values(text)
        if not equals or key in grid or len(set(values)) < len(values) or (len(values) > 1 and "" in values):
            raise UserError(f"expected each key once, as key=a,b with different values, but got {override!r}")
        if len({hide_setting(key, value) for value in values}) < len(values):
            raise UserError(f"{key} is a secret, and runs that differ only in that are the same run")
        grid[key] = values
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise UserError(f"this grid has {count:,} runs, and the limit is {MAX_RUNS:,}")
    return grid


def _dry_run(config: Config) -> None:
    with redirect_stdout(io.StringIO()):
        task = build_task(config)
        try:
            if not any(map(is_lazy, task.parameters())):
                task.optimizers()
        except UserError:
            raise
        except Exception:  # they may need what `dataset` sets. Any other fault shows in the run
            pass


class Folders:
    """Finds each run's folder: the one that has its settings already, or a new one that is named for them."""

    def __init__(self, root: Path, configs: list[Config], given: set[str]) -> None:
        """A run is also known by the `given` keys alone, since it keeps its own value of the others."""
        self.root = root
        first, *others = (flat_values(config) for config in configs)
        self.swept = {key for other in others for key in first if other.get(key) != first[key]}
        self.by_settings: dict[str, Path] = {}
        self.existing: dict[Path, dict[str, Any]] = {}
        found = sorted(root / name for name in glob.glob("*/", root_dir=root))
        for folder in sorted(found, key=lambda run: read_json(run / "summary.json").get("status") != "finished"):
            with suppress(UserError, OSError):
                self.existing[folder] = flat_values(read_run(folder)[0])
                self.by_settings.setdefault(self._settings(self.existing[folder]), folder)
        for folder, values in self.existing.items():
            kept = settings_to_keep(configs[0], given, values)
            if not any(f"{key}=" in folder.name for key in kept):  # as in an earlier sweep over that key
                as_new = {key: value for key, value in values.items() if key not in kept}
                self.by_settings.setdefault(
                    self._settings(as_new | {key: first[key] for key in kept.keys() & first}), folder
                )
        self.wanted = {self.by_settings.get(self._settings(flat_values(config))) for config in configs}

    def choose(self, config: Config, chosen: dict[str, str], swept: list[str]) -> Path:
        if known := self.by_settings.pop(self._settings(flat_values(config)), None):
            return known
        folder = self.root / _name({key: chosen[key] for key in swept})
        if folder in self.wanted or (folder in self.existing and not config.run.allow_changes):
            return self.root / _name(chosen)  # which tells it from the run that has the short name
        return folder

    def _settings(self, values: dict[str, Any]) -> str:
        """Returns a checksum of what decides the result, and of what else this sweep varies."""
        return digest(
            {key: value for key, value in values.items() if key in self.swept or not key.startswith(FREE_KEYS)}
        )


def _name(chosen: dict[str, str]) -> str:
    name = ",".join(f"{_plain(key)}={_plain(value)}" for key, value in chosen.items())
    return _plain(name, 200) if len(name.encode()) > 200 else name or "run"


def _plain(text: str, length: int = 40) -> str:
    """Makes text fit for a folder's name, in about so many bytes, and still different from every other text."""
    plain = re.sub(r"[^\w.+-]+", "_", text).encode()[-length:].decode(errors="ignore")
    return text if plain == text else f"{plain.strip('_.')}-{digest(text)[:6]}"


def run_here(jobs: list[SweepRun], at_once: int, processes: int = 1) -> None:
    waiting, running = list(jobs), dict[int, tuple[SweepRun, list[subprocess.Popen[bytes]]]]()

    def stop(*_: object) -> None:
        waiting.clear()
        for _job, ranks in running.values():
            for rank in ranks:
                rank.terminate()

    for number in stop_signals():
        signal.signal(number, stop)
    ended: list[bool] = []
    while waiting or running:
        for slot in range(at_once):
            if slot in running and None not in (statuses := [rank.poll() for rank in running[slot][1]]):
                status = next(filter(None, statuses), 0)
                ended.append(_report(running.pop(slot)[0], status, f"{len(ended) + 1}/{len(jobs)}"))
            if slot not in running and waiting:
                job = waiting.pop(0)
                running[slot] = job, _start(job, _environments(slot, at_once, processes))
        time.sleep(0.05)
    if unfinished := len(jobs) - sum(ended):
        raise RunError(f"{unfinished} of these {len(jobs)} runs did not finish. The same command continues them.")


def _log(job: SweepRun) -> Path:
    return job.folder.with_name(f"{job.folder.name}.log")


def _environments(slot: int, at_once: int, processes: int) -> list[dict[str, str]]:
    """Returns one for each process of a run."""
    env = os.environ | {"SWEEP_PID": str(os.getpid())}  # a run saves and stops if this process is killed
    if gpus := torch.cuda.device_count():
        visible = env.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        own = [visible[(slot * processes + rank) % gpus] for rank in range(min(processes, gpus))]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    if at_once * processes > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // (at_once * processes))))
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    env["WORLD_SIZE"] = str(processes)
    return [env | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def _start(job: SweepRun, environments: list[dict[str, str]]) -> list[subprocess.Popen[bytes]]:
    command = [sys.executable, str(project_root() / "train.py"), *job.arguments]
    with fetch(_log(job)).open("ab") as log:
        return [
            subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log) for env in environments
        ]


def _report(job: SweepRun, exit_status: int, place: str) -> bool:
    storage_of(job.folder.parent).send(_log(job).name)
    summary = read_json(open_runs(url_of(job.folder) or job.folder) / "summary.json")
    if exit_status == 0:
        status, detail = summary.get("status", "failed"), format_metrics(summary.get("metrics", {}))
    else:
        lines = _log(job).read_text(errors="replace").strip().split("\n")
        last_words = next((line for line in reversed(lines) if line.startswith("error: ")), lines[-1])
        status, detail = "failed" if exit_status > 0 else "killed", f"{last_words} (see {_log(job)})"
    say(f"{place:>7} {status:<8}  {job.folder.name}  {detail}")
    return status == "finished"


def _settings_of(config: Config) -> dict[str, Any]:
    settings = without_secrets(config)
    if "kind" not in config.schedule.model_fields_set:  # it is for the task to decide
        del settings["schedule"]["kind"]
    return settings


def submit_array(jobs: list[SweepRun], at_once: int | None, processes: int = 1) -> None:
    if len({tuple(secret_overrides(job.config)) for job in jobs}) > 1:
        raise UserError("--slurm: a setting that holds a secret must be the same in all runs")
    shared = Path("runs") if url_of(jobs[0].folder) else jobs[0].folder.parent  # where the jobs can read
    shared.mkdir(exist_ok=True)
    configs = Path(tempfile.mkdtemp(prefix=".array-", dir=shared)).resolve()
    for index, job in enumerate(jobs):
        (configs / f"{index}.yaml").write_text(dump_yaml(_settings_of(job.config)), encoding="utf-8")
    flags = [f"--array=0-{len(jobs) - 1}" + (f"%{at_once}" if at_once else "")]
    flags += [f"--ntasks={processes}"] if processes > 1 else []
    try:
        env = os.environ | {"SWEEP_CONFIGS": str(configs)}
        script = str(project_root() / "slurm" / "train.sbatch")
        subprocess.run(["sbatch", *flags, script, *secret_overrides(jobs[0].config)], env=env, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"--slurm: cannot submit the array: {getattr(error, 'strerror', 'sbatch failed')}") from None
