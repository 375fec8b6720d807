"""Images of any size and colour mode, decoded once into one memory-mapped array."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..config import Config
from ..utils import UserError
from ..utils.console import progress_bar
from .cache import cached
from .sources import fingerprint, load_rows, reading, require_columns, split_mask, split_source

DIGITS = Path(__file__).parents[2] / "data" / "digits.csv"
LARGEST_GUESS = 64


def survey(config: Config, size: int | None) -> dict[str, Any]:
    """The `size`, `channels` and `classes` of the training images. The first two come from a sample."""
    path = config.data.path or _digits_as_files()

    def look(_: Path) -> dict[str, Any]:
        rows, labels = _rows(path, config.data.target)
        sample = [_open(rows[index]["image"]) for index in range(0, len(rows), 1 + len(rows) // 500)]
        usual = int(np.median([min(image.size) for image in sample]))
        channels = 1 if all(image.mode == "L" for image in sample) else 3
        return {"size": size or min(usual, LARGEST_GUESS), "channels": channels, "classes": sorted(set(labels))}

    return cached([fingerprint(path), config.data.target, size], look)[1]


def load_images(path: str, target: str, assets: dict[str, Any]) -> tuple[np.ndarray, list[str], list[str]]:
    """Bytes of shape (images, channels, size, size), cut from each image's centre; their labels; their names."""
    size, channels = assets["size"], assets["channels"]

    def decode(folder: Path) -> dict[str, Any]:
        rows, labels = _rows(path, target)
        names: list[str] = []
        with (folder / "pixels").open("wb") as file:
            for row in progress_bar(rows, f"decoding {path}"):
                image = ImageOps.fit(_open(row["image"]).convert("L" if channels == 1 else "RGB"), (size, size))
                file.write(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).tobytes())
                names.append(row["image"]["path"] or str(len(names)))
        return {"labels": labels, "names": names}

    folder, found = cached([fingerprint(path), path, target, size, channels], decode)
    pixels = np.memmap(folder / "pixels", np.uint8, "r").reshape(-1, channels, size, size)
    return np.asarray(pixels), found["labels"], found["names"]


def load_split(config: Config, split: str, assets: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All images of the split's source, their class numbers (-1 if unseen), and the indices that are the split."""
    pixels, labels, _ = load_images(split_source(config, split) or _digits_as_files(), config.data.target, assets)
    number = {name: index for index, name in enumerate(assets["classes"])}
    classes = np.array([number.get(label, -1) for label in labels])
    return pixels, classes, np.flatnonzero(split_mask(config, split, len(pixels)))


def _rows(path: str, target: str) -> tuple[Any, list[str]]:
    import datasets

    rows = load_rows(path)
    columns = [name for name, feature in rows.features.items() if isinstance(feature, datasets.Image)]
    if not columns:
        raise UserError(f"{path} holds no images")
    require_columns(path, rows.column_names, target)
    names = getattr(rows.features[target], "names", None)
    labels = [names[label] if names else str(label) for label in rows.data[target].to_pylist()]
    rows = rows.select_columns(columns[0]).rename_columns({columns[0]: "image"})
    return rows.cast_column("image", datasets.Image(decode=False)), labels


def _open(cell: dict[str, Any]) -> Image.Image:
    """In mode L or RGB, and upright."""
    with reading(cell["path"]), Image.open(io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"]) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # converting 16 bits would clip them
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("L") if image.mode in ("1", "L", "LA", "F") else image.convert("RGBA").convert("RGB")


def _digits_as_files() -> str:
    """The data for when data.path is null."""

    def draw(folder: Path) -> None:
        for index, (*pixels, label) in enumerate(np.loadtxt(DIGITS, np.uint8, delimiter=",", skiprows=1)):
            (folder / str(label)).mkdir(exist_ok=True)
            image = Image.fromarray(np.reshape(pixels, (8, 8)) * np.uint8(15))
            image.resize((24, 24)).save(folder / str(label) / f"{index}.png")

    return str(cached("digits", draw)[0])
