"""Makes a series of calls repeatable although training uses the same generators between them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torchpass_hpc.data.attributes import AttributeState, State
from torchpass_hpc.data.cursor import Unknown, attempt, known
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values.rng import FrozenRng

T = TypeVar("T")

LIMIT = 64 << 20
_SCALAR_SIZE = 64


@stored_as("rng_log")
@dataclass(frozen=True)
class RngLog:
    calls: int
    entries: tuple[tuple[int, State], ...]


class RngRecorder:
    """Before a call, notes what a replay would have wrong: a generator that the call draws from and that
    something else has moved, or an attribute that something else has set. Most epochs need one entry.
    """

    def __init__(
        self,
        source_state: AttributeState,
        recording: RngLog | None = None,
        calls: int = 0,
        draws_once: bool = False,
    ) -> None:
        """`draws_once` means that only the first call uses a global generator."""
        self._draws_once = draws_once
        self.calls = calls
        self._source_state = source_state
        self._recorded_calls = recording.calls if recording else 0
        self._entries = dict(recording.entries) if recording else {}
        self._size = sum(map(_size, self._entries.values()))
        self._replay_would_have: State = {}
        self._failure: Unknown | None = None

    def call(self, function: Callable[[], T]) -> T:
        number = self.calls
        self.calls += 1
        if number < self._recorded_calls:
            if number in self._entries:
                self._source_state.apply(self._entries[number])
            return function()
        if self._failure is not None:
            return function()
        state = self._source_state
        capture = state.capture if number and self._draws_once else state.capture_with_globals
        before = attempt(capture)
        try:
            return function()
        finally:
            self._failure = attempt(lambda: self._note(number, known(before), capture()))
            if self._failure is not None:
                self._entries.clear()

    def recording(self) -> RngLog:
        known(self._failure)
        return RngLog(self.calls, tuple(self._entries.items()))

    def _note(self, number: int, before: State, after: State) -> Unknown | None:
        used = [
            path for path, now in after.items() if not isinstance(now, FrozenRng) or now != before.get(path)
        ]
        expected = self._replay_would_have
        entry = {path: before[path] for path in used if before.get(path) not in (None, expected.get(path))}
        expected.update((path, after[path]) for path in used)
        if entry:
            self._entries[number] = entry
            self._size += _size(entry)
        if self._size <= LIMIT:
            return None
        return Unknown(
            "the data source draws from a generator that training draws from too, and this epoch's record of "
            f"that has passed {LIMIT >> 20} MiB. Give the sampler or dataset a generator of its own."
        )


class RecordedIterator:
    def __init__(self, inner: Iterator[Any], recorder: RngRecorder) -> None:
        self._inner, self._recorder = inner, recorder
        # StatefulDataLoader looks for these on its sampler's iterator.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(inner, name):
                setattr(self, name, getattr(inner, name))

    def __iter__(self) -> "RecordedIterator":
        return self

    def __next__(self) -> Any:
        return self._recorder.call(self._inner.__next__)


def _size(entry: State) -> int:
    return sum(len(value.data) if isinstance(value, FrozenRng) else _SCALAR_SIZE for value in entry.values())
