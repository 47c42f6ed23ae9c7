"""The order of a snapshot's operations on a GPU, against a double that runs its streams when told to."""

import os
import threading
import weakref
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from support.cuda_double import Gpu
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.values.replicas import replicas
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.mailbox import Mailbox
from torchpass_hpc.worker.snapshotter import Snapshotter

MARK = m.SnapshotId((0, 0), 0, 0)


class Job:
    def __init__(self, monkeypatch):
        self.gpu, self.sent, self.handed_over = Gpu(monkeypatch), [], []
        self.weight, self.buffer = torch.nn.Parameter(torch.rand(50, 100).t()), torch.rand(7)
        welcome = SimpleNamespace(snapshot_every=1, origin="fresh", rank=0, first_rank=0, nproc=1)
        connection = SimpleNamespace(welcome=welcome, send=self.sent.append, hand_over=self._take)
        monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)  # The keeper wraps it.
        monkeypatch.setattr(
            "torchpass_hpc.worker.snapshotter.register_optimizer_step_pre_hook", self._note_hook
        )
        self.mailbox = Mailbox(self.sent.append)
        self.snapshotter = Snapshotter(
            connection, self.mailbox, SimpleNamespace(set_snapshots=lambda _: None)
        )

    def snapshot(self):
        def fill(writer):
            writer.live_tensors = LiveTensors(
                {"weight": self.weight}, {}, {id(self.weight): replicas((0, 1))}
            )
            writer.add("state", [self.weight.detach(), self.buffer])
            writer.flush()

        self.snapshotter.begin(fill)
        self.snapshotter.finish(MARK)

    def settle(self):
        self.gpu.run()
        self.snapshotter.wait_until_handed_over()

    def _note_hook(self, hook):
        self.before_optimizer = hook

    def _take(self, writer, mark):
        blocks = (writer.local, *writer.finish().values())
        with closing(SnapshotReader([os.dup(buffer.descriptor) for buffer in blocks])) as reader:
            self.handed_over.append(reader.load("state"))
        self.mailbox.post(m.SnapshotReplicated(mark.boundary), [])


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def test_the_step_waits_for_buffers_and_the_optimizer_for_parameters(job):
    job.snapshot()
    job.before_optimizer()
    assert job.gpu.log == [
        *("main: sample", "main: sample", "side: wait for main"),
        *("side: copy 7", "side: event 1", "main: wait for event 1"),
        *("side: copy 5000", "side: sample", "side: event 2", "main: wait for event 2"),
    ]
    assert job.handed_over == []
    job.settle()
    torch.testing.assert_close(
        job.handed_over, [[job.weight.detach(), job.buffer]], rtol=0, atol=0, check_stride=True
    )


def test_a_snapshot_that_fails_keeps_no_tensor_alive(job):
    tree = [torch.rand(3), threading.Lock()]
    alive = weakref.ref(tree[0])
    with pytest.raises(TypeError, match="cannot pickle"):
        job.snapshotter.begin(lambda writer: writer.add("state", tree))
    tree.clear()
    assert alive() is None


def test_each_buffer_is_pinned_once(job):
    for turn in range(9):
        job.snapshotter.keep_only((9, turn))
        job.snapshot()
        job.settle()
    assert len(job.handed_over) == 9 and len(job.gpu.pinned) == 2


def test_a_copy_that_ends_after_an_abort_does_not_count(job):
    job.snapshot()
    job.mailbox.post(m.Abort(1), [])
    job.mailbox.take_abort()
    job.settle()
    assert job.handed_over == []


def test_a_write_during_the_copy_voids_the_snapshot_and_ends_the_overlap(job):
    job.snapshot()
    job.weight.data[3, 3] += 1
    job.settle()
    assert job.handed_over == [] and job.mailbox.unacknowledged is None
    assert "no longer overlap" in job.sent[-1].text

    job.gpu.log.clear()
    job.snapshot()
    assert job.gpu.log.index("side: copy 5000") < job.gpu.log.index("main: wait for event 1")
    job.settle()
    assert len(job.handed_over) == 1
