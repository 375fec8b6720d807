"""Which files each split gets: those of its own path, or of the part of a path that is named for it."""

import os
import re
from collections import defaultdict
from pathlib import Path

from ..config.schema import Config
from ..console import note
from ..errors import UserError
from .cache import cached_lookup
from .paths import HUB_NAME, NOT_DATA, Selection, files_if_any, format_of, hub_reader, is_hub_name, unpacked_name

SPLIT = re.compile(r"(?i)(?:.*[_ .-])?(train|val|test)(?:ing|id|idation)?(?:[_ -]?(?:set|data))?(?:[_.-]\d.*)?")


def split_of(name: str) -> str | None:
    """Returns the split that a file or a folder is named for, as train-00001 and test_set are."""
    return found[1].lower() if (found := SPLIT.fullmatch(name)) else None


def split_source(config: Config, split: str) -> str | None:
    """Returns the path of the split "train", "val" or "test". It may stand for only some files: see `find_files`."""
    if split not in ("train", "val", "test"):
        raise UserError(f"this task has the splits train, val and test, but no {split}")
    if split != "train" and (own := own_source(config, split)):
        return own
    if split == "test":
        raise UserError("the split test needs data.test_path")
    if config.hold_out.is_legacy or not config.data.path:
        return config.data.path
    others = tuple(own_source(config, name) for name in ("val", "test") if getattr(config.data, f"{name}_path"))
    return _without(parts_of(config.data.path).get("train", config.data.path), others)


def own_source(config: Config, split: str) -> str | None:
    """Returns the data of "val" or "test", unless there is none apart from the training data."""
    path, is_legacy = getattr(config.data, f"{split}_path"), config.hold_out.is_legacy
    if not path:
        return None if is_legacy or not config.data.path else parts_of(config.data.path).get(split)
    if is_legacy and split == "val":
        return path
    parts = parts_of(path)
    return parts.get(split) or parts.get("val") or parts.get("test") or path


@cached_lookup
def _without(path: str, others: tuple[str | None, ...]) -> str:
    taken = {os.path.realpath(file) for other in others for file in files_if_any(other)}
    files = files_if_any(path) if taken else []
    kept = [file for file in files if os.path.realpath(file) not in taken]
    if len(kept) == len(files) and path not in others:
        return path
    if not any(not NOT_DATA.fullmatch(file.name) for file in kept):
        note(f"{path} is given for training and for evaluation, so those scores are of data that was trained on")
        return path
    note(f"training leaves out the {len(files) - len(kept):,} files of {path} that are for evaluation")
    return Selection.of(path, kept)


@cached_lookup
def parts_of(path: str) -> dict[str, str]:
    """Returns the path of each split, if a folder or a dataset has parts that are named for two splits or more."""
    if hub := is_hub_name(path) and HUB_NAME.fullmatch(path):
        names = [] if hub["split"] else hub_reader().split_names(path)
        start, mark, revision = path.partition("#")
        found = {split: f"{start}@{name}{mark}{revision}" for name in reversed(names) if (split := split_of(name))}
        return found if len(found) > 1 else {}
    files = [file for file in files_if_any(path) if not NOT_DATA.fullmatch(file.name)]
    pictures = [file for file in files if format_of(file) == "images"]
    is_saved = any(format_of(file) == "saved" for file in files)
    files = [file for file in files if format_of(file) == "saved"] if is_saved else pictures or files
    by_split = _by_split(files, are_pictures=bool(pictures)) if len(files) > 1 else {}
    if others := by_split.pop(None, None):
        note(f"{path}: {len(others):,} files are in none of its parts, and are left out, such as {others[0].name}")
    if by_split:
        note(f"{path} has the parts {' and '.join(sorted(map(str, by_split)))}, which are kept apart")
    return {str(split): Selection.of(path, own) for split, own in by_split.items()}


def _by_split(files: list[Path], are_pictures: bool) -> dict[str | None, list[Path]]:
    """Takes the outermost level that has such names. Pictures right in bus/, test/ and train/ are of three classes."""
    skipped = len(Path(os.path.commonpath([file.absolute().parent for file in files])).parts)
    names = [
        file.absolute().parent.parts[skipped:] + (unpacked_name(file).stem,) * (not are_pictures) for file in files
    ]
    for depth in range(max(map(len, names))):
        splits = {name: split_of(name) for name in {own[depth] for own in names if len(own) > depth}}
        are_classes = are_pictures and None in splits.values() and all(len(own) <= depth + 1 for own in names)
        if len(set(splits.values()) - {None}) > 1 and not are_classes:
            by_split = defaultdict(list)
            for file, own in zip(files, names, strict=True):
                by_split[splits[own[depth]] if len(own) > depth else None].append(file)
            return by_split
    return {}
