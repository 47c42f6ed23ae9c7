"""What the adapters of all trackers share."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any

from torchpass_hpc.setup import process
from torchpass_hpc.source import user_code
from torchpass_hpc.wire import messages as m

SETUP: m.Boundary = (-1, 0)


class TrackerContext:
    """Where this process is in the job, as far as a tracker has to know."""

    def __init__(self, is_taking_over: bool, tell: Callable[[str], None]) -> None:
        self.tell = tell
        self.boundary = SETUP
        """That the present step began at."""
        self.is_taking_over = is_taking_over
        """Whatever the script logs meanwhile, the job has logged already."""
        self.is_muted = False
        """While a survivor runs the prologue of an epoch again, on its way back to a snapshot."""
        self.prologue_counts: Callable[[], dict[str, int] | None] = lambda: None
        """The snapshot's `counts` while a replacement runs the prologue of an epoch again."""
        self.counts: Counter[str] = Counter()
        """How many runs each place in the script has begun."""
        self.identities: dict[str, Any] = {}
        self._pid = os.getpid()

    def is_own_process(self) -> bool:
        """False in a forked child, whose trackers are left as they are."""
        return os.getpid() == self._pid

    def next_run(self, tracker: str) -> tuple[str, Any]:
        """A key for the run that the script is beginning, and its identity if the job has begun it before."""
        caller = user_code.own_caller()
        code = caller.f_code if caller else None
        site = f"{tracker} run of {code and os.path.basename(code.co_filename)} {code and code.co_name}"
        if (counts := self.prologue_counts()) and site in counts:
            number = counts[site]
        else:
            self.counts[site] = number = self.counts[site] + 1
        key = f"{site} {number}"
        return key, self.identities.get(key) or process.journal().earlier.get(key)

    def remember(self, key: str, identity: Any) -> None:
        """`identity` must be plain JSON. A live replacement needs it before it has a snapshot."""
        self.identities[key] = identity
        process.journal().add(key, identity)


class Tracker(ABC):
    """An adapter. It is made when the script imports the tracker, or a snapshot has a part for it."""

    def __init__(self, context: TrackerContext) -> None:
        self._context = context

    @abstractmethod
    def capture(self) -> Any:
        """Plain values, for a snapshot."""

    @abstractmethod
    def restore(self, saved: Any) -> None:
        """`saved` is None if the tracker was not in use at that snapshot."""

    @abstractmethod
    def take_over(self) -> None:
        """In a new process after `restore`, once the job has agreed to go on with it."""
