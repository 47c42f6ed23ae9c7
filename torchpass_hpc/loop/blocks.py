"""`with tp.step():` in the script's own loop, where only the script knows how to find its place again.

The snapshot is taken as a block ends, and the job stops as the next one is entered. By then a replacement
has gone the same way from its `load`, and the two processes can be compared.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from torchpass_hpc.loop import data
from torchpass_hpc.loop.loop_variables import loop_variables
from torchpass_hpc.loop.rank import Rank
from torchpass_hpc.loop.rank_state import unobtrusively
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.state import digest, generators
from torchpass_hpc.state.archive import Writer
from torchpass_hpc.state.parts import label
from torchpass_hpc.wire import messages as m

_GENERATORS = "the state of the random generators"
_VARIABLES = "the loop's variable"


@dataclass
class _Stopping:
    order: m.StopAt
    writer: Writer | None


class Blocks:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._count = 0
        self._is_inside = False
        self._stopping: _Stopping | None = None

    def load_if_taking_over(self, names: list[str]) -> None:
        takeover = self._rank.takeover
        if takeover and takeover.plain_loop:
            with takeover.guarded():
                snapshot = takeover.snapshot()
                with unobtrusively():
                    self._rank.state.parts.restore(snapshot, names)
                generators.restore(snapshot.load("generators"))

    @contextmanager
    def block(self, caller: FrameType) -> Iterator[None]:
        if self._is_inside:
            yield
            return
        self._enter(caller)
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False
            self._count += 1
        self._end()

    def _enter(self, caller: FrameType) -> None:
        if self._rank.in_setup:
            self._rank.end_setup(plain_loop=True)
            if self._rank.takeover:
                self._take_over(caller)
            self._rank.coverage.enter("live")
        elif stopping := self._stopping:
            self._stopping = None

            def snapshot() -> Writer:
                assert stopping.writer
                stopping.writer.add("entry", self._entry(caller))
                return stopping.writer

            self._rank.pause(stopping.order, (0, self._count), self._count, snapshot)
            if stopping.writer:
                stopping.writer.close()

    def _end(self) -> None:
        if stop := self._rank.reach((0, self._count)):
            try:
                self._stopping = _Stopping(
                    stop, self._rank.snapshot(None, self._count) if stop.save else None
                )
            except Exception as error:
                self._rank.link.refuse(stop.attempt, describe(error))

    def _entry(self, caller: FrameType) -> dict[str, digest.Digest]:
        """What must be equal in the two processes as they enter the step."""
        entry = {label(name): digest.digest(tree) for name, tree in self._rank.state.capture_parts().items()}
        entry[_GENERATORS] = {
            (name,): repr(digest.digest(state)) for name, state in generators.capture().items()
        }
        entry[_VARIABLES] = loop_variables(caller)
        return entry

    def _take_over(self, caller: FrameType) -> None:
        rank, takeover = self._rank, self._rank.takeover
        assert takeover
        with takeover.guarded():
            snapshot = takeover.snapshot()
            self._count = snapshot.load("place")
            with unobtrusively():
                rank.state.restore_unregistered(snapshot)
                data.restore_loaders(snapshot.load("loaders"), None)
            found = self._entry(caller)
            for what, expected in snapshot.load("entry").items():
                if path := digest.first_difference(expected, found.get(what, {})):
                    raise Refusal(
                        f"on entering step {self._count} in a new process, {what} differs ({path}); "
                        "load must restore the loop and data position, and nothing may change state or draw "
                        "random numbers between tp.register and the loop; or use tp.steps"
                    )
        rank.finish_takeover((0, self._count))
