"""A snapshot takes no GPU memory that a plain run would not: no gradients, and no context on GPU 0."""

import threading
import weakref
from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from torchpass_hpc.snapshot import staging

OWN = torch.device("cuda", 3)


class OnGpu(torch.Tensor):
    is_cuda, device = True, OWN

    def record_stream(self, stream):
        stream.log.append(f"reuse {len(self)} after {stream.name}")


class Cuda:
    """Each thread begins on GPU 0, and a call into the runtime makes a context on its current GPU."""

    def __init__(self, monkeypatch):
        self.contexts, self.log, self._thread = set(), [], threading.local()
        runtime = SimpleNamespace(cudaHostRegister=self._call, cudaHostUnregister=self._call)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
        monkeypatch.setattr(torch.cuda, "device", self._on_device)
        monkeypatch.setattr(torch.cuda, "stream", self._on_stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: self._stream("main"))
        monkeypatch.setattr(staging, "_side_stream", lambda _: self._stream("side"))

    def _call(self, *_):
        self.contexts.add(getattr(self._thread, "device", 0))
        return 0

    @contextmanager
    def _on_device(self, index):
        before, self._thread.device = getattr(self._thread, "device", 0), index
        yield
        self._thread.device = before

    @contextmanager
    def _on_stream(self, _):
        yield
        self._call()  # torch sets the earlier stream again, and with it that stream's GPU.

    def _stream(self, name):
        event = SimpleNamespace(query=lambda: not self._call(), synchronize=self._call)
        return SimpleNamespace(
            name=name,
            log=self.log,
            wait_stream=lambda _: None,
            wait_event=lambda _: self.log.append(f"{name} waits"),
            record_event=lambda: event,
        )


@pytest.fixture
def cuda(monkeypatch):
    return Cuda(monkeypatch)


def start(buffer, gradient, weight):
    copies = [
        staging.Copy(each, buffer, buffer.claim(each.nbytes), optimizer_only=each is weight)
        for each in (gradient, weight)
    ]
    return staging.Staging(OWN, copies, [])


def test_gradients_are_let_go_at_once_and_weights_when_the_copy_is_done(cuda):
    sources = [torch.rand(size).as_subclass(OnGpu) for size in (5, 7)]
    gradient, weight = map(weakref.ref, sources)
    with closing(staging.SharedBuffer()) as buffer:
        started = start(buffer, *sources)
        sources.clear()
        assert gradient() is None and weight() is not None
        assert cuda.log == ["reuse 5 after main", "main waits"]
        assert started.is_done() and weight() is None


def test_no_thread_calls_cuda_on_another_gpu(cuda):
    with closing(staging.SharedBuffer()) as buffer:
        started = start(buffer, *(torch.rand(size).as_subclass(OnGpu) for size in (5, 7)))
        handing_over = threading.Thread(target=started.is_done)
        handing_over.start()
        handing_over.join()
        started.wait()
    assert cuda.contexts == {OWN.index}


def test_gradients_that_are_kept_through_the_forward_pass_are_caught(cuda, monkeypatch):
    monkeypatch.setattr(staging, "_reuse_after", lambda _, source: cuda.log.append(source))
    with pytest.raises(AssertionError, match=r"gradient\(\)|<weakref"):
        test_gradients_are_let_go_at_once_and_weights_when_the_copy_is_done(cuda)


def test_a_context_on_gpu_0_is_caught(cuda, monkeypatch):
    monkeypatch.setattr(staging, "_current", nullcontext)
    with pytest.raises(AssertionError):
        test_no_thread_calls_cuda_on_another_gpu(cuda)
    assert 0 in cuda.contexts
