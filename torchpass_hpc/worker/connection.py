"""A worker's connection to the agent on its node."""

import faulthandler
import os
import signal
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from torchpass_hpc.comms import devices
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.archive_header import set_of
from torchpass_hpc.wire.packets import ChannelClosed, Message, PacketChannel

_AGENT_GONE = 75
_SENT_WHILE_DORMANT = (m.Refused, m.Trained, m.Ending, m.Exiting, m.ExitWaits, m.Listening, m.Tried)
"""They decide whether any script, protected or not, may be started again, or has to be ended."""


class AgentConnection:
    """Owns the socket and the agent's welcome. Any thread may send, and one of its own receives."""

    def __init__(self, address: str, is_dormant: bool = False) -> None:
        self.is_dormant = is_dormant
        """Until the script imports the library. The agent must take it for one that never does."""
        self.before_stacks: Callable[[], None] = lambda: None
        self._held: list[Message] = []
        self._is_lost = False
        name, key = address.split(":")
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        sock.settimeout(None)  # The script may have set a default.
        sock.connect("\0" + name)
        self.agent_pid, owner, _ = struct.unpack(
            "3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        if owner != os.getuid():
            raise ConnectionError(f"torchpass: the socket {name} belongs to user {owner}, not to this job")
        sock.send(bytes.fromhex(key))
        self._channel: PacketChannel[m.ToWorker] = PacketChannel(sock, m.ToWorker)
        # Answered in C, so it works where no Python code can run any more.
        stacks = shared_memory.create()
        faulthandler.register(signal.SIGRTMIN + m.STACK_SIGNAL_OFFSET, stacks)
        faulthandler.register(signal.SIGRTMIN + m.FATAL_STACK_SIGNAL_OFFSET, stacks, chain=True)
        self._channel.send(m.Attach(os.getpid()), [stacks])
        welcome, descriptors = self._channel.receive()
        self.step_digests, self.file_notes, self.step_count, *self.welcome_descriptors = descriptors
        assert isinstance(welcome, m.Welcome)
        self.welcome = welcome
        self.warm_up = [self.welcome_descriptors.pop()] if welcome.has_warm_up else []
        """The descriptor of what the rank's earlier process has left for `WarmUp`, if there is one."""

    def listen(self, on_order: Callable[[m.ToWorker, list[int]], None]) -> None:
        """Calls back on a thread of its own, so that orders are heard in the middle of a step."""

        def receive() -> None:
            self.send(m.Listening(threading.get_native_id()))
            with suppress(ChannelClosed):
                while True:
                    order, descriptors = self._channel.receive()
                    if isinstance(order, m.WriteStacks):
                        self.before_stacks()
                        _write_stacks(descriptors)
                    else:
                        on_order(order, descriptors)
            self._is_lost = True
            if not self.is_dormant:  # Else a program that the script has started may have taken its place.
                os._exit(_AGENT_GONE)  # Nobody could stop this rank any more.

        threading.Thread(target=receive, name="torchpass", daemon=True).start()

    def wake(self) -> bool:
        """False if the connection has been lost in the meantime."""
        if self._is_lost:
            return False
        self.is_dormant = False
        while self._held:
            self.send(self._held.pop(0))
        return True

    def send(self, message: Message, descriptors: tuple[int, ...] = ()) -> None:
        if self.is_dormant and not isinstance(message, _SENT_WHILE_DORMANT):
            if isinstance(message, m.ProtectionReport):  # It replaces those before it.
                self._held = [each for each in self._held if isinstance(each, m.Notice)]
            if isinstance(message, m.ProtectionReport | m.Notice):
                self._held.append(message)
            return
        with suppress(ChannelClosed):
            self._channel.send(message, descriptors)

    def refuse(self, attempt: int, reason: str, restart_would_help: bool = False) -> None:
        self.send(m.Refused(attempt, f"rank {self.welcome.rank}: {shorten(reason)}", restart_would_help))

    def hand_over(
        self, writer: SnapshotWriter, mark: m.SnapshotId | None = None, is_warm_up: bool = False
    ) -> None:
        blocks = writer.finish()
        sizes = {key: block.size for key, block in blocks.items()}
        replica_signature = " ".join(
            sorted({set_of(each.name) for each in writer.replica_slices if each.is_elsewhere})
        )
        descriptors = (writer.local.descriptor, *(block.descriptor for block in blocks.values()))
        self.send(m.SnapshotReady(writer.local.size, mark, sizes, replica_signature, is_warm_up), descriptors)

    def report(self, kind: m.FaultKind, text: str) -> None:
        device = devices.in_use()[0] if kind == "device" and torch.cuda.is_initialized() else None
        self.send(m.Fault(self.welcome.rank, kind, shorten(text), device))

    def close(self) -> None:
        self._channel.close()


def _write_stacks(descriptors: list[int]) -> None:
    for descriptor in descriptors:  # None, if the process has too many files open.
        faulthandler.dump_traceback(descriptor)
        os.close(descriptor)


def shorten(text: str) -> str:
    return text[: m.MAX_REASON].encode(errors="replace").decode()
