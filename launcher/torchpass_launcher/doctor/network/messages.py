"""What the doctor and its task on each node say, through srun: that needs neither network nor filesystem."""

import base64
import re
import textwrap
from collections import defaultdict

import msgspec

from torchpass_hpc.wire.messages import Address
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.doctor.findings import Finding

_MARK = "torchpass-doctor"
_PIECE = 600
"""srun keeps a line whole only up to 1,024 bytes."""


class Brief(msgspec.Struct, frozen=True):
    secret: bytes
    settings: Settings
    exports: dict[str, str]
    markers: dict[str, str]
    """For each directory that the nodes must share, a path that the doctor has just made."""


class HostChecked(msgspec.Struct, frozen=True):
    findings: list[Finding]
    addresses: tuple[Address, ...]
    fast: Address | None


class Peers(msgspec.Struct, frozen=True):
    addresses: dict[str, tuple[Address, ...]]


class Reached(msgspec.Struct, frozen=True):
    failures: dict[str, str]


class Sources(msgspec.Struct, frozen=True):
    """For each node, the one to fetch from and its addresses."""

    of: dict[str, tuple[str, tuple[Address, ...]]]


class Rate(msgspec.Struct, frozen=True):
    source: str = ""
    node: str = ""
    bytes_per_second: float = 0.0
    interface: str = ""


class Measured(msgspec.Struct, frozen=True):
    rate: Rate | None = None
    trouble: str = ""
    """Why it failed, or did not take the network that it should."""


def lines(node: str, answer: msgspec.Struct) -> str:
    pieces = textwrap.wrap(base64.b64encode(msgspec.json.encode(answer)).decode(), _PIECE)
    return "".join(f"{_MARK} {node} {piece}\n" for piece in [*pieces, "."])


class Collector:
    """Puts answers together again. A container or a prolog may have printed lines among them."""

    def __init__(self) -> None:
        self.last_other = ""
        self.unstarted: dict[str, str] = {}
        """Why srun could not start its task on each of these nodes."""
        self._pieces: defaultdict[str, str] = defaultdict(str)

    def take(self, line: str) -> tuple[str, bytes] | None:
        """A node and its answer, once that is whole."""
        if failure := re.match(r"srun: error: Task launch for .* failed on node (\S+): (.*)", line):
            self.unstarted[failure[1]] = failure[2]
        match line.split()[-3:]:
            case [mark, node, "."] if mark.endswith(_MARK):
                return node, base64.b64decode(self._pieces.pop(node, ""))
            case [mark, node, piece] if mark.endswith(_MARK):
                self._pieces[node] += piece
            # After a task's own last words, srun only tells its status.
            case [_, *_] if not (self.last_other and line.startswith("srun: ")):
                self.last_other = line.strip()
        return None


def ended_nodes(line: str) -> set[str]:
    """Those whose task has failed, by one of srun's own lines."""
    found = re.match(r"srun: error: (?:([^\s:]+): tasks? \d|Node failure on (\S+))", line)
    return {found[1] or found[2]} if found else set()
