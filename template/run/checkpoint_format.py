"""One checkpoint on disk: whole tensors in safetensors, the rest in JSON, and a checksum for both."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..utils import RunError, UserError, is_main_process
from ..utils.files import sync
from ..utils.shards import whole
from ..utils.weights import host_copy, write_tensors

FORMAT = 1
TENSORS, STATE, SUMS = "tensors.safetensors", "state.json", "SHA256SUMS"
Snapshot = tuple[dict[str, torch.Tensor], str]


def require_known_format(content: dict[str, Any], path: Path) -> None:
    if content.get("format") != FORMAT:
        raise UserError(f"{path} has format {content.get('format')}, and this version reads format {FORMAT}")


def snapshot(state: dict[str, Any]) -> Snapshot:
    """A copy that training cannot change. Every process must call this, and the main one gets the tensors."""
    tensors = {}

    def pack(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            value = whole(value)
            if is_main_process():
                tensors[name] = host_copy(value)
            return {"$tensor": name}
        if isinstance(value, dict):
            items = {key: pack(item, f"{name}/{key}".lstrip("/")) for key, item in value.items()}
            return items if all(isinstance(key, str) for key in items) else {"$items": list(items.items())}
        if isinstance(value, list | tuple):
            parts = [pack(item, f"{name}/{index}") for index, item in enumerate(value)]
            return parts if isinstance(value, list) else {"$tuple": parts}
        return value

    return tensors, json.dumps({"format": FORMAT, "state": pack(state, "")}, default=lambda number: number.item())


def write(folder: Path, content: Snapshot) -> None:
    """The folder gets its name only when all of it is on the disk."""
    partial = folder.with_name(f".partial-{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        write_tensors(content[0], partial / TENSORS)
        (partial / STATE).write_text(content[1])
        (partial / SUMS).write_text(_checksums(partial))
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
    except FileNotFoundError:
        return False


def read(folder: Path, part: str) -> Any:
    """One part of the state, or None if the checkpoint has none of that name."""
    content = json.loads((folder / STATE).read_text())
    require_known_format(content, folder)

    def unpack(value: Any) -> Any:
        match value:
            case {"$tensor": name}:
                return tensors.get_tensor(name).clone()  # a mapped tensor would keep the deleted file on disk
            case {"$tuple": items}:
                return tuple(map(unpack, items))
            case {"$items": items}:
                return {key: unpack(item) for key, item in items}
            case dict():
                return {key: unpack(item) for key, item in value.items()}
            case list():
                return list(map(unpack, value))
        return value

    with safe_open(folder / TENSORS, "pt") as tensors:
        return unpack(content["state"].get(part))


def _checksums(folder: Path) -> str:
    lines = []
    for name in (STATE, TENSORS):
        with (folder / name).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return "".join(lines)
