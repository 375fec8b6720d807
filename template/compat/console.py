"""The names of run/console.py."""

from ..run.display import Display, number, scores
from ..utils.console import progress_bar, say, say_table, warn

__all__ = ["Display", "number", "progress_bar", "say", "say_table", "scores", "warn"]
