"""Makes what releases 0.1 and 0.2 had inside a project's package importable from there, though it is the library's now.

Editors and mypy cannot follow this, so it is only for old code.
"""

import functools
import importlib
import json
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

LIBRARY = __name__.partition(".")[0]
OLD_PACKAGES = ("chat", "config", "data", "run", "study", "tables", "training")
# Each old module, and the modules that have its names now. A dot in front stands for the project's own package.
OLD_PLACES = {
    "api": "tools.plan tools.inference tools.report tools.sweep store.trained distributed.accelerator "
    "config.loading compat.v0_2",
    "task": "step.metrics task",
    "optimizer": "step.optimizers",
    "config": "config.schema config.loading",
    "config.command_line": "config.loading",
    "config.schema": "config.schema",
    "data.arrays": "data.datasets",
    "data.batches": "compat.v0_1.batches",
    "data.files": "data.paths",
    "data.sources": "data.paths readers.formats readers.hub readers.records readers.sources compat.v0_1.weights",
    "data.splits": "data.paths",
    "data.spreadsheets": "files",
    **{f"data.{name}": f"readers.{name}" for name in ("cache", "formats", "grids", "hub", "images", "lines")},
    **{f"data.{name}": f"readers.{name}" for name in ("records", "stream", "text", "totals", "workbooks")},
    **{f"tables.{name}": f"tables.{name}" for name in ("columns", "encoding", "noise", "numbers", "reading")},
    **{f"chat.{name}": f"chat.{name}" for name in ("losses", "messages", "models", "turns")},
    "chat.examples": "chat.examples chat.datasets",
    "run.announcements": "compat.v0_1.announcements",
    "run.checkpoints": "store.checkpointer",
    "run.console": "log.console",
    "run.failures": "distributed.shutdown",
    "run.files": "files store.folder",
    "run.folder": "store.folder",
    "run.profiling": "run",
    "run.provenance": "project",
    "run.stopping": "distributed.shutdown",
    "run.tracking": "compat.v0_1.tracking",
    "run.wandb_log": "compat.v0_1.tracking",
    "run.weights": "store.trained compat.v0_1.weights",
    "study.comparison": "tools.comparison",
    "study.grid": "tools.sweep",
    "study.launching": "tools.sweep",
    "study.page": "tools.report",
    "study.records": "tools.comparison",
    **{f"training.{name}": f"compat.v0_1.{name}" for name in ("evaluation", "gradients", "hardware", "optimizers")},
    **{f"training.{name}": f"compat.v0_1.{name}" for name in ("overfit", "progress")},
    "training.muon": ".muon",
    "training.sharding": "distributed.fsdp",
    "utils.console": "log.console",
    "utils.errors": "errors",
    "utils.files": "files",
    "utils.gradients": ".utils.clipping",
    "utils.paging": "distributed.large_models",
    "utils.rendezvous": "distributed.rendezvous",
    "utils.seeds": "data.seeds",
    "utils.shards": "distributed.fsdp",
    "utils.targets": ".utils.ema",
    "utils.timing": ".utils.timer",
    "utils.weights": "modules store.weights",
}
OLD_NAMES = {
    "Checkpoints": "Checkpointer",
    "Stop": "StopRequest",
    "from_main": "run_on_main",
    "main_first": "main_process_first",
    "plan": "plan_sweep",
    "record_launch": "LaunchRecord",
    "replacing": "atomic_write",
}


def keep_old_places(package: str, folder: Path) -> None:
    sys.meta_path.insert(0, _OldPlaces(package, folder))


class _OldPlaces(MetaPathFinder, Loader):
    """A file of the user's own under an old name wins. One of ours that an update has left behind does not."""

    def __init__(self, package: str, folder: Path) -> None:
        self.prefix, self.folder = f"{package}.", folder

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        old = name.removeprefix(self.prefix)
        if not name.startswith(self.prefix) or not (old in OLD_PLACES or old in OLD_PACKAGES):
            return None
        own = PathFinder.find_spec(name, path)
        if own and own.origin and not _is_left_behind(Path(own.origin), self.folder):
            return None
        spec = ModuleSpec(name, self)
        if old in OLD_PACKAGES or (own and own.submodule_search_locations):  # which may hold files of the user's
            spec.submodule_search_locations = [str(self.folder.joinpath(*old.split(".")))]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for place in OLD_PLACES.get(module.__name__.removeprefix(self.prefix), "").split():
            source = importlib.import_module(self.prefix + place[1:] if place[0] == "." else f"{LIBRARY}.{place}")
            names |= {name: value for name, value in vars(source).items() if not name.startswith("__")}
        names |= {old: names[new] for old, new in OLD_NAMES.items() if new in names}


def advice_on_left_files(folder: Path) -> Iterator[str]:
    """`cruft update` deletes the files that have moved, but silently leaves one that the user has edited."""
    for file in sorted(folder.rglob("*.py")):
        if _is_left_behind(file, folder):
            name = file.relative_to(folder.parent)
            place = OLD_PLACES.get(".".join(file.relative_to(folder).with_suffix("").parts), "")
            home = f"{folder.name}{place.replace('.', '/')}.py" if place.startswith(".") else f"the library, {LIBRARY}/"
            yield (
                f"{name} has your edits, but is no longer used: its code has moved to {home}. "
                f"See the edits by `git log -p {name}`, make them there if you still need them, and delete the file"
            )


def _is_left_behind(file: Path, folder: Path) -> bool:
    first_lines = _released_first_lines().get(file.absolute().relative_to(folder).as_posix(), [])
    return any(line.encode() in file.read_bytes() for line in first_lines)


@functools.cache
def _released_first_lines() -> dict[str, list[str]]:
    """Returns how each file that has moved began in the releases. That tells it from a new file of the same name."""
    return json.loads(Path(__file__).with_name("moved_files.json").read_bytes())
