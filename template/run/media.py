"""The text and pictures of a run's evaluations, as media/KEY/step-N.txt and .png."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from ..utils.files import replacing


def save_media(run: Path, key: str, step: int, content: str | bytes) -> Path:
    names = [quote(name, safe=" ") if name.strip(".") else "%2E" * len(name) for name in key.split("/")]
    file = run.joinpath("media", *names, f"step-{step}.{'txt' if isinstance(content, str) else 'png'}")
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as partial:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
    return file


def find_media(run: Path) -> Iterator[tuple[int, str, Path]]:
    """Each file with its step and its key."""
    for file in sorted((run / "media").rglob("step-*")):
        if found := re.fullmatch(r"step-(\d+)\.(png|txt)", file.name):
            yield int(found[1]), unquote(file.parent.relative_to(run / "media").as_posix()), file
