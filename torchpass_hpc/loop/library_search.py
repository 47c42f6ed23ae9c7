"""The search for state in a script that uses the library's loops.

It is the search of transparent mode. It starts from the frame that runs the loop, and leaves to the data
cursor, or to the script's own `load`, the iterators that the loop reads.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, GeneratorType
from typing import Any

from torchpass_hpc import data, frameworks
from torchpass_hpc.catalog import kinds
from torchpass_hpc.data.iterators import TrackedIterator
from torchpass_hpc.data.sources import without_progress_bar
from torchpass_hpc.loop import loop_variables
from torchpass_hpc.search import iterators, scopes
from torchpass_hpc.search.codecs.variables import Roots
from torchpass_hpc.search.exemptions import RegisteredExemptions
from torchpass_hpc.search.script_state import ScriptState
from torchpass_hpc.setup import process
from torchpass_hpc.source import calls, files, user_code
from torchpass_hpc.values import trees
from torchpass_hpc.worker.worker import Worker

_LIBRARY = ("torchpass_hpc.loop.", "torchpass_hpc.worker.", "torchpass_hpc.data.")
_PARTS = "the step loop's source"


class LibrarySearch(RegisteredExemptions):
    """Gives the search its roots, and tells it what the library's loops save by themselves."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker.registry)
        self.sources: list[Iterable[Any]] = []
        """Of the running `tp.epochs` and `tp.steps` loops."""
        self.parts: list[Any] = []
        """Those of the step loop's source, if snapshots hold them for a survivor in a later epoch."""
        self._worker = worker
        self._is_manual_loop = False
        self._loop: tuple[int, int] = (0, 0)
        """The id of the frame that has last asked a loop for an item, and its line."""
        self._read_by_for: set[int] = set()
        self._streams: set[int] = set()
        """The ids of the streams behind the latest source."""

    def end_setup(self, is_manual_loop: bool) -> None:
        self._is_manual_loop = is_manual_loop
        calls.install_builtin()
        frameworks.attach_on_import()
        for module in scopes.own_modules().values():
            files.index(str(module.__file__))
        worker = self._worker
        program = ScriptState(
            self._roots,
            refuse=lambda reason: worker.protection.refuse("history", reason),
            stop=worker.stop_for_mismatch,
        )
        worker.end_setup(is_manual_loop, program, self)

    def note_loop(self) -> None:
        """The script is asking for an item. After a failure the frame may be on another line by then."""
        if frame := user_code.own_caller():
            self._loop = id(frame), frame.f_lineno

    def loop_line(self, frame: FrameType | None) -> int:
        """0 unless it is that frame."""
        return self._loop[1] if id(frame) == self._loop[0] else 0

    def note_source(self, source: Iterable[Any]) -> None:
        self.sources.append(source)
        self._streams = iterators.streams_behind([without_progress_bar(source)])

    def is_saved_elsewhere(self, thing: object) -> bool:
        if isinstance(thing, Iterator):
            is_ours = type(thing) is GeneratorType and _is_library_loop(thing)
            if is_ours or isinstance(thing, TrackedIterator) or id(thing) in self._read_by_for:
                return True
            if any(thing is without_progress_bar(each) for each in self.sources):
                return True
        if kinds.module_of(type(thing)).startswith(_LIBRARY):
            return True
        if not iterators.is_stream(thing) or data.is_stock_loader(thing) or id(thing) in self._streams:
            return False
        return self._is_manual_loop or self._registry.has(thing)

    def stays(self, own: object, saved: object) -> bool:
        """Such as the output folder of a job that resumes another."""
        return process.is_given_anew(own, saved)

    def excuses(self, holders: Sequence[object], labels: Sequence[Any], thing: object) -> bool:
        """The data position is checked by the batch that it leads to."""
        if self._is_manual_loop and _reads_loader(thing):  # Its place is for the script's `load` to find.
            return True
        sources = {
            id(without_progress_bar(each)) for each in self.sources if not data.is_self_contained(each)
        }
        return not sources.isdisjoint(map(id, holders)) or super().excuses(holders, labels, thing)

    def _roots(self) -> Roots:
        frame = user_code.own_caller()
        if self._is_manual_loop:
            self._read_by_for = set(map(id, loop_variables.read_by_for(frame)))
            return scopes.roots(frame)
        roots = scopes.roots(frame, self.loop_line(frame))
        roots[_PARTS] = self.parts
        return roots


def _is_library_loop(generator: Any) -> bool:
    frame = generator.gi_frame
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_LIBRARY)


def _reads_loader(thing: object) -> bool:
    def held_by(node: Any) -> trees.Children:
        if isinstance(node, TrackedIterator):
            return None
        return enumerate(gc.get_referents(node) if isinstance(node, Iterator | FrameType) else ())

    return any(trees.leaves(thing, held_by, depth=3))
