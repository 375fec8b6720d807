"""The lines of a text file, compressed or not, in any encoding that people save."""

import bz2
import gzip
import io
import itertools
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet
import pyarrow as pa

from ..errors import UserError
from .cache import remark

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
ENCODING_SAMPLE = 1 << 25  # bytes
MAX_LINE = 1 << 26  # characters
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": pa.input_stream}
TAR = (b"ustar\0", b"ustar ")
UNDECODED = re.compile("[\udc80-\udcff]")


def read_lines(file: Path) -> Iterator[str]:
    """Each ends in a plain newline, except perhaps the last."""
    open_bytes = OPENERS.get(file.suffix.lower(), lambda path: path.open("rb"))
    with open_bytes(file) as content:
        sample = content.read(ENCODING_SAMPLE)
    if sample.startswith((b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1\x15")) or sample[257:263] in TAR:
        raise UserError(f"{file} is an archive or a table: unpack it, or end its name in .gz, .xlsx or .parquet")
    # In capitals, a header such as BMI would pass for the signature of a picture.
    found = chardet.detect(sample.lower(), max_bytes=ENCODING_SAMPLE, include_encodings=ENCODINGS, compat_names=False)
    encoding = "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])
    if not encoding.startswith("utf-8"):
        remark(f"{file} is not in UTF-8, and is read as {encoding.replace('cp', 'windows-').upper()}")
    del sample
    with io.TextIOWrapper(open_bytes(file), encoding, "surrogateescape") as text:
        for number in itertools.count(1):
            if not (line := text.readline(MAX_LINE + 1)):
                return
            if len(line) > MAX_LINE:
                advice = ". Save it as JSON Lines, with one record on each line" if line.startswith(("[", "{")) else ""
                raise UserError(f"{file}, line {number}: longer than the limit of {MAX_LINE:,} characters{advice}")
            if not line.isascii() and UNDECODED.search(line):
                raise UserError(f"{file}, line {number}: a byte does not fit {encoding}: save the file as UTF-8")
            yield line
