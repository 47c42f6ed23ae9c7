"""Records the collectives of a section of the script, and answers a replacement's from that log."""

import functools
import inspect
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import broadcast_files, intercept
from torchpass_hpc.comms.broadcast_files import BroadcastFiles
from torchpass_hpc.comms.stores import STORES, Answers
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import tensors
from torchpass_hpc.values.digest import checksum

_MAX_CALLS = 50_000
_ALWAYS_KEPT_BYTES = 4096
_OVER_LIMIT = "its collectives move more than move.setup_record_limit"

_POLL_INTERVAL = 0.001


@stored_as("collective_call")
@dataclass
class LoggedCall:
    signature: str
    outputs: list[torch.Tensor | str] = field(default_factory=list)
    """A checksum, or a file's name, stands for an output that was too large to keep."""


@stored_as("collective_log")
@dataclass
class CollectiveLog:
    entries: list[LoggedCall] = field(default_factory=list)
    gap: str = ""
    """Why it cannot be replayed, if it cannot."""
    store_answers: Answers | None = None
    """Older stored snapshots lack them."""


_left_out: list[int] = []


@contextmanager
def left_out() -> Iterator[None]:
    """For this thread's collectives in code that a replacement skips."""
    _left_out.append(threading.get_ident())
    try:
        yield
    finally:
        _left_out.remove(threading.get_ident())


class Recorder:
    """A handler that lets each collective run, and logs its outputs."""

    def __init__(
        self,
        limit: int,
        earlier: CollectiveLog | None = None,
        obstacle: Callable[[], str] = str,
        files: BroadcastFiles | None = None,
    ) -> None:
        """After a restart collectives run again, but the store lacks what it held in the `earlier` run."""
        STORES.begin_section(earlier.store_answers if earlier else None, None)
        self.record = CollectiveLog()
        self._room = limit
        self._obstacle = obstacle
        self._files = files
        self._receives: list[_Receive] = []
        intercept.push(self)

    def __call__(self, call: intercept.Call) -> dist.Work | None:
        if threading.get_ident() in _left_out:
            return call.run()
        if reason := self._obstacle():
            try:
                return call.run()
            finally:
                self.give_up(reason)
        entry = LoggedCall(_signature(call))
        self.record.entries.append(entry)
        if self._files and call.name == "broadcast_" and self._is_too_large(call.outputs):
            return self._keep_in_file(self._files, entry, call)
        work = call.run()
        if call.name == "recv_any_source_":
            self.give_up("it receives from any source")
        elif len(self.record.entries) > _MAX_CALLS:
            self.give_up(f"it makes over {_MAX_CALLS} collective calls")
        elif call.name == "recv_" and not work:
            self.give_up("it receives in a batch of NCCL operations")
        elif work and call.name == "recv_":
            # Waiting here would deadlock a script that posts its receives before its sends.
            work = _Receive(work, lambda: self._keep(entry, call.outputs))
            self._receives.append(work)
        elif call.outputs:
            if work:
                work.wait()
            self._keep(entry, call.outputs)
        return work

    def give_up(self, reason: str) -> None:
        if not self.record.gap:
            self.record = CollectiveLog(gap=reason)
            intercept.remove(self)

    def finish(self) -> CollectiveLog:
        if not all(receive.done for receive in self._receives):
            self.give_up("it leaves a receive pending")
        if not self.record.gap:
            intercept.remove(self)
        _outlived.extend(receive for receive in self._receives if not receive.done)
        self.record.store_answers = STORES.end_section()
        return self.record

    def _is_too_large(self, outputs: list[torch.Tensor]) -> bool:
        is_plain = len(outputs) == 1 and tensors.is_strided(outputs[0])
        return is_plain and outputs[0].nbytes > max(self._room, _ALWAYS_KEPT_BYTES)

    def _keep_in_file(
        self, files: BroadcastFiles, entry: LoggedCall, call: intercept.Call
    ) -> dist.Work | None:
        """Nothing is written if all ranks had those values already, as a replacement will too."""
        (output,) = call.outputs
        before = broadcast_files.name_of(output)
        if work := call.run():
            work.wait()
        entry.outputs.append(name := broadcast_files.name_of(output))
        try:
            if name != before:
                files.keep(name, output)
        except OSError as error:
            self.give_up(f"{_OVER_LIMIT}, and the state directory cannot take the rest ({error})")
        return work

    def _keep(self, entry: LoggedCall, outputs: list[torch.Tensor]) -> None:
        for output in outputs:
            size = output.numel() * output.element_size()
            if size <= max(self._room, _ALWAYS_KEPT_BYTES):
                self._room -= size
                entry.outputs.append(output.detach().to("cpu", copy=True))
            else:
                entry.outputs.append(checksum(output))


class Replayer:
    """A handler that runs no collective, and answers each from the log."""

    def __init__(
        self,
        record: CollectiveLog,
        section: str,
        mismatch: Callable[[str], NoReturn],
        files: BroadcastFiles | None = None,
    ) -> None:
        self._files = files
        self._record = record
        self._section = section
        self._next = 0
        self._mismatch = mismatch
        self._siblings = Siblings()  # Only the first to ask, which is the set-up's, has any.
        if record.gap:
            self.give_up(record.gap)
        STORES.begin_section(record.store_answers, mismatch)
        intercept.push(self)

    def __call__(self, call: intercept.Call) -> dist.Work:
        signature = _signature(call)
        if self._next == len(self._record.entries):
            self._differs(signature, "nothing more")
        entry = self._record.entries[self._next]
        if entry.signature != signature:
            self._differs(signature, entry.signature)
        self._next += 1
        self._siblings.meet(call)
        for output, recorded in zip(call.outputs, entry.outputs, strict=True):
            if not isinstance(recorded, str):
                output.detach().copy_(recorded)
            elif self._files and broadcast_files.is_name(recorded):
                if not self._files.fill(recorded, output):
                    self.give_up(f"{_OVER_LIMIT}, and the state directory lacks the rest")
            elif checksum(output) != recorded:
                self.give_up(_OVER_LIMIT)
        return call.finished()

    def give_up(self, reason: str) -> NoReturn:
        self._mismatch(f"{self._section} cannot be replayed: {reason}")

    def finish(self) -> CollectiveLog:
        if self._next < len(self._record.entries):
            self._differs("nothing more", self._record.entries[self._next].signature)
        intercept.remove(self)
        STORES.end_section()
        return self._record

    def _differs(self, found: str, recorded: str) -> NoReturn:
        self._mismatch(
            f"{self._section} does not match its record: call {self._next + 1} is {found}, "
            f"and was {recorded} (does the script now find a checkpoint?)"
        )


def receive_own_broadcasts(is_replaying: Callable[[], bool]) -> None:
    """Makes the source of a replayed object broadcast get back what it sent the first time.

    Its peers still hold that value, a run name or a seed say, not the one that it has just made up.
    """
    broadcast = c10d.broadcast_object_list
    signature = inspect.signature(broadcast)

    @functools.wraps(broadcast)
    def broadcast_or_receive(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        size = dist.get_world_size(arguments.get("group")) if is_replaying() else 0
        if size > 1:
            arguments.update(src=None, group_src=(dist.get_rank(arguments.get("group")) + 1) % size)
        return broadcast(**arguments)

    c10d.broadcast_object_list = dist.broadcast_object_list = broadcast_or_receive


class _Receive(dist.Work):
    def __init__(self, work: dist.Work, on_done: Callable[[], None]) -> None:
        super().__init__()
        self.done = False
        self._work = work
        self._on_done = on_done

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if not self.done:
            self._work.wait(timeout)
            self.done = True
            self._on_done()
        return True


_outlived: list[_Receive] = []
"""torch's handle does not keep the Python half of a `_Receive` alive."""


def _signature(call: intercept.Call) -> str:
    shapes = ", ".join(
        f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        for tensor in (call.outputs if call.name != "send" else call.tensors)
    )
    return f"{call.name.strip('_')}({shapes}) among {call.group.size()} ranks"


class Siblings:
    """Keeps the replacements on one node in step, by a counter each that the agent gives them.

    One may be copying the data to the node's disk, behind a barrier that the others must still wait at. The
    deadline is the one that the job sets for the whole set-up.
    """

    def __init__(self) -> None:
        path, *ranks = os.environ.pop("TORCHPASS_SIBLINGS", "").split() or [""]
        self._ranks = list(map(int, ranks))
        if self._ranks:
            self._own = self._ranks.index(int(os.environ["RANK"]))
            with open(path, "r+b") as file:
                self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def meet(self, call: intercept.Call) -> None:
        if not self._ranks or call.name.startswith(("send", "recv")):
            return
        if set(self._ranks) <= set(dist.get_process_group_ranks(call.group)):
            self._counts[self._own] += 1
            while min(self._counts) < self._counts[self._own]:
                time.sleep(_POLL_INTERVAL)
