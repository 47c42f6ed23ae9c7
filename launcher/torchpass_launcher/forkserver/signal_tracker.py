"""Tells whether the workers already have a signal that the agent is about to pass on.

Slurm may signal every process of a task. Nobody has a reason to single out the server, so a signal that
it gets has reached the workers too.
"""

import signal
import time
from collections.abc import Iterable

MEMORY = 30.0  # longer than the coordinator takes to come back with a signal


class SignalTracker:
    def __init__(self) -> None:
        self._watched: set[int] = set()
        self._seen: list[tuple[int, float]] = []

    def watch(self, signums: Iterable[int]) -> None:
        for signum in signums:
            self._watched.add(signum)
            signal.signal(signum, lambda seen, _: self._seen.append((seen, time.monotonic())))

    def take(self, signum: int) -> bool:
        """True once for each time that the signal has lately come."""
        for entry in self._seen[:]:
            if entry[0] == signum:
                self._seen.remove(entry)
                if time.monotonic() - entry[1] < MEMORY:
                    return True
        return False

    def forget(self) -> None:
        """For new workers, which have had nothing."""
        self._seen.clear()

    def look_away(self) -> None:
        """In a child of the server, whose signals are blocked. Ignoring one would discard it if pending."""
        for signum in self._watched:
            signal.signal(signum, signal.SIG_DFL)
