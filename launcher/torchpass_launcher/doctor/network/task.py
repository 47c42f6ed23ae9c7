"""The doctor's task on one node, which listens, dials and fetches as an agent would.

It hears its orders and answers them through srun, which needs neither network nor filesystem.
"""

import asyncio
import base64
import os
import re
import socket
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.messages import Address
from torchpass_hpc.wire.packets import Message
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.doctor.findings import Finding, error, ok, warning
from torchpass_launcher.doctor.host import check_host
from torchpass_launcher.errors import FINISHED
from torchpass_launcher.network import addresses, transfer
from torchpass_launcher.network.connection import Connection, dial, serve
from torchpass_launcher.network.transfer import SharedBuffer

_MARK = "torchpass-doctor"
_PIECE = 600
"""srun keeps a line whole only up to 1,024 bytes."""

Order = TypeVar("Order")

_SAMPLE_BYTES = 64 << 20
_DIALS_AT_ONCE = 64
_MEASURING_TIME = 1.0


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


class _Sample(Message, frozen=True):
    pass


def main() -> int:
    with suppress(EOFError):  # The doctor has all that it wants.
        asyncio.run(_answer(os.environ.get("SLURMD_NODENAME") or socket.gethostname()))
    return FINISHED


async def _answer(node: str) -> None:
    def say(answer: msgspec.Struct) -> None:
        print(lines(node, answer), end="", flush=True)

    brief = await _hear(Brief)
    settings, env = brief.settings, {**os.environ, **brief.exports}
    listener, sample = addresses.listen(False, settings.network.port_range), _make_sample()

    async def give(connection: Connection) -> None:
        await connection.receive(_Sample)
        await transfer.send(connection, sample)

    serving = asyncio.create_task(serve(listener, _secret_of(node, brief), give))
    port = listener.getsockname()[1]
    fast = addresses.fast_host(settings.transfer.interface, env, addresses.interfaces())
    findings = [*check_host(settings, node, env), *_check_sharing(brief), *_check_interface(brief)]
    own = tuple(Address(host, port) for host in addresses.own_hosts())
    say(HostChecked(findings, own, Address(fast, port) if fast else None))

    peers = await _hear(Peers)
    say(await _reach({name: ways for name, ways in peers.addresses.items() if name != node}, brief))

    source = (await _hear(Sources)).of.get(node)
    say(await _measure(node, *source, fast, brief) if source else Measured())
    await asyncio.to_thread(sys.stdin.buffer.read)  # Others may still be fetching from here.
    serving.cancel()


async def _hear(kind: type[Order]) -> Order:
    if not (line := await asyncio.to_thread(sys.stdin.buffer.readline)):
        raise EOFError
    return msgspec.json.decode(line, type=kind)


def _secret_of(node: str, brief: Brief) -> bytes:
    """Two nodes may have one address, on a container bridge say, and must not be taken for each other."""
    return brief.secret + node.encode()


def _make_sample() -> SharedBuffer:
    sample, noise = SharedBuffer(shared_memory.create(), _SAMPLE_BYTES), memoryview(os.urandom(1 << 20))
    for offset in range(0, _SAMPLE_BYTES, len(noise)):
        shared_memory.write(sample.descriptor, noise, offset)
    return sample


def _check_sharing(brief: Brief) -> Iterator[Finding]:
    for directory, marker in brief.markers.items():
        if os.access(marker, os.W_OK):
            yield ok("storage", f"{directory} is shared")
        else:
            fix = "Choose a filesystem that all nodes mount for writing. Mount it in the container too."
            yield error("storage", f"{directory} is not shared, or is read-only", fix)


def _check_interface(brief: Brief) -> Iterator[Finding]:
    interface, available = brief.settings.transfer.interface, addresses.interfaces()
    if interface and not available.get(interface):
        others = ", ".join(name for name, hosts in available.items() if hosts and name != "lo")
        yield warning(
            "network", f"transfer.interface is {interface}, which has no address", f"Name one of {others}."
        )


async def _reach(peers: dict[str, tuple[Address, ...]], brief: Brief) -> Reached:
    failures, turn = {}, asyncio.Semaphore(_DIALS_AT_ONCE)

    async def reach(name: str) -> None:
        async with turn:
            try:
                (await dial(peers[name], _secret_of(name, brief))).close()
            except OSError as failure:
                failures[name] = str(failure)

    await asyncio.gather(*map(reach, peers))
    return Reached(failures)


async def _measure(
    node: str, source: str, ways: Sequence[Address], fast: str | None, brief: Brief
) -> Measured:
    secret, streams = _secret_of(source, brief), brief.settings.transfer.streams
    try:
        # An address that does not answer must not count against the rate.
        trial = await dial(ways, secret)
        way = [each for each in ways if each.host == trial.remote_host] or ways
        trial.close()
        began, fetched = time.monotonic(), 0
        while not fetched or time.monotonic() < began + _MEASURING_TIME:
            piece, host = await transfer.fetch(way, secret, _Sample(), streams)
            fetched += piece.size
    except OSError as failure:
        return Measured(trouble=f"a transfer from {source} fails: {failure}")
    rate = Rate(source, node, fetched / (time.monotonic() - began), addresses.interface_of(host))
    meant = addresses.interface_of(fast or host)
    is_detour = meant != rate.interface
    return Measured(rate, f"state from {source} comes over {rate.interface}, not {meant}" * is_detour)
