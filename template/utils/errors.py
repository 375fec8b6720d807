"""Errors whose message says it all, so that scripts print them without a traceback."""

import difflib
import re
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a command, a config or data. Scripts exit with status 2."""


class RunError(RuntimeError):
    """A run that cannot go on: it diverged, lost a process, or filled the disk. Scripts exit with status 1."""


def did_you_mean(wrong: str, known: Iterable[str]) -> str:
    """The end of a message, naming the known dotted key that is nearest to a wrong one."""
    known, wrong = list(known), wrong[:200]
    leaf = wrong.rpartition(".")[2]
    initials = "".join(word[:1] for word in leaf.split("_"))
    misplaced = [key for key in known if key.rpartition(".")[2] in (leaf, initials)]
    nearest = difflib.get_close_matches(wrong, misplaced[: 1 if wrong == leaf else None] or known, n=1, cutoff=0)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def cause_of(error: BaseException) -> str:
    """All that a library says of a fault, on one line, without torch's C++ frames."""
    text = re.split(r"\nException raised from |\nframe #0", str(error))[0]
    return " ".join(text.split()) or type(error).__name__
