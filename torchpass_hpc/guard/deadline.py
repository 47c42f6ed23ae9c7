"""For a step's dealings with the state directory, which may hang."""

import _thread
import threading
from collections.abc import Callable
from contextlib import suppress

_PATIENCE = 5.0

_overdue: threading.Event | None = None


def attempt(work: Callable[[], object]) -> bool:
    """False after an OSError, or if it takes too long. No other work is begun until that one has ended."""
    global _overdue
    if _overdue and not _overdue.is_set():
        return False
    ended, results = threading.Event(), []

    def run() -> None:
        try:
            with suppress(OSError):
                results.append(work())
        finally:
            ended.set()

    try:
        _thread.start_new_thread(run, ())  # Not a `Thread`, which could count as a write in flight.
    except RuntimeError:  # The interpreter is ending.
        run()
    if not ended.wait(_PATIENCE):
        _overdue = ended
    return bool(results)
