"""Errors whose message says it all, so that scripts print them as one line, and the parts of such messages."""

import difflib
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

LIBRARY_FOLDERS = (
    f"{Path(__file__).parent}/",
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
)


class UserError(ValueError):
    """A mistake in a command, a config or data. Scripts exit with status 2."""


class RunError(RuntimeError):
    """A run that cannot go on: it diverged, lost a process, or filled the disk. Scripts exit with status 1."""


class ExportError(RunError):
    """An export that could not be written, or that is not the trained model. The run itself is finished."""


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """Returns the end of a message, which names the known dotted key that is nearest to a wrong one."""
    known, wrong = list(known), wrong[:200]
    leaf = wrong.rpartition(".")[2]
    initials = "".join(word[:1] for word in leaf.split("_"))  # learning_rate is lr
    same_leaf = [key for key in known if key.rpartition(".")[2] in (leaf, initials)]
    if wrong == leaf:  # without a section to go by, the first is the most common
        same_leaf = same_leaf[:1]
    nearest = difflib.get_close_matches(wrong, same_leaf or known, n=1, cutoff=0)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def cause_of(error: BaseException) -> str:
    """Returns all that a library says of a fault, on one line and without torch's C++ frames."""
    text = re.split(r"\nException raised from |\nframe #0", str(error))[0]
    return " ".join(text.split()) or type(error).__name__


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Returns the frames of an error's traceback that are neither in this library nor in an installed one."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not frame.filename.startswith(LIBRARY_FOLDERS)]
