"""The record of each launch: its line in launches.jsonl, with its command, code, packages and hardware."""

import itertools
import json
import os
import platform
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..console import note
from ..distributed.devices import precision_name
from ..files import digest, write_text
from ..project import __version__
from .code import Code, changed_since, git, name_files

if TYPE_CHECKING:
    from accelerate import Accelerator


class LaunchRecord:
    def __init__(self, run: Path, command: list[str], layout: dict[str, Any]) -> None:
        self.run, self.earlier = run, read_launches(run)
        self.previous = self.earlier[-1] if self.earlier else {}
        self.code = Code(self.previous.get("checksums") or self.previous.get("code_files", []))
        self.line = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "command": command,
            "commit": (git("rev-parse", "--verify", "--quiet", "HEAD") or "").strip() or None,
            **layout,
            "host": platform.node(),
            "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
            "cpus": os.cpu_count(),
            "python": platform.python_version(),
            "packages": _installed_packages(),
            "library": __version__,
        }
        self.update_code()
        if changed := changed_since(run, self.previous):
            note(f"the code has changed since the run's last launch, in {name_files(changed)}")

    def update_code(self) -> None:
        """Writes code/N, unless the last launch's folder holds the same files. The loop calls it after a first step."""
        self.code.look()
        folder = self.line.get("code_folder") or self.previous.get("code_folder")
        if not (folder and self.code.is_copied_in(self.run / folder)):
            self.code.copy_to(self.run / (folder := f"code/{len(self.earlier) + 1}"))
        checksums = self.code.checksums_in_use()
        self.line |= {"code": digest(checksums)[:12], "code_folder": folder, "left_out": self.code.left_out}
        self.line["checksums"] = checksums
        write_text(self.run / "launches.jsonl", "".join(json.dumps(line) + "\n" for line in [*self.earlier, self.line]))


def changed_files(run: Path) -> list[str]:
    """Returns the files that any of the run's launches used, and that are not the same in the project now."""
    return list(dict.fromkeys(name for launch in read_launches(run) for name in changed_since(run, launch)))


def earlier_code(run: Path) -> str:
    """Returns the words for a result that today's code did not make, or nothing."""
    changed = changed_files(run)
    return f"of earlier code: {name_files(changed)} changed since" if changed else ""


def code_of(run: Path) -> str:
    """Returns the checksum of the code that trained a run, or those of each code if it changed on the way."""
    launches = [launch for launch in read_launches(run) if "code" in launch]
    codes = [
        launch["code"]
        for launch, following in itertools.pairwise(launches)
        if following["step"] > launch["step"] and _is_other_code(launch, following)
    ]
    return "+".join(codes + [launch["code"] for launch in launches[-1:]])


def _is_other_code(launch: dict[str, Any], following: dict[str, Any]) -> bool:
    if "checksums" not in launch:
        return launch["code"] != following["code"]
    return not launch["checksums"].items() <= following["checksums"].items()  # the later one may import more


def read_launches(run: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in (run / "launches.jsonl").read_bytes().splitlines()]
    except (OSError, ValueError):
        return []


def _installed_packages() -> dict[str, str]:
    """Goes by the folders' names, as importlib.metadata takes a second to read them all."""
    names = [info.stem for folder in reversed(sys.path) for info in sorted(Path(folder).glob("*-*.dist-info"))]
    return dict(name.rsplit("-", 1) for name in names)


def describe_layout(accelerator: "Accelerator", sharded: bool, shares: list[range], step: int) -> dict[str, Any]:
    """Returns the facts of a launch that its bits depend on, for the header and launches.jsonl."""
    device = accelerator.device
    return {
        "step": step,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "precision": precision_name(accelerator.mixed_precision),
        "world_size": accelerator.num_processes,
        "parallelism": None if accelerator.num_processes == 1 else "FSDP" if sharded else "DDP",
        "threads": torch.get_num_threads(),
        "micro_batches": len(shares),
        "micro_batch_size": max(map(len, shares)),
    }
