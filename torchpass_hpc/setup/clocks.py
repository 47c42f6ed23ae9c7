"""Makes the script's clocks go on from a snapshot, despite another uptime or a wait in the queue.

No value of the script's is changed. A replacement's clocks are shifted instead, and only for the code whose
variables are carried: the user's and the training frameworks'. All other code, with its timeouts, time stamps
and signed requests, reads the true clocks.
"""

import datetime
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchpass_hpc.patching import as_builtin, set_attribute
from torchpass_hpc.setup.clock_uses import END_TIME, Use, use_of
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.setup.libraries import FRAMEWORKS, is_users_frame, package_of

_CALENDAR = {"strftime": 1, "localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0}
"""With the number of arguments that come before the time, which may be left out."""
_SECOND = 10**9
# Bound before any is replaced.
_TRUE = {"time": time.time_ns, "monotonic": time.monotonic_ns, "perf_counter": time.perf_counter_ns}

_NAMERS = {*FRAMEWORKS, "hydra", "loguru", "sacred", "ultralytics"}
_MOST_AT_ONE_PLACE = 8


class Dates:
    """Gives a replacement's set-up the dates that the original's read, so that it names its folders the same.

    Times are in nanoseconds. Background threads read in no fixed order, so they get the true time.
    """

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


class Clocks:
    """How far the script's clocks are from this node's, in nanoseconds."""

    def __init__(self, run: str, dates: Dates, for_seed: Callable[[FrameType | None], int | None]) -> None:
        """`run` names this run of the job. The time between two runs does not count."""
        self._run, self._for_seed = run, for_seed
        self._dates: Dates | None = dates
        """Until the end of the set-up."""
        self._shifts = dict.fromkeys(_TRUE, 0)
        self._first_end = self._end = _end_of_job()

    def install(self, is_replacement: bool) -> None:
        """Before the script can keep a clock under a name of its own."""
        for clock in _TRUE if is_replacement else ["time"]:
            for name, in_seconds in ((clock, True), (f"{clock}_ns", False)):
                setattr(time, name, as_builtin("time", name, self._reader(clock, in_seconds)))
        for name in _CALENDAR:
            setattr(time, name, as_builtin("time", name, self._calendar_reader(name)))
        self._replace_datetimes()
        if timeit := sys.modules.get("timeit"):
            vars(timeit)["default_timer"] = time.perf_counter

    def end_setup(self) -> None:
        self._dates = None

    def capture(self) -> dict[str, Any]:
        readings = {clock: read() + self._shifts[clock] for clock, read in _TRUE.items()}
        return {"run": self._run, "at": _TRUE["time"](), "readings": readings, "end": self._first_end}

    def go_on_from(self, saved: dict[str, Any]) -> None:
        now = _TRUE["time"]()
        # This node's wall clock may be behind the other's.
        pause = max(0, now - saved["at"]) if saved["run"] == self._run else 0
        self._shifts = {clock: saved["readings"][clock] + pause - read() for clock, read in _TRUE.items()}
        self._first_end = saved["end"]
        if abs(self._shifts["time"]) < _SECOND // 1000:  # Only the time between two readings.
            self._shifts["time"] = 0

    def _read(self, clock: str, caller: FrameType | None, is_number: bool) -> int:
        if clock == "time" and is_number and (derived := self._for_seed(caller)):
            return derived
        if (dates := self._dates) and clock == "time":
            return dates.read(_TRUE[clock](), caller, is_number)
        return _TRUE[clock]() + self._shift(clock, caller)

    def _shift(self, clock: str, caller: FrameType | None) -> int:
        shift = self._shifts[clock]
        if not (shift and caller and (package_of(caller) in FRAMEWORKS or is_users_frame(caller))):
            return 0
        use = use_of(caller) if clock == "time" else Use.ELAPSED
        if use is Use.KEPT_DEADLINE and self._first_end and self._end:
            # The script holds the first run's end. This leaves it the time that the present run has left.
            return (self._first_end - self._end) * _SECOND
        return 0 if use in (Use.WRITTEN, Use.TRUE_TIME) else shift

    def _reader(self, clock: str, in_seconds: bool) -> Callable[[], float]:
        def read() -> float:
            reading = self._read(clock, sys._getframe().f_back, is_number=True)
            return reading / _SECOND if in_seconds else reading

        return read

    def _calendar_reader(self, name: str) -> Callable[..., Any]:
        stock, to_tuple = getattr(time, name), time.localtime

        def read(*args: Any) -> Any:
            if not self._dates or len(args) != _CALENDAR[name]:
                return stock(*args)
            seconds = self._read("time", sys._getframe().f_back, is_number=False) // _SECOND
            return stock(*args, to_tuple(seconds) if name in ("strftime", "asctime") else seconds)

        return read

    def _replace_datetimes(self) -> None:
        """`today` needs no help, since it calls `time.time`."""

        def seconds() -> float:
            return self._read("time", sys._getframe(1).f_back, is_number=False) / _SECOND

        def now(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> datetime.datetime:
            return cls.fromtimestamp(seconds(), tz)

        def utcnow(cls: type[datetime.datetime]) -> datetime.datetime:
            return cls.fromtimestamp(seconds(), datetime.timezone.utc).replace(tzinfo=None)

        set_attribute(datetime.datetime, "now", classmethod(now))
        set_attribute(datetime.datetime, "utcnow", classmethod(utcnow))


def _end_of_job() -> int:
    value = os.environ.get(END_TIME, "")
    return int(value) if value.isdecimal() else 0
