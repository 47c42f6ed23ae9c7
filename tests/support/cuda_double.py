"""A GPU whose streams run when told to, and a communicator whose collectives block and end with garbage."""

import ctypes
import functools
import threading
from collections import deque
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import torch

from torchpass_hpc.snapshot import staging
from torchpass_hpc.values import fingerprints

_LIBC = ctypes.CDLL(None)


class NativeWait:
    """Like a wait for the GPU, it lets other threads run, and no signal interrupts it."""

    def __init__(self):
        mutex = ctypes.create_string_buffer(64)
        self.wait = functools.partial(_LIBC.pthread_mutex_lock, mutex)
        self.end = functools.partial(_LIBC.pthread_mutex_unlock, mutex)
        self.wait()


class Gpu:
    """CPU tensors play its memory. Work on a late stream happens in `run`, as late as it really might."""

    def __init__(self, monkeypatch, late=("side",)):
        self.log, self.pinned, self._stream = [], [], "main"
        self._queues, self._lock = {name: deque() for name in late}, threading.RLock()
        self._start, self._sample = staging.Copy.start, fingerprints.sample
        runtime = SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=lambda _: None)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream(self, "main"))
        monkeypatch.setattr(torch.cuda, "stream", self._on)
        monkeypatch.setattr(staging, "_side_stream", lambda _: Stream(self, "side"))
        monkeypatch.setattr(staging, "is_on_gpu", lambda _: True)
        monkeypatch.setattr(staging.Copy, "start", lambda copy: self._copy(copy))
        monkeypatch.setattr(fingerprints, "sample", self._take_sample)

    def queue(self, what, work=bool, is_ready=lambda: True, stream=None):
        """Nothing behind it on its stream runs until it is ready."""
        stream = stream or self._stream
        self.log += [f"{stream}: {what}"] if what else []
        self._queues[stream].append((is_ready, work)) if stream in self._queues else work()

    def run(self):
        """As far as the streams can get."""
        with self._lock:
            while ready := [each for each in self._queues.values() if each and each[0][0]()]:
                ready[0].popleft()[1]()

    def synchronize(self, stream="main"):
        waiting = NativeWait()
        self.queue("", waiting.end, stream=stream)
        self.run()
        waiting.wait()

    def item(self, tensor):
        """The value is on the host before the call returns, as the real one's is."""
        values = []
        self.queue("", lambda: values.append(torch._C.TensorBase.item(tensor)))
        self.synchronize()
        return values[0]

    def _pin(self, address, size, flags):
        self.pinned.append(size)
        return 0

    @contextmanager
    def _on(self, stream):
        self._stream = stream.name
        yield
        self._stream = "main"

    def _copy(self, copy):
        self.queue(f"copy {copy.source.numel()}", lambda: self._start(copy))

    def _take_sample(self, tensors):
        result = torch.zeros_like(self._sample(tensors))
        self.queue("sample", lambda: result.copy_(self._sample(tensors)))
        return result


class Stream:
    def __init__(self, gpu, name):
        self.name, self._gpu = name, gpu

    def wait_stream(self, other):
        reached = threading.Event()
        self._gpu.queue("", reached.set, stream=other.name)
        self._gpu.queue(f"wait for {other.name}", is_ready=reached.is_set, stream=self.name)

    def wait_event(self, event):
        self._gpu.queue(f"wait for event {event.number}", is_ready=event.query, stream=self.name)

    def record_event(self):
        done, number = threading.Event(), sum(": event" in line for line in self._gpu.log) + 1
        self._gpu.queue(f"event {number}", done.set, stream=self.name)
        return SimpleNamespace(number=number, query=done.is_set, synchronize=self._gpu.run)

    def synchronize(self):
        self._gpu.synchronize(self.name)


class Communicator:
    """One whose peer has failed. An abort, here or on any other rank, ends its kernels and raises nothing."""

    def __init__(self, gpu):
        self.calls, self.error = [], "SUCCESS"
        self.options = SimpleNamespace(_timeout=timedelta(minutes=10))
        self._gpu, self._is_released = gpu, False

    def all_reduce(self, tensor):
        self._gpu.queue("all-reduce", lambda: tensor.fill_(torch.nan), lambda: self._is_released)

    def release(self):
        self._is_released = True
        self._gpu.run()

    def abort(self):
        self.calls.append("abort")
        self.release()

    def shutdown(self):
        """It waits for the peer for ever."""
        self.calls.append("shutdown")
        threading.Event().wait()

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def _group_start(self):
        pass

    _group_end = _group_start
