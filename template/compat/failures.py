"""The names of run/failures.py."""

from ..utils.failures import clean_ups, diagnose, run_script

__all__ = ["clean_ups", "explain", "run_script"]


def explain(error: Exception) -> tuple[int, str]:
    failure = diagnose(error)
    return failure.status, f"{failure.traceback}error: {failure.cause}"
