"""Carries a piece of a snapshot to or from another node's worker, over the backend that the job trains with.

The two workers make a group of their own for it. Their agents compare the checksums, and fall back on TCP.
"""

import atexit
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
import xxhash

from torchpass_hpc.comms import devices, gloo, interruptible, nccl
from torchpass_hpc.comms.backends import Backend
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.values import tensors
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.worker.connection import AgentConnection, shorten

_CHUNK_BYTES = 32 << 20
"""All that a transfer takes of a GPU's memory, beside NCCL's own buffers."""
_ROOM_BYTES = 1 << 30
"""What must be free on the GPU for a communicator."""
_CHECKSUM_THREADS = 4
"""One thread's SHA-256 is slower than TCP."""
_LEAST_TOUCH_RATE = 5e8
"""Bytes a second at which a receiver gets fresh pages."""
_SENDER, _RECEIVER = 0, 1
_POLL_INTERVAL = 0.0002
_EXIT_PATIENCE = 10.0


class FabricTransfers:
    """The connection's thread calls `obey`. Each transfer has a thread, so the script waits for none."""

    def __init__(self, connection: AgentConnection, communicators: Callable[[], list[nccl.Backend]]) -> None:
        self._connection, self._communicators = connection, communicators
        self._ended = 0
        """The latest attempt that is past its transfers. The script may be training again."""
        self._threads: list[threading.Thread] = []
        atexit.register(self._join)

    def obey(self, order: m.ToWorker, descriptors: list[int]) -> None:
        if isinstance(order, m.Abort | m.Cancel | m.Restore | m.Commit | m.Leave):
            self._ended = max(self._ended, order.attempt)
        elif isinstance(order, m.Transfer):
            if order.attempt > self._ended:  # A parked rank has none of the script's operations left to end.
                interruptible.resume()
            thread = threading.Thread(target=self._run, args=(order, descriptors[0]), daemon=True)
            thread.start()
            self._threads = [*(each for each in self._threads if each.is_alive()), thread]

    def _run(self, order: m.Transfer, descriptor: int) -> None:
        try:
            like = next(iter(self._communicators()), None)
            memory = torch.frombuffer(shared_memory.touch(descriptor, order.size), dtype=torch.uint8)
            checksum = self._carry(order, memory, like)
            reply = m.Transferred(order.name, "gloo" if like is None else "nccl", checksum)
        except Exception as error:
            failure = f"rank {self._connection.welcome.rank}: {shorten(describe(error))}"
            reply = m.Transferred(order.name, failure=failure)
        finally:
            os.close(descriptor)
        self._connection.send(reply)

    def _carry(self, order: m.Transfer, memory: torch.Tensor, like: nccl.Backend | None) -> str:
        """Returns the checksum of the host's memory, so it covers both GPUs and all that lies between."""
        self._check(order)
        device = torch.device("cpu") if like is None else _prepare_gpu()
        timeout = timedelta(seconds=order.patience)
        store = dist.TCPStore(order.store.host, order.store.port, is_master=False, timeout=timeout)
        # Nothing can end NCCL's wait for a peer that never connects.
        self._meet(order, store, "ready", order.patience + order.size / _LEAST_TOUCH_RATE)
        with ThreadPoolExecutor(_CHECKSUM_THREADS) as pool, _connected(store, order, like, device) as backend:
            buffer = torch.empty(min(order.size, _CHUNK_BYTES), dtype=torch.uint8, device=device)
            checksums = []
            for part in memory.split(_CHUNK_BYTES):
                chunk = buffer[: len(part)]
                if order.is_sender:
                    self._finish(order, backend.send([chunk.copy_(part)], _RECEIVER, 0), device)
                else:
                    self._finish(order, backend.recv([chunk], _SENDER, 0), device)
                    part.copy_(chunk)
                checksums.append(pool.submit(_checksum, part, order.holds_pickles))
            # Closing a backend drops what is still on its way.
            self._meet(order, store, "done", order.patience)
        return hashlib.sha256(b"".join(each.result() for each in checksums)).hexdigest()

    def _meet(self, order: m.Transfer, store: dist.Store, stage: str, patience: float) -> None:
        """Returns once the peer has come as far. The store's own methods would count as the script's."""
        keys = {is_sender: f"{order.name}/{stage}/{is_sender}" for is_sender in (False, True)}
        dist.Store.set(store, keys[order.is_sender], "")
        self._wait_until(order, lambda: dist.Store.check(store, [*keys.values()]), patience)

    def _finish(self, order: m.Transfer, work: dist.Work, device: torch.device) -> None:
        """gloo's wait has a deadline. NCCL's would tie the script's stream to a kernel that may not end."""
        if device.type != "cpu":
            self._wait_until(order, work.is_completed, order.patience)
        work.wait()
        self._check(order)

    def _wait_until(self, order: m.Transfer, is_done: Callable[[], bool], patience: float) -> None:
        deadline = time.monotonic() + patience
        while not is_done():
            self._check(order)
            if time.monotonic() > deadline:
                raise Refusal(f"its peer has been silent for {patience:.0f} s")
            time.sleep(_POLL_INTERVAL)

    def _check(self, order: m.Transfer) -> None:
        if order.attempt <= self._ended:
            raise Refusal("the transfer is called off")

    def _join(self) -> None:
        # A thread that comes back from torch's C++ while Python shuts down aborts the process.
        for thread in self._threads:
            thread.join(_EXIT_PATIENCE)


def _checksum(part: torch.Tensor, holds_pickles: bool) -> bytes:
    memory = tensors.memory(part)
    return hashlib.sha256(memory).digest() if holds_pickles else xxhash.xxh3_128_digest(memory)


def _prepare_gpu() -> torch.device:
    """The script's, though a stray tensor may lie on another. NCCL cannot use what torch has cached."""
    if not nccl.is_watchdog_lenient():
        raise Refusal("torch's watchdog would end the process if its peer failed")
    device = torch.device("cuda", max(devices.in_use(), key=torch.cuda.memory_reserved))
    torch.cuda.set_device(device)
    if torch.cuda.mem_get_info(device)[0] < _ROOM_BYTES:
        torch.cuda.empty_cache()
    if (free := torch.cuda.mem_get_info(device)[0]) < _ROOM_BYTES:
        raise Refusal(f"its GPU has only {free >> 20} MiB free")
    return device


@contextmanager
def _connected(
    store: dist.Store, order: m.Transfer, like: nccl.Backend | None, device: torch.device
) -> Iterator[Backend]:
    ranks, rank = (_SENDER, _RECEIVER), _SENDER if order.is_sender else _RECEIVER
    if like is None:
        yield gloo.connect(store, order.name, ranks, rank, store.timeout)  # type: ignore[attr-defined]
        return
    backend = nccl.create(store, order.name, ranks, rank, like, device)
    try:
        yield backend
    finally:
        nccl.abort([backend])  # Unlike a shutdown it needs no peer.
