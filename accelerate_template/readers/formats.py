"""Which of a path's files are the data, and in what format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..data.cache import cached_lookup
from ..data.paths import NOT_DATA, SUFFIXES, format_of, list_files, unpacked_name
from ..errors import UserError, cause_of


@cached_lookup
def find_data(path: str | None) -> tuple[str, list[Path]]:
    """The format, and the files that have it. Notes and compressed copies that lie beside the data do not count."""
    files = list_files(path)
    if len(files) < 2:
        return (format_of(files[0]) or "text", files) if files else ("hub", [])
    by_format: dict[str, list[Path]] = {}
    listed = set(files)
    for file in files:
        is_copy = unpacked_name(file) != file and (unpacked_name(file) in listed or unpacked_name(file).exists())
        if (kind := format_of(file)) and not is_copy and not NOT_DATA.fullmatch(file.name):
            by_format.setdefault(kind, []).append(file)
    kinds = [kind for kind in SUFFIXES if kind in by_format]
    if not kinds:
        raise UserError(f"{path} holds no known kind of files, such as .csv, .jsonl, .parquet, .txt or .png")
    if kinds[0] not in ("saved", "images") and len(by_format.keys() - {"workbook"}) > 1:
        found = " and ".join(kinds)
        raise UserError(f"{path} holds {found} files: name the ones to use, as in '{Path(str(path), '*.csv')}'")
    return kinds[0], by_format[kinds[0]]


def other_files(path: str | None) -> list[Path]:
    """Those beside the data of `find_data`, which only the user's task may read."""
    data = set(find_data(path)[1])
    return [file for file in list_files(path) if file not in data and not NOT_DATA.fullmatch(file.name)]


@contextmanager
def reading(path: str | Path | None) -> Iterator[None]:
    """Turns whatever a reader raises into one line that names the data."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot read {path}: {cause_of(error.__cause__ or error)}") from error
