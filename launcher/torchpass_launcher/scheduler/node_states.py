"""What Slurm says of nodes: through sinfo or pyslurm, or in a file that the site publishes for all jobs."""

import importlib.metadata
import re
import sys
import time
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path
from typing import Literal

import msgspec

from torchpass_launcher import background
from torchpass_launcher.files import replace_file
from torchpass_launcher.protocol.scheduler import Remark, SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.jobs import read_hostlist
from torchpass_launcher.wording import encodable

NEVER = 2**53
"""The start of a floating reservation, which keeps its distance from the present."""

_RESERVATION = re.compile(
    r"^ReservationName=(?P<name>.*?) StartTime=(?P<start>\d+) EndTime=(?P<end>\d+) "
    r".*?\bNodes=(?P<nodes>\S*) .*?\bFlags=(?P<flags>\S*)",
    re.MULTILINE,
)

_PYSLURM_PROGRAM = """\
import sys
del sys.path[0]  # The job's working directory.
import json, pyslurm
wanted = set(sys.argv[1].split(","))
nodes = [node for node in pyslurm.Nodes.load().values() if node.name in wanted]
print(json.dumps({node.name: {"state": node.state, "reason": node.reason or ""} for node in nodes}))
"""

PATIENCE = 3.0
_LONGEST_CAUSE = 200


class NodeState(msgspec.Struct, frozen=True):
    state: str
    """The base state and the flags, such as `mixed+drain`."""
    reason: str = ""

    @property
    def words(self) -> list[str]:
        return re.findall(r"\w+", self.state.lower())


class Maintenance(msgspec.Struct, frozen=True):
    name: str
    start: int
    nodes: frozenset[str]


class NodeStates(msgspec.Struct, frozen=True):
    nodes: dict[str, NodeState]
    maintenance: list[Maintenance]


def ask_sinfo(nodes: Sequence[str] | None) -> dict[str, NodeState]:
    """None for the whole cluster."""
    sinfo = ["sinfo", "--Node", *([] if nodes is None else [f"--nodes={','.join(nodes)}"])]
    try:
        rows = commands.table(sinfo, ["NodeList", "StateComplete", "Reason"])
    except SchedulerError as error:
        if "permission denied" in str(error):
            raise SchedulerError(f"{error}. Under PrivateData, the admins must publish node states") from None
        raise
    return {node: NodeState(state, "" if why == "none" else encodable(why)) for node, state, why in rows}


def read_maintenance() -> list[Maintenance]:
    found = []
    for match in _RESERVATION.finditer(commands.run(["scontrol", "--oneliner", "show", "reservation"])):
        flags = match["flags"].split(",")
        if "MAINT" in flags and int(match["end"]) > time.time():
            start = NEVER if "TIME_FLOAT" in flags else int(match["start"])
            nodes = frozenset(read_hostlist(match["nodes"]))
            found.append(Maintenance(encodable(match["name"]), start, nodes))
    return found


def pyslurm_version() -> str | None:
    try:
        return importlib.metadata.version("pyslurm")
    except importlib.metadata.PackageNotFoundError:
        return None


def ask_pyslurm(nodes: Sequence[str]) -> dict[str, NodeState]:
    """In a child: libslurm has no deadlines, and exits when it is unhappy."""
    output = commands.run([sys.executable, "-c", _PYSLURM_PROGRAM, ",".join(nodes)])
    try:
        return msgspec.json.decode(output, type=dict[str, NodeState])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SchedulerError(f"cannot read its answer: {error}") from None


def _release(version: str) -> list[int]:
    """Slurm's 22.05 is pyslurm's 22.5."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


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


class StateSources:
    """Where a poll gets its answer: the site's file, else pyslurm, else sinfo."""

    def __init__(self, file: StateFile | None = None) -> None:
        self.remarks: list[Remark] = []
        """One for each choice of source, until the caller takes them."""
        self._file = file
        self._has_missed_file = False
        self._uses_pyslurm: bool | None = None

    def read(self, nodes: Sequence[str]) -> NodeStates:
        if self._file:
            try:
                return self._file.read(nodes)
            except SchedulerError as error:
                if not self._has_missed_file:
                    text = f"Slurm is polled while {self._file.path} is of no use: {error}. Tell the admins"
                    self.remarks.append(Remark(text, "warning"))
                self._has_missed_file = True
        return NodeStates(self._ask_slurm(nodes), read_maintenance())

    def _ask_slurm(self, nodes: Sequence[str]) -> dict[str, NodeState]:
        is_first = self._uses_pyslurm is None
        if is_first:
            self._uses_pyslurm = self._chooses_pyslurm()
        if not self._uses_pyslurm:
            return ask_sinfo(nodes)
        try:
            states = ask_pyslurm(nodes)
        except SchedulerError as error:
            # If sinfo fails too, the fault is the controller's, and pyslurm keeps its place.
            states = ask_sinfo(nodes)
            self._uses_pyslurm = False
            cause = str(error)[-_LONGEST_CAUSE:]  # The end of a traceback.
            self.remarks.append(Remark(f"node states come from sinfo: pyslurm failed ({cause})", "info"))
            return states
        if is_first:
            self.remarks.append(Remark("node states come from pyslurm", "quiet"))
        return states

    def _chooses_pyslurm(self) -> bool:
        if not (version := pyslurm_version()):
            self.remarks.append(Remark("node states come from sinfo: pyslurm is not installed", "quiet"))
            return False
        if _release(version) != _release(slurm := commands.run(["scontrol", "--version"]).strip()):
            mismatch = f"pyslurm {version} does not match {slurm}"
            self.remarks.append(Remark(f"node states come from sinfo: {mismatch}", "info"))
            return False
        return True
