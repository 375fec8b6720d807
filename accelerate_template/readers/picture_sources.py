"""The pictures of a folder or a dataset, and their labels: from a metadata file, the folders' names, or a column."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..data.parts import split_of
from ..data.paths import Selection
from ..errors import UserError
from .cache import remark
from .hub import open_dataset
from .records import OF_THE_LIBRARY, Source, require_columns

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # as in the datasets library's image folders


def pictures_of(source: Source, every: int = 1) -> Iterator[tuple[str, Any]]:
    """Each one's name, and what Pillow can open."""
    if source.kind == "images":
        yield from ((str(file), file) for file in source.files[::every])
        return
    rows = open_dataset(source.path, False) if source.kind in OF_THE_LIBRARY else None
    columns = [name for name, feature in (rows.features if rows else {}).items() if type(feature).__name__ == "Image"]
    if not (rows and columns):
        raise UserError(f"{source.path} holds no images")
    for index in range(0, len(rows), every):
        cell = rows.data[columns[0]][index].as_py()
        yield cell["path"] or str(index), io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"]


def labels_of(source: Source, target: str, assets: dict[str, Any]) -> list[str | None]:
    if source.kind == "images":
        written = _metadata_labels(source, target) if assets.get("metadata") else None  # which came with format 4
        return written or _folder_labels(source, target, set(assets["classes"]))
    next(pictures_of(source))
    rows = open_dataset(source.path, False)
    require_columns(source.path, rows.column_names, target)
    labels = rows.data[target].to_pylist()
    if names := getattr(rows.features[target], "names", None):
        return [None if label in (None, -1) else names[label] for label in labels]
    return [None if label is None else str(label) for label in labels]


def metadata_files(source: Source) -> list[Path]:
    """Returns those beside the pictures or above them, up to the folder that was given."""
    if source.kind != "images":
        return []
    root, folders = _root_of(source), {Path(name).absolute() for name in set(map(os.path.dirname, source.files))}
    folders |= {parent for folder in folders for parent in folder.parents if parent.is_relative_to(root)}
    return sorted(folder / name for folder in folders for name in METADATA if (folder / name).is_file())


def _metadata_labels(source: Source, target: str) -> list[str | None] | None:
    """Returns None if no metadata file has labels, as one with captions has not."""
    labels: dict[str, str] = {}
    for file in metadata_files(source):
        for record in Source(str(file), ["file_name", target], trims=True, with_totals=True):
            columns = [target, "labels", "class", "category", "target"] if target == "label" else [target]
            if column := next(filter(record.name_of, columns), None):
                picture = os.path.normpath(file.parent / record.text("file_name").replace("\\", "/"))
                labels[picture] = re.sub(r"^(\d+)\.0$", r"\1", record.text(column))  # as pandas writes it beside gaps
    if not labels:
        for file in metadata_files(source)[:1]:
            remark(f"{file} has no column {target}, so the labels are the folders' names. data.target names another")
        return None
    return [labels.get(os.path.normpath(file.absolute())) or None for file in source.files]


def _root_of(source: Source) -> Path:
    path = Path(source.path).expanduser().absolute()
    return next(folder for folder in [path, *path.parents] if folder.is_dir())  # of a glob too


def _folder_labels(source: Source, target: str, known: set[str]) -> list[str | None]:
    """A picture has none if it lies beside the folders of the classes, or right in a test/ beside train/cat/."""
    root = _root_of(source)
    paths = [file.absolute().parent.relative_to(root).parts for file in source.files]
    has_splits = isinstance(source.path, Selection) or any(len(path) > 1 and split_of(path[0]) for path in set(paths))
    strays = {(), *(path for path in set(paths) if has_splits and len(path) == 1 and split_of(path[0]))}
    strays = {path for path in strays if any(paths) and (root.name, *path)[-1] not in known}
    placed = [path or (root.name,) for path in paths if path not in strays]
    labels = iter(_level(source, placed, target, known))
    return [None if path in strays else next(labels) for path in paths]


def _level(source: Source, paths: list[tuple[str, ...]], target: str, known: set[str]) -> list[str]:
    """The names of one level of folders. data.target=folder1 is the outermost, and by default it is guessed."""
    levels = [[path[min(depth, len(path) - 1)] for path in paths] for depth in range(max(map(len, paths)))]
    choices = {f"folder{depth}": level for depth, level in enumerate(levels, 1)}
    if target != "label":
        require_columns(source.path, ["label", *choices], target)
        return choices[target]
    if known:
        return max(reversed(levels), key=lambda level: sum(name in known for name in level))
    varied = [names for names in levels if len(set(names)) > 1 and not all(map(split_of, set(names)))]
    named = [names for names in varied if not any(map(str.isdigit, names))] or varied or levels[-1:]
    is_nested = len(set(zip(named[0], named[-1], strict=True))) == len(set(named[-1]))  # cat/tabby, not site/cat
    labels = named[0] if is_nested else named[-1]
    if len(varied) > 1:
        remark(f"the classes are folders such as {labels[0]}. data.target={' or '.join(choices)} chooses the level")
    return labels
