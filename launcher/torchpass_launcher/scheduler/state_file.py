"""The file in which a site publishes its nodes' states, so that its jobs need not ask the controller."""

import time
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path
from typing import Literal

import msgspec

from torchpass_launcher import background
from torchpass_launcher.files import replace_file
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler.node_states import NodeStates, ask_sinfo, read_maintenance

PATIENCE = 3.0


class _Published(NodeStates, frozen=True):
    version: Literal[1]
    time: float


def publish(path: Path) -> None:
    """Readers see the old file or the new. If Slurm does not answer, the old one stays and grows stale."""
    asked_at = time.time()
    content = msgspec.json.encode(_Published(ask_sinfo(None), read_maintenance(), 1, asked_at))
    replace_file(path, content, 0o644)


class StateFile:
    def __init__(self, path: str, max_age: float) -> None:
        self.path = path
        self._max_age = max_age
        self._reading: futures.Future[bytes] | None = None

    def read(self, nodes: Sequence[str]) -> NodeStates:
        """Raises SchedulerError unless the file is fresh and knows all of `nodes`."""
        try:
            published = msgspec.json.decode(self._content(), type=_Published)
        except futures.TimeoutError:
            raise SchedulerError("its filesystem does not answer") from None
        except OSError as error:
            raise SchedulerError(f"it cannot be read ({error.strerror})") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise SchedulerError(f"it is not what `torchpass site publish` writes ({error})") from None
        # A time far ahead would keep a dead publisher's last word fresh.
        if abs(time.time() - published.time) > self._max_age:
            raise SchedulerError(f"it was not written in the last {self._max_age:g} s")
        if absent := [node for node in nodes if node not in published.nodes]:
            raise SchedulerError(f"it does not list {absent[0]}")
        return NodeStates({node: published.nodes[node] for node in nodes}, published.maintenance)

    def _content(self) -> bytes:
        """On a thread, and never more than one, which a stalled filesystem may keep for ever."""
        if self._reading and not self._reading.done():
            raise futures.TimeoutError
        self._reading = background.start(Path(self.path).read_bytes)
        return self._reading.result(PATIENCE)
