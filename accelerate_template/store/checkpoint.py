"""One checkpoint on disk: a safetensors file for each shard, the rest in JSON, and a checksum of each file.

It is made atomic in `commit`: the folder is written under a temporary name, and renamed when all of it is on the disk.

torch.distributed.checkpoint does not serve. Its metadata is a pickle, it loads a file with a flipped bit, and it loads
into the shapes that it is given, so a list or a buffer that has grown comes back cut short.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..distributed.fsdp import full_tensor, is_sharded_by_rows, local_part, shard_count
from ..errors import UserError
from ..files import fsync, sha256_of, write_text
from ..model.serialize import pack, unpack
from ..model.tensor_files import StoredTensor, TensorFile, host_copy, write_tensors
from ..remote import fetch
from .upgrade import FORMAT, require_known_format, upgrade_manifest, upgrade_part

LATEST, BEST = "checkpoints", "best"  # the two folders of a run that hold checkpoints
ORDERS = "orders"  # the folder of a run with the long orders of epochs that its checkpoints name
STATE, SUMS, KEEP = "state.json", "SHA256SUMS", "KEEP"
OUR_FILES = re.compile(rf"{STATE}|{SUMS}|{KEEP}|tensors(-\d+)?\.safetensors|\.DS_Store")
MOST_OPEN_FILES = 256


class Snapshot(NamedTuple):
    """A copy of a state that training cannot change."""

    tensors: dict[str, Tensor]  # of this rank's shard; the first also has all that is not sharded
    manifest: str
    shards: int


def take_snapshot(state: dict[str, Any], rank: int) -> Snapshot:
    """Copies a rank's part of a state to host memory. Collective if anything is sharded."""
    packed, tensors = pack(state)
    sharded = {name: tensor for name, tensor in tensors.items() if is_sharded_by_rows(tensor)}
    shards = next(map(shard_count, sharded.values()), 1)
    own = {name: host_copy(local_part(tensor)) for name, tensor in sharded.items() if rank < shards}
    for name, tensor in tensors.items():
        if name not in sharded:
            whole = full_tensor(tensor)  # such as an optimizer's statistic of each column
            own |= {name: host_copy(whole)} if rank == 0 else {}
    shapes = {name: list(tensor.shape) for name, tensor in sharded.items()}
    return Snapshot(own, json.dumps({"format": FORMAT, "shards": shards, "sharded": shapes, "state": packed}), shards)


def write_shard(partial: Path, snapshot: Snapshot, shard: int) -> str:
    """Writes one rank's tensors, and returns their line of SHA256SUMS."""
    partial.mkdir(parents=True, exist_ok=True)
    write_tensors(snapshot.tensors, partial / shard_name(shard), {})
    return _checksum_line(partial / shard_name(shard))


def write_manifest(partial: Path, snapshot: Snapshot, shard_checksums: list[str]) -> None:
    (partial / STATE).write_text(snapshot.manifest)
    fsync(partial / STATE)
    write_text(partial / SUMS, _checksum_line(partial / STATE) + "".join(shard_checksums))


def commit(partial: Path, folder: Path) -> None:
    """Gives a complete checkpoint its name, in one atomic rename."""
    for file in _users_files(folder):
        file.rename(partial / file.name)
    fsync(partial)
    remove(folder)
    partial.rename(folder)
    fsync(folder.parent)


def duplicate(source: Path, partial: Path) -> Path:
    """Copies a checkpoint, as hard links where the file system has them."""
    partial.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.name != KEEP and OUR_FILES.fullmatch(file.name):
            try:
                os.link(file, partial / file.name)
            except OSError:
                fsync(shutil.copyfile(file, partial / file.name))
    return partial


def remove(folder: Path) -> None:
    if folder.is_symlink() or _users_files(folder):
        raise OSError("it is a link, or holds files that the run did not make")
    if folder.exists():  # it loses its name first, as a folder with that name is complete
        shutil.rmtree(folder.rename(folder.with_name(f".partial-{os.getpid()}-{folder.name}")))


def is_intact(folder: Path, rank: int = 0, world_size: int = 1) -> bool:
    """Tells whether the files have their checksums. Several ranks can each check a share of them."""
    try:
        lines = fetch(folder / SUMS).read_text(errors="replace").splitlines(keepends=True)
        shards = upgrade_manifest(json.loads(fetch(folder / STATE).read_bytes()))["shards"]
        if len(lines) != 1 + shards:
            return False
        own = list(zip(lines, [STATE, *map(shard_name, range(shards))], strict=True))[rank::world_size]
        return all(line == _checksum_line(fetch(folder / name)) for line, name in own)
    except UserError:  # a store that refuses says nothing of the files
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return False


class Checkpoint:
    """Reads the parts of a checkpoint, of any released format."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = upgrade_manifest(json.loads(fetch(folder / STATE).read_text()))
        require_known_format(self.manifest, folder)
        self.files = [TensorFile(folder / shard_name(shard)) for shard in range(self.manifest["shards"])]

    def keep_open(self) -> "Checkpoint":
        """Lets it be read even if its run, which may be live, deletes it meanwhile."""
        for file in self.files[:MOST_OPEN_FILES]:
            file.keep_open()
        return self

    def read(self, part: str, lazily: bool = False) -> Any:
        """Returns a part, or None if there is none of that name. `lazily`, each tensor is a `StoredTensor`."""
        packed = self.manifest["state"].get(part)
        state = unpack(packed, lambda name: self._find(name).read(), self._find if lazily else None)
        return None if state is None else upgrade_part(part, state)

    def _find(self, name: str) -> StoredTensor:
        if shape := self.manifest["sharded"].get(name):
            return StoredTensor(name, shape, self.files)
        return StoredTensor(name, self.files[0].entries[name][0], self.files[:1])


def list_checkpoints(run: Path, *kinds: str) -> list[Path]:
    """Returns the newest first."""
    found = [path for kind in kinds for path in (run / kind).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -step_of(path))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def is_checkpoint(path: Path) -> bool:
    return path.resolve().parent.name in (LATEST, BEST) and not (path / "config.yaml").exists()


def run_of(path: Path) -> Path:
    """Returns the run folder that a path is, or that it is a checkpoint of."""
    return path.resolve().parents[1] if is_checkpoint(path) else path


def require_intact(checkpoint: Path, key: str) -> None:
    if not is_checkpoint(checkpoint) or not checkpoint.is_dir():
        raise UserError(f"{key}: {checkpoint} is not a checkpoint folder, such as RUN/checkpoints/step-500")
    if not is_intact(checkpoint):
        raise UserError(f"{key}: {checkpoint} is damaged")


def shard_name(shard: int) -> str:
    return f"tensors-{shard}.safetensors" if shard else "tensors.safetensors"


def _users_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*") if not OUR_FILES.fullmatch(file.name)]


def _checksum_line(path: Path) -> str:
    return f"{sha256_of(path)}  {path.name}\n"
