"""One checkpoint on disk: tensors in a safetensors file for each shard, the rest in JSON, and a checksum of each."""

import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from ..utils import RunError, UserError, get_rank, is_main_process
from ..utils.files import sha256_of, sync, write_text
from ..utils.packing import pack, unpack
from ..utils.rendezvous import poll
from ..utils.shards import Stored, is_sharded, local_part, shards_of, whole
from ..utils.tensor_files import host_copy, write_in_turn

FORMAT = 2  # format 1 is the case with one shard
STATE, SUMS, KEEP = "state.json", "SHA256SUMS", "KEEP"
OURS = re.compile(rf"{STATE}|{SUMS}|{KEEP}|tensors(-\d+)?\.safetensors|\.DS_Store")


class Snapshot(NamedTuple):
    tensors: dict[str, Tensor]  # this process's
    state: str
    shards: int


def require_known_format(content: dict[str, Any], path: Path) -> None:
    if content.get("format") not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {content.get('format')}, and this version reads up to format {FORMAT}")


def shard_name(shard: int) -> str:
    return f"tensors-{shard}.safetensors" if shard else "tensors.safetensors"


def snapshot(state: dict[str, Any]) -> Snapshot:
    """A copy that training cannot change. Every process must call this. The first shard also has all that is whole."""
    packed, tensors = pack(state)
    in_rows: dict[str, Any] = {name: each for name, each in tensors.items() if _is_in_rows(each)}
    shards = next(map(shards_of, in_rows.values()), 1)
    own = {name: host_copy(local_part(each)) for name, each in in_rows.items() if get_rank() < shards}
    for name, tensor in tensors.items():
        if name not in in_rows:
            full = whole(tensor)  # such as an optimizer's statistic of each column
            own |= {name: host_copy(full)} if is_main_process() else {}
    shapes = {name: list(each.shape) for name, each in in_rows.items()}
    return Snapshot(own, json.dumps({"format": FORMAT, "shards": shards, "sharded": shapes, "state": packed}), shards)


def _is_in_rows(tensor: Any) -> bool:
    return (
        is_sharded(tensor) and tensor.placements[-1].is_shard(0) and not any(p.is_partial() for p in tensor.placements)
    )


def write(folder: Path, content: Snapshot, launch: str, must_give_up: Callable[[], bool]) -> Path:
    """Every process calls this. The main one returns a complete folder, for `publish`.

    They tell each other through files, which needs neither the process group nor the launcher to be alive.
    """
    partial, shard = folder.with_name(f".partial-{folder.name}-{launch}"), get_rank()
    if shard < content.shards:
        partial.mkdir(parents=True, exist_ok=True)
        write_in_turn(content.tensors, file := partial / shard_name(shard), {})
        (draft := partial / f"{shard}.draft").write_text(_checksum(file))
        draft.rename(partial / f"{shard}.sum")  # our last touch, as the main process may now rename the folder
    if is_main_process():
        (partial / STATE).write_text(content.state)
        sync(partial / STATE)
        words = [partial / f"{each}.sum" for each in range(content.shards)]
        wait_until(lambda: all(word.exists() for word in words), must_give_up)
        write_text(partial / SUMS, _checksum(partial / STATE) + "".join(word.read_text() for word in words))
        for word in words:
            word.unlink()
    return partial


def wait_until(condition: Callable[[], bool], must_give_up: Callable[[], bool]) -> None:
    poll(lambda: condition() or must_give_up())
    if not condition():
        raise RunError("another process failed")


def duplicate(source: Path, partial: Path) -> Path:
    """As hard links, where the file system has them."""
    partial.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.name != KEEP and OURS.fullmatch(file.name):
            try:
                os.link(file, partial / file.name)
            except OSError:
                sync(shutil.copyfile(file, partial / file.name))
    return partial


def publish(partial: Path, folder: Path) -> None:
    """A folder gets its name only when all of it is on the disk."""
    for file in _users_files(folder):
        file.rename(partial / file.name)
    sync(partial)
    remove(folder)
    partial.rename(folder)
    sync(folder.parent)


def _users_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*") if not OURS.fullmatch(file.name)]


def remove(folder: Path) -> None:
    if folder.is_symlink() or _users_files(folder):
        raise OSError("it is a link, or holds files that the run did not make")
    if folder.exists():  # it loses its name first, as a folder with that name is complete
        shutil.rmtree(folder.rename(folder.with_name(f".partial-{os.getpid()}-{folder.name}")))


def is_intact(folder: Path, share: int = 0, shares: int = 1) -> bool:
    """Several processes can each check a share of the files."""
    try:
        lines = (folder / SUMS).read_text(errors="replace").splitlines(keepends=True)
        names = [STATE, *map(shard_name, range(len(lines) - 1))]
        if len(lines) != 1 + json.loads((folder / STATE).read_bytes()).get("shards", 1):
            return False
        own = list(zip(lines, names, strict=True))[share::shares]
        return all(line == _checksum(folder / name) for line, name in own)
    except (FileNotFoundError, NotADirectoryError, ValueError, AttributeError):
        return False


def read(folder: Path, part: str, lazily: bool = False) -> Any:
    """One part of the state, or None if the checkpoint has none of that name. `lazily`, its tensors are `Stored`."""
    content = json.loads((folder / STATE).read_text())
    require_known_format(content, folder)
    files = [folder / shard_name(shard) for shard in range(content.get("shards", 1))]
    with safe_open(files[0], "pt") as first:

        def find(name: str) -> Stored:
            if shape := content.get("sharded", {}).get(name):
                return Stored(name, shape, files)
            return Stored(name, first.get_slice(name).get_shape(), files[:1])

        return unpack(content["state"].get(part), lambda name: find(name).read(), find if lazily else None)


def _checksum(path: Path) -> str:
    return f"{sha256_of(path)}  {path.name}\n"
