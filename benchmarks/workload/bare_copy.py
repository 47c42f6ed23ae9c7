"""The least that any snapshot of each step must do: copy the state, and send what no other node has.

It has no checksum, no description of the tensors and no agent, so nothing could be recovered from it.
"""

import itertools
import os
import select
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor

import gpt
import torch
import torch.distributed as dist

from torchpass_hpc.wire import shared_memory

_BUFFERS = 3


class _Buffer:
    def __init__(self, like: list[torch.Tensor]) -> None:
        sizes = [each.nbytes for each in like]
        self.descriptor = shared_memory.create()
        self.memory = shared_memory.touch(self.descriptor, sum(sizes))
        edges = itertools.accumulate(sizes, initial=0)
        self.parts = [self.memory[start:end] for start, end in itertools.pairwise(edges)]


class BareCopy:
    """For two nodes. The tensors are listed once, after the optimizer has made its state."""

    def __init__(self, optimizer: torch.optim.Optimizer, sends: bool) -> None:
        self._optimizer = optimizer
        self._peer = _meet_peer() if sends else None
        self._threads = ThreadPoolExecutor(2)
        self._sources: list[memoryview] = []
        self._tasks: list[Future[float]] = []

    def take(self) -> None:
        if not (self._sources or self._list_state()):
            return
        own, peers = next(self._buffers)
        for target, source in zip(own.parts, self._sources, strict=True):
            target[:] = source
        if self._peer:
            self._tasks = [self._threads.submit(self._send, own), self._threads.submit(self._receive, peers)]

    def wait(self) -> float:
        """Returns the CPU seconds of sending and receiving."""
        return sum(task.result() for task in self._tasks)

    def _list_state(self) -> bool:
        state = self._optimizer.state
        tensors = [gpt.local(each).detach() for key in state for each in (key, *state[key].values())]
        if tensors := [each for each in tensors if each.ndim]:
            self._sources = [each.numpy().data.cast("B") for each in tensors]
            self._buffers = itertools.cycle([(_Buffer(tensors), _Buffer(tensors)) for _ in range(_BUFFERS)])
        return bool(tensors)

    def _send(self, buffer: _Buffer) -> float:
        assert self._peer
        began, sent = time.thread_time(), 0
        while left := len(buffer.memory) - sent:
            sent += os.sendfile(self._peer.fileno(), buffer.descriptor, sent, left)
        return time.thread_time() - began

    def _receive(self, buffer: _Buffer) -> float:
        assert self._peer
        began, left = time.thread_time(), buffer.memory
        batch = self._peer.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 8
        while left:
            # As the agents do, since to wake for each packet costs more.
            self._peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(batch, len(left)))
            select.select([self._peer], [], [])  # A blocking read may take a part, and then never be woken.
            if not (count := self._peer.recv_into(left, 0, socket.MSG_DONTWAIT)):
                raise ConnectionError("the other rank has sent less than this one")
            left = left[count:]
        return time.thread_time() - began


def _meet_peer() -> socket.socket:
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]) + 1)
    if dist.get_rank():
        dist.barrier()
        return socket.create_connection(address)
    with socket.create_server(("", address[1])) as listener:
        dist.barrier()
        return listener.accept()[0]
