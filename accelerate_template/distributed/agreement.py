"""Calls that all ranks must make alike, and faults that they must meet together."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import RunError, UserError
from .rendezvous import Job, run_on_each


class OtherRankFailed(RunError):
    """The rank that has the cause reports it."""


def begin_stage() -> None:
    """Call it before collectives, so that a rank which waits in `require_on_all` sees that this one will not come."""
    if Job.current:
        Job.current.stage += 1


def require_on_all(call: str, *details: int) -> None:
    """Waits until all ranks have made this call of the user's, and raises if one has gone on without it."""
    if not (job := Job.current):
        return
    refusal = UserError(f"rank {job.rank} called {call}, and another process did not. All must call it alike")

    def watch(key: str) -> None:
        if job.is_next_rank_ahead() and not job.store.check([key]):
            raise refusal

    if any(theirs != [call, *details] for theirs in run_on_each(lambda: [call, *details], watch)):
        raise refusal


@contextmanager
def failing_together() -> Iterator[None]:
    """Makes a fault in a block without collectives one of all ranks. Under FSDP it takes them all to save.

    It waits for a slow rank, as a collective would not.
    """
    try:
        yield
    except Exception:
        run_on_each(lambda: True)
        raise
    if any(run_on_each(lambda: False)):
        raise OtherRankFailed("another process failed")
