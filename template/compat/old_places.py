"""Makes modules that have moved importable from their old places."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any

PACKAGE = __name__.partition(".")[0]
# Where the scripts of release 0.1 look for a module, and where it is.
_MOVED = {
    "data.batches": "compat.batches",
    "run.announcements": "compat.announcements",
    "run.console": "compat.console",
    "run.failures": "compat.failures",
    "run.stopping": "utils.stopping",
    "run.tracking": "compat.tracking",
    "run.wandb_log": "run.trackers",
    "training.evaluation": "compat.evaluation",
    "training.gradients": "compat.gradients",
    "training.hardware": "compat.hardware",
    "training.optimizers": "compat.optimizers",
    "training.overfit": "compat.overfit",
    "training.progress": "compat.progress",
}


class _OldPlaces(MetaPathFinder, Loader):
    """Python asks it last, so a file of your own under an old name still wins."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == PACKAGE and old in _MOVED else None

    def exec_module(self, module: Any) -> None:
        new = _MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{PACKAGE}.{new}")


sys.meta_path.append(_OldPlaces())
