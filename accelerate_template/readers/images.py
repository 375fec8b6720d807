"""Pictures of any size and colour mode, decoded once into one memory-mapped array."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..config.schema import Config
from ..console import progress_bar
from ..data.hold_out import split_mask, split_source
from ..errors import UserError
from .cache import cached, remark
from .formats import reading
from .hub import open_dataset
from .records import OF_THE_LIBRARY, Source, require_columns
from .split_names import remark_merged_splits, split_of

DIGITS = Path(__file__).parents[2] / "data" / "digits.csv"
LARGEST_GUESS = 64
GREY = ("1", "L", "LA", "F", "I", "I;16", "I;16B", "I;16L")


def survey(config: Config, size: int | None) -> dict[str, Any]:
    """The `size`, `channels` and `classes` of the training pictures. The first two come from a sample."""
    source = Source(config.data.path or _digits_as_files())

    def look(_: Path) -> dict[str, Any]:
        labels, sides, modes = _labels(source, config.data.target, []), [], set()
        for name, content in _pictures(source, every=1 + len(labels) // 500):
            with reading(name), Image.open(content) as picture:  # which reads only its header
                sides.append(min(picture.size))
                modes.add(picture.mode)
        side, classes = size or min(int(np.median(sides)), LARGEST_GUESS), sorted(set(labels) - {None})  # type: ignore[type-var]
        return {"size": side, "channels": 1 if modes <= set(GREY) else 3, "classes": classes, "ground": "white"}

    return cached([source.key, config.data.target, size], look)[1]


def load_images(path: str, target: str | None, assets: dict[str, Any]) -> tuple[np.ndarray, list[Any], list[str]]:
    """Bytes of shape (pictures, channels, size, size), cut from each one's centre; their labels; their names."""
    source, size, channels = Source(path), assets["size"], assets["channels"]

    def decode(folder: Path) -> dict[str, Any]:
        names = []
        with (folder / "pixels").open("wb") as file:
            for name, content in progress_bar(_pictures(source), f"decoding {path}"):
                with reading(name), Image.open(content) as picture:
                    shown = _as_shown(picture, assets.get("ground")).convert("L" if channels == 1 else "RGB")
                file.write(np.atleast_3d(np.asarray(ImageOps.fit(shown, (size, size)))).transpose(2, 0, 1).tobytes())
                names.append(name)
        remark(f"{path}: {len(names):,} pictures")
        return {"labels": _labels(source, target, assets["classes"]) if target else [], "names": names}

    folder, found = cached([source.key, target, assets], decode)
    pixels = np.memmap(folder / "pixels", np.uint8, "r").reshape(-1, channels, size, size)
    return np.asarray(pixels), found["labels"], found["names"]


def load_split(
    config: Config, split: str, assets: dict[str, Any], needs_labels: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All pictures of the split's source, their class numbers (-1 if unseen), and the indices that are the split."""
    path = split_source(config, split) or _digits_as_files()
    pixels, labels, _ = load_images(path, config.data.target, assets)
    number = {name: index for index, name in enumerate(assets["classes"])}
    is_left_out = np.array([label is None and needs_labels for label in labels])
    if is_left_out.any():
        remark(f"{path}: {is_left_out.sum():,} pictures have no label, and are left out")
    rows = np.flatnonzero(split_mask(config, split, len(pixels)) & ~is_left_out)
    return pixels, np.array([number.get(label, -1) for label in labels]), rows


def _pictures(source: Source, every: int = 1) -> Iterator[tuple[str, Any]]:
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


def _labels(source: Source, target: str, known: list[str]) -> list[str | None]:
    if source.kind == "images":
        return _folder_labels(source, target, set(known))
    next(_pictures(source))
    rows = open_dataset(source.path, False)
    require_columns(source.path, rows.column_names, target)
    labels = rows.data[target].to_pylist()
    if names := getattr(rows.features[target], "names", None):
        return [None if label in (None, -1) else names[label] for label in labels]
    return [None if label is None else str(label) for label in labels]


def _folder_labels(source: Source, target: str, known: set[str]) -> list[str | None]:
    """A picture has none if it lies beside the folders of the classes, or right in a test/ beside train/cat/."""
    root = Path(source.path).expanduser().absolute()
    root = next(folder for folder in [root, *root.parents] if folder.is_dir())  # of a glob too
    paths = [file.absolute().parent.relative_to(root).parts for file in source.files]
    has_splits = any(len(path) > 1 and split_of(path[0]) for path in set(paths))
    strays = {(), *(path for path in set(paths) if has_splits and len(path) == 1 and split_of(path[0]))}
    strays = {path for path in strays if any(paths) and (root.name, *path)[-1] not in known}
    placed = [path or (root.name,) for path in paths if path not in strays]
    remark_merged_splits(root, (path[0] for path in placed if len(path) > 1))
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


def _as_shown(picture: Image.Image, ground: str | None) -> Image.Image:
    """In mode L or RGB, upright, and with `ground` behind what is transparent."""
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode[0] in "IF":  # converting would clip these
        pixels = np.nan_to_num(np.asarray(picture, np.float32)).clip(0)
        whites = {"F": [1, 255, 65535], "I": [255, 65535]}.get(picture.mode, [65535])
        white = next(
            level for level in [*whites, pixels.max()] if pixels.max() <= max(level, 2)
        )  # a filter overshoots 1
        return Image.fromarray((pixels * (256 / (white + 1) if white > 1 else 255)).clip(max=255).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("L" if picture.mode in GREY else "RGB")
    layer = picture.convert("RGBA")
    return (Image.alpha_composite(Image.new("RGBA", layer.size, ground), layer) if ground else layer).convert("RGB")


def _digits_as_files() -> str:
    """The data for when data.path is null."""

    def draw(folder: Path) -> None:
        for index, (*pixels, label) in enumerate(np.loadtxt(DIGITS, np.uint8, delimiter=",", skiprows=1)):
            (folder / str(label)).mkdir(exist_ok=True)
            image = Image.fromarray(np.reshape(pixels, (8, 8)) * np.uint8(15))
            image.resize((24, 24)).save(folder / str(label) / f"{index}.png")

    return str(cached("digits", draw)[0])
