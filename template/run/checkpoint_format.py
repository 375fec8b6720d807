"""One checkpoint on disk: whole tensors in safetensors, the rest in JSON, and a checksum for both."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..utils import RunError, UserError
from ..utils.files import sync
from ..utils.packing import pack, unpack
from ..utils.weights import copies_on_main, write_tensors

FORMAT = 1
TENSORS, STATE, SUMS, KEEP = "tensors.safetensors", "state.json", "SHA256SUMS", "KEEP"
Snapshot = tuple[dict[str, torch.Tensor], str]


def require_known_format(content: dict[str, Any], path: Path) -> None:
    if content.get("format") != FORMAT:
        raise UserError(f"{path} has format {content.get('format')}, and this version reads format {FORMAT}")


def snapshot(state: dict[str, Any]) -> Snapshot:
    """A copy that training cannot change. Every process must call this, and the main one gets the tensors."""
    packed, tensors = pack(state)
    return copies_on_main(tensors), json.dumps({"format": FORMAT, "state": packed})


def write(folder: Path, content: Snapshot, for_good: bool = False) -> None:
    """The folder gets its name only when all of it is on the disk."""
    partial = folder.with_name(f".partial-{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        write_tensors(content[0], partial / TENSORS)
        (partial / STATE).write_text(content[1])
        (partial / SUMS).write_text(_checksums(partial))
        if for_good:
            (partial / KEEP).touch()
        for path in [*partial.iterdir(), partial]:
            sync(path)
        remove(folder)
        partial.rename(folder)
        sync(folder.parent)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise RunError(f"cannot write {folder}: {error.strerror}. Earlier checkpoints are intact.") from None


def remove(folder: Path) -> None:
    if folder.exists():  # it loses its name first, as a folder with that name is complete
        shutil.rmtree(folder.rename(folder.with_name(f".partial-{os.getpid()}-{folder.name}")))


def is_intact(folder: Path) -> bool:
    try:
        return (folder / SUMS).read_bytes() == _checksums(folder).encode()
    except (FileNotFoundError, NotADirectoryError):
        return False


def read(folder: Path, part: str) -> Any:
    """One part of the state, or None if the checkpoint has none of that name."""
    content = json.loads((folder / STATE).read_text())
    require_known_format(content, folder)
    with safe_open(folder / TENSORS, "pt") as tensors:
        # A mapped tensor would keep the file on the disk after it is deleted.
        return unpack(content["state"].get(part), lambda name: tensors.get_tensor(name).clone())


def _checksums(folder: Path) -> str:
    lines = []
    for name in (STATE, TENSORS):
        with (folder / name).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return "".join(lines)
