"""The record of each launch: its line in launches.jsonl, and a copy of the project's code."""

import filecmp
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..console import note, warn
from ..distributed.devices import precision_name
from ..errors import LIBRARY_FOLDERS
from ..files import digest, write_text
from ..project import __version__, package_files, project_root

if TYPE_CHECKING:
    from accelerate import Accelerator


KEPT_FILES = ["*.py", "configs/**/*.yaml", "pyproject.toml", "constraints.txt"]  # beside the project's package
SECRET_NAME = r"(?:api[_-]?key|access[_-]?key|secret|password|passwd|credential)"
TOKEN_NAME = r"(?<![a-z])token(?![a-z_])"  # most tokens here are a tokenizer's, so the value must look secret too
SECRETS = [  # what the group matches stays
    rf"({SECRET_NAME}\w*[\"']?\s*[=:]\s*[\"'])[^\"'\n]+",
    rf"({TOKEN_NAME}[\"']?\s*[=:]\s*[\"'])(?:[\w+/=.-]{{16,}}|(?=[\w+/=.-]*\d)[\w+/=.-]{{8,}})(?=[\"'])",
    r"(://[^/\s:@]*:)[^/\s@]+(?=@)",
    r"()\b(?-i:hf_|ghp_|github_pat_|wandb_v1_|sk-|AKIA)(?=[\w-]*\d|(?-i:[\w-]*[A-Z]))[\w-]{16,}",
]
UNQUOTED_SECRET = rf"((?:{SECRET_NAME}\w*|{TOKEN_NAME})(?:=|: ))[\w+/=.-]+(?=\s|$)"  # in Python, that would be a name


class LaunchRecord:
    """A launch's line in launches.jsonl, with its command, packages and hardware, and its copy of the code."""

    def __init__(self, run: Path, command: list[str], layout: dict[str, Any]) -> None:
        self.run, self.earlier = run, read_launches(run)
        self.number = len(self.earlier) + 1
        self.previous = self.earlier[-1] if self.earlier else {}
        self.sources: dict[str, bytes] = {}  # as they were when the launch first saw them
        self.redacted: set[str] = set()
        commit = _git("rev-parse", "--verify", "HEAD").strip()
        self.line = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "command": [redact(word, is_python=False) for word in command],
            "commit": commit or None,
            "uncommitted": self._write_patch() if commit else None,
            **layout,
            "host": platform.node(),
            "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
            "cpus": os.cpu_count(),
            "python": platform.python_version(),
            "packages": _installed_packages(),
            "library": __version__,
        }
        self.update_code()
        if changed := self._changed_files(self.previous.get("code_folder"), self.previous.get("code_files", [])):
            note(f"the code has changed since the run's last launch, in {', '.join(changed)}")

    def update_code(self) -> None:
        """Records the modules that have been imported by now. The loop calls it again after the first step."""
        root, imported = project_root(), _imported_files()
        # A resumed launch may import less, as it need not prepare the data.
        imported |= {name: root / name for name in self.previous.get("code_files", []) if (root / name).is_file()}
        others = [file for pattern in KEPT_FILES for file in root.glob(pattern)] + package_files()
        for name, file in ({str(file.relative_to(root)): file for file in others} | imported).items():
            if name not in self.sources and file.is_file():
                self.sources[name] = file.read_bytes()
        self.line["code"] = digest({name: self.sources[name].hex() for name in imported})[:12]
        self.line["code_files"] = sorted(imported)
        self.line["code_folder"] = self._keep_sources()
        self.line["redacted"] = sorted(self.redacted)
        write_text(self.run / "launches.jsonl", "".join(json.dumps(line) + "\n" for line in [*self.earlier, self.line]))

    def _keep_sources(self) -> str:
        """Writes code/N, unless the last launch's folder holds the same files."""
        folder = self.line.get("code_folder") or self.previous.get("code_folder")
        if folder and not self._changed_files(folder, list(self.sources)):
            return str(folder)
        folder = f"code/{self.number}"
        shutil.rmtree(self.run / folder, ignore_errors=True)
        for name in self.sources:
            (self.run / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.run / folder / name).write_bytes(self._to_keep(name))
        return folder

    def _changed_files(self, folder: str | None, names: list[str]) -> list[str]:
        def is_same(name: str) -> bool:
            kept = self.run / str(folder) / name
            return name in self.sources and kept.is_file() and kept.read_bytes() == self._to_keep(name)

        return [name for name in names if not is_same(name)] if folder else []

    def _to_keep(self, name: str) -> bytes:
        text = self.sources[name].decode("latin-1")  # which keeps every byte
        return self._redact(name, text, is_python=name.endswith(".py")).encode("latin-1")

    def _redact(self, name: str, text: str, is_python: bool) -> str:
        if (kept := redact(text, is_python)) != text and name not in self.redacted:
            self.redacted.add(name)
            warn(f"the run's copy of {name} is not exact, as it leaves out what looks like a secret")
        return kept

    def _write_patch(self) -> str | None:
        """Holds the changes to tracked files, and new code and configs, which is where a new task usually is."""
        patterns = ["*.py", "configs/*.yaml", ":!*/code/[0-9]*"]
        new = _git("ls-files", "-z", "--others", "--exclude-standard", "--", *patterns).split("\0")[:-1]
        diff = _git("diff", "HEAD", "--", ".", ":!*.env*", ":!*.pem", ":!*netrc")
        diff += "".join(_git("diff", "--no-index", "--", os.devnull, name) for name in new[:50])
        if not diff:
            return None
        name = f"launch-{self.number}.patch"
        by_file = re.split(r"(?m)^(?=diff --git )", diff)
        kept = [redact(part, is_python=part.partition("\n")[0].endswith(".py")) for part in by_file]
        self.redacted |= {name} if kept != by_file else set()
        write_text(self.run / name, "".join(kept))
        return name


def read_launches(run: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in (run / "launches.jsonl").read_bytes().splitlines()]
    except (OSError, ValueError):
        return []


def changed_files(run: Path) -> list[str]:
    """Returns the files of the run's last launch that are not the same in the project now."""
    launch = (read_launches(run) or [{}])[-1]
    names = [name for name in launch.get("code_files", []) if name not in launch["redacted"]]
    pairs = {name: (run / launch["code_folder"] / name, project_root() / name) for name in names}
    return [name for name, pair in pairs.items() if all(map(Path.is_file, pair)) and not filecmp.cmp(*pair, False)]


def redact(text: str, is_python: bool) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and value in text and re.search(f"{SECRET_NAME}|{TOKEN_NAME}", name, re.IGNORECASE):
            text = text.replace(value, "<redacted>")
    for pattern in SECRETS if is_python else [*SECRETS, UNQUOTED_SECRET]:
        text = re.sub(pattern, r"\1<redacted>", text, flags=re.IGNORECASE)
    return text


def _imported_files() -> dict[str, Path]:
    """Returns the script and the project's imported modules, by their names within the project."""
    root = f"{project_root()}{os.sep}"
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    names = [file for file in files if isinstance(file, str) and file.startswith(root)] + [os.path.abspath(sys.argv[0])]
    return {
        name.removeprefix(root) if name.startswith(root) else os.path.basename(name): Path(name)
        for name in names
        if name.endswith(".py") and not name.startswith(LIBRARY_FOLDERS) and os.path.isfile(name)
    }


def _installed_packages() -> dict[str, str]:
    """Goes by the folders' names, as importlib.metadata takes a second to read them all."""
    names = [info.stem for folder in reversed(sys.path) for info in sorted(Path(folder).glob("*-*.dist-info"))]
    return dict(name.rsplit("-", 1) for name in names)


def _git(*arguments: str) -> str:
    try:
        return subprocess.run(["git", *arguments], capture_output=True, timeout=20).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return ""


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
