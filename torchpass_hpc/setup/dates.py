"""Gives a replacement's set-up the dates that the original's read, so that it names its folders the same."""

import os
import threading
from collections import Counter
from types import FrameType

from torchpass_hpc.setup.clock_uses import Use, use_of
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.setup.libraries import FRAMEWORKS, is_users_frame, package_of

_NAMERS = {*FRAMEWORKS, "hydra", "loguru", "sacred", "ultralytics"}
_MOST_AT_ONE_PLACE = 8


class Dates:
    """Times are in nanoseconds. Background threads read in no fixed order, so they get the true time."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._thread = os.getpid(), threading.get_ident()
        self._readings: Counter[str] = Counter()
        self._shift = 0

    def read(self, now: int, caller: FrameType | None, is_number: bool) -> int:
        """Once the original's readings at that place are used up, time runs on from the last one.

        A plain number counts as a date only where it is written out. Otherwise it may feed a watchdog.
        """
        if not caller or self._thread != (os.getpid(), threading.get_ident()):
            return now
        if not (is_users := is_users_frame(caller)) and (is_number or package_of(caller) not in _NAMERS):
            return now
        self._readings[place := f"{caller.f_globals.get('__name__')}:{caller.f_lineno}"] += 1
        key = f"date {self._readings[place]} {place}"
        earlier: int | None = self._journal.earlier.get(key)
        if is_users and (earlier or self._shift):
            use = use_of(caller)
            if use is not Use.WRITTEN and (is_number or use is not Use.ELAPSED):
                return now
        if earlier:
            self._shift = earlier - now
        if self._readings[place] <= _MOST_AT_ONE_PLACE:
            self._journal.add(key, now + self._shift)
        return now + self._shift
