"""Pictures of any size and colour mode, decoded once into one memory-mapped array."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..config.schema import Config
from ..console import progress_bar
from ..data.hold_out import digests_of, split_mask
from ..data.parts import split_source
from ..files import sha256_of
from .cache import cached, remark
from .formats import reading
from .labels import find_classes, require_known_classes, without_case
from .picture_sources import labels_of, metadata_files, pictures_of
from .records import Source

DIGITS = Path(__file__).parents[2] / "data" / "digits.csv"
LARGEST_GUESS = 64
GREY = ("1", "L", "LA", "F", "I", "I;16", "I;16B", "I;16L")


def survey(config: Config, size: int | None, crop: bool = False) -> dict[str, Any]:
    """The `size`, `channels` and `classes` of the training pictures. The first two come from a sample.

    Pictures are scaled whole, or with `crop` cut to their central square.
    """
    source = Source(split_source(config, "train") or _digits_as_files())

    def look(_: Path) -> dict[str, Any]:
        labels, sides, modes = labels_of(source, config.data.target, {"classes": [], "metadata": True}), [], set()
        for name, content in pictures_of(source, every=1 + len(labels) // 500):
            with reading(name), Image.open(content) as picture:  # which reads only its header
                sides.append(min(picture.size))
                modes.add(picture.mode)
        classes, gaps = find_classes(Counter(filter(None, labels)), ignores_case=True)
        shape = {"size": size or min(int(np.median(sides)), LARGEST_GUESS), "channels": 1 if modes <= set(GREY) else 3}
        return shape | {"classes": classes, "gaps": gaps, "metadata": True, "ground": "white", "crop": crop}

    return cached([_key_of(source), config.data.target, size, crop], look)[1]


def _key_of(source: Source) -> list[Any]:
    return [source.key, [sha256_of(file) for file in metadata_files(source)]]


def load_images(path: str, target: str | None, assets: dict[str, Any]) -> tuple[np.ndarray, list[Any], list[str]]:
    """Bytes of shape (pictures, channels, size, size); their labels; their names."""
    source, size, channels = Source(path), assets["size"], assets["channels"]

    def decode(folder: Path) -> dict[str, Any]:
        names = []
        with (folder / "pixels").open("wb") as file:
            for name, content in progress_bar(pictures_of(source), f"decoding {path}"):
                with reading(name), Image.open(content) as picture:
                    shown = _as_shown(picture, assets.get("ground")).convert("L" if channels == 1 else "RGB")
                # Runs up to format 3 do not say, and cut them.
                scaled = ImageOps.fit(shown, (size, size)) if assets.get("crop", True) else shown.resize((size, size))
                file.write(np.atleast_3d(np.asarray(scaled)).transpose(2, 0, 1).tobytes())
                names.append(name)
        return {"labels": labels_of(source, target, assets) if target else [], "names": names}

    folder, found = cached([_key_of(source), target, assets], decode)
    pixels = np.memmap(folder / "pixels", np.uint8, "r").reshape(-1, channels, size, size)
    return np.asarray(pixels), found["labels"], found["names"]


def load_split(
    config: Config, split: str, assets: dict[str, Any], needs_labels: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All pictures of the split's source, their class numbers (-1 if unseen), and the indices that are the split."""
    path = split_source(config, split) or _digits_as_files()
    pixels, labels, _ = load_images(path, config.data.target, assets)
    spell = without_case if "gaps" in assets else str
    number = {spell(name): index for index, name in enumerate(assets["classes"])}
    is_unlabelled = np.array([label is None or label in assets.get("gaps", ()) for label in labels])
    if needs_labels and is_unlabelled.any():
        remark(f"{path}: {is_unlabelled.sum():,} pictures have no label, and are left out")
    classes = np.array([-1 if label is None else number.get(spell(label), -1) for label in labels])
    key = [_key_of(Source(path)), assets]
    digests = cached(key, lambda _: digests_of(pixels).tolist())[1]
    rows = np.flatnonzero(split_mask(config, split, np.array(digests, np.uint64)) & ~(is_unlabelled & needs_labels))
    if split == "train" and needs_labels:
        require_known_classes(config, int((classes[rows] < 0).sum()))
    return pixels, classes, rows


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
