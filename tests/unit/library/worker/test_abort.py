"""One rank on the CUDA double, whose peer has failed. The test's thread is the script's.

Each check is also run with the fault put back that it looks for.
"""

import _thread
import functools
import hashlib
import io
import os
import signal
import threading
import time
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.cuda_double import Communicator, Gpu, NativeWait
from support.waiting import wait_until
from torchpass_hpc import interrupts
from torchpass_hpc.comms import devices, errors, nccl
from torchpass_hpc.patching import patched
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker import abort, fence, snapshotter, watchdog
from torchpass_hpc.worker.abort import CommAborter
from torchpass_hpc.worker.fence import ScriptFence
from torchpass_hpc.worker.mailbox import Mailbox
from torchpass_hpc.worker.protection import Protection
from torchpass_hpc.worker.watchdog import HangWatchdog
from torchpass_hpc.worker.worker import Worker

FREED_WITHIN = 0.2
LONG_PASS = 5 * FREED_WITHIN


class Rank(Worker):
    """The parts of a worker that an abort concerns. The other ranks abort as soon as this one lets them."""

    def __init__(self, monkeypatch, obstacle="", abort_timeout=30.0):
        self.gpu = Gpu(monkeypatch, late=("main", "side"))
        self.nccl, self.sent, self.snapshots, self.log = Communicator(self.gpu), [], [], []
        self.weight, self.loss = torch.ones(3), torch.ones(())
        self.small, self.is_writing, self.may_donate = None, False, False
        self._fabric = mock.Mock()
        self.on_stuck, self.before_optimizer = self.nccl.release, bool
        for module, name in (
            (abort, "STORES"),
            (abort, "BackwardPasses"),
            (abort, "gloo"),
            (abort, "interruptible"),
        ):
            monkeypatch.setattr(module, name, mock.Mock())
        monkeypatch.setattr(abort, "watch_workers", bool)
        monkeypatch.setattr(abort, "register_optimizer_step_pre_hook", self._note_hook)
        monkeypatch.setattr(snapshotter, "register_optimizer_step_pre_hook", bool)
        monkeypatch.setattr(snapshotter, "SignalHandlers", mock.Mock())
        monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)
        monkeypatch.setattr(errors, "is_aborted", bool)
        monkeypatch.setattr(watchdog, "_FREED_WITHIN", FREED_WITHIN)
        monkeypatch.setattr(nccl, "obstacle_to_abort", lambda *_: obstacle)
        monkeypatch.setattr(devices, "in_use", lambda: [0])
        monkeypatch.setattr(torch.cuda, "set_device", bool)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda _: self.gpu.synchronize())
        welcome = m.Welcome(0, "fresh", 0, 0, 1, None, 10.0, 0, 1, True, abort_timeout)
        self.connection = connection = SimpleNamespace(
            welcome=welcome, is_dormant=False, send=self._hear, hand_over=self._keep, report=self._report
        )
        self.mailbox, protection = Mailbox(self._hear), Protection(connection)
        self.watchdog = HangWatchdog(connection, self.mailbox)
        self.snapshotter = snapshotter.Snapshotter(connection, self.mailbox, protection)
        self.aborter = CommAborter(
            connection,
            self.mailbox,
            protection,
            self.watchdog,
            lambda: [self.nccl],
            lambda: self.may_donate,
            lambda: self.is_writing,
        )
        self.aborter.before_nccl(is_tracked=True)
        self.aborter.end_setup()

    def fail_peer(self):
        self.nccl.all_reduce(self.loss)
        self.obey(m.Abort(1), [])

    def fail_peer_once_blocked(self):
        self.nccl.all_reduce(self.loss)
        self.gpu.run = mock.Mock(wraps=self.gpu.run)

        def order():
            try:
                wait_until(lambda: self.gpu.run.called, "the script to wait for the GPU")
                self.obey(m.Abort(1), [])
            except BaseException:
                self.nccl.release()  # No timeout could end the test's native wait.
                raise

        threading.Thread(target=order, daemon=True).start()

    def step(self, body):
        """Runs one that is cut short, and parks."""
        self.aborter.begin_step()
        try:
            body()
        except BaseException as error:
            assert self.end_step(error), "the script is blamed"
        else:
            assert self.end_step(None), "the step counts"
        self.mailbox.take_abort()
        if not self.heard(m.Stuck):
            self.aborter.wait_until_free()

    def heard(self, kind):
        return [each for each in self.sent if isinstance(each, kind)]

    def _hear(self, message):
        self.sent.append(message)
        if isinstance(message, m.ReadyToAbort):
            self.nccl.release()
            self.obey(m.AbortCommunicators(message.attempt), [])
        elif isinstance(message, m.Stuck):
            self.on_stuck()

    def _report(self, kind, text):
        self.sent.append(m.Fault(0, kind, text))

    def _note_hook(self, hook):
        self.before_optimizer = hook

    def _keep(self, writer, mark):
        blocks = (writer.local, *writer.finish().values())
        with closing(SnapshotReader([os.dup(each.descriptor) for each in blocks])) as reader:
            self.snapshots.append(reader.load("state"))


@pytest.fixture
def make_rank(monkeypatch):
    made = []

    def make(**options):
        made.append(Rank(monkeypatch, **options))
        return made[-1]

    for name in fence._CONVERSIONS:  # So that the fence's own are taken out again.
        monkeypatch.setattr(torch.Tensor, name, getattr(torch.Tensor, name))
    with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="1", TORCH_NCCL_BLOCKING_WAIT="1"):
        yield make
    for each in made:
        each.mailbox.abort, each.aborter._fence.stage = None, "waiting"
        with each.aborter._one_at_a_time:  # Its thread must not outlive the double.
            each.aborter.before_restore()
        each.aborter._stop_watching()
    signal.signal(fence.SIGNAL, signal.SIG_IGN)


def a_read_under_way(make_rank):
    rank = make_rank()
    rank.fail_peer_once_blocked()
    rank.step(lambda: rank.log.append(rank.gpu.item(rank.loss)))
    assert rank.loss.isnan() and rank.nccl.calls == ["abort"] and not rank.heard(m.Stuck)
    assert not rank.log, "garbage in the log"


def a_read_after_some_work(make_rank):
    def body():
        rank.fail_peer()
        time.sleep(LONG_PASS / 2)
        rank.log += rank.heard(m.ReadyToAbort)
        rank.log.append(rank.gpu.item(rank.loss))

    rank = make_rank()
    rank.step(body)
    assert not rank.log, "aborted under a running script"
    assert rank.nccl.calls == ["abort"]


def blocked_in_an_operator(make_rank, name, kind, body):
    """The operator's native method waits for the GPU, and returns a zero of that kind."""
    read = NativeWait()
    with patched(torch.Tensor, name, functools.partial(next, map(kind, iter(read.wait, None)))):
        rank = make_rank()
        rank.fail_peer()
        rank.gpu.queue("", read.end)
        rank.step(lambda: body(rank.loss, functools.partial(rank.log.append)))
        rank.aborter.before_restore()
    assert rank.nccl.calls == ["abort"] and not rank.heard(m.Stuck)
    assert not rank.log, "garbage in the log"


def a_branch_on_a_tensor(make_rank):
    blocked_in_an_operator(make_rank, "__bool__", bool, lambda loss, log: log("yes" if loss else "no"))


def a_percent_format(make_rank):
    blocked_in_an_operator(make_rank, "__float__", float, lambda loss, log: log("%f" % loss))  # noqa: UP031


def the_shape_of_a_selection(make_rank):
    blocked_in_an_operator(make_rank, "__getitem__", torch.zeros, lambda loss, log: log(loss[loss].shape))


def a_checkpoint_in_an_except_block(make_rank):
    def body():
        try:
            rank.gpu.item(rank.loss)
        except RuntimeError:
            torch.save(rank.loss, file := io.BytesIO())
            rank.log.append(file)

    rank = make_rank()
    rank.fail_peer_once_blocked()
    rank.step(body)
    assert not rank.log, "garbage in the checkpoint"


def a_checkpoint_in_a_signal_handler(make_rank):
    rank = make_rank()
    rank.fail_peer_once_blocked()
    rank.step(bool)
    with suppress(dist.DistBackendError), interrupts.in_handler():
        torch.save(rank.loss, file := io.BytesIO())
        rank.log.append(file)
    assert not rank.log, "garbage in the checkpoint"


def an_exit_over_garbage(make_rank):
    def body():
        try:
            rank.gpu.item(rank.loss)
        finally:
            raise SystemExit("the loss is not finite")

    rank = make_rank()
    rank.fail_peer_once_blocked()
    rank.step(body)


def an_update_of_weights_to_donate(make_rank):
    def body():
        rank.before_optimizer()
        rank.gpu.queue("update", lambda: rank.weight.sub_(rank.loss))

    rank = make_rank()
    rank.may_donate = True
    rank.fail_peer_once_blocked()
    rank.step(body)
    assert rank.loss.isnan() and rank.weight.isfinite().all(), "garbage in the weights"


def a_snapshot_behind_torchs_own_abort(make_rank):
    rank = make_rank(obstacle="it may use NVLink SHARP")
    rank.nccl.all_reduce(rank.weight)
    rank.snapshotter.begin(lambda writer: (writer.add("state", rank.weight), writer.flush()))
    rank.snapshotter.finish(m.SnapshotId((0, 1), 1, 1))
    rank.nccl.error = "TIMEOUT"
    rank.nccl.abort()
    rank.snapshotter.wait_until_handed_over()
    assert not rank.snapshots, "garbage in the snapshot"
    assert rank.heard(m.Fault)[0].kind == "hang"


def torchs_watchdog_on_every_rung(make_rank):
    rank = make_rank(obstacle="it may use NVLink SHARP")
    settings = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_BLOCKING_WAIT")
    assert [os.environ[each] for each in settings] == ["0", "0"], "torch may abort"
    rank.aborter.before_nccl(is_tracked=False)
    assert [os.environ[each] for each in settings] == ["3", "0"]


def in_autograd(backward):
    """As the script's thread is while a GPU's thread runs the backward pass."""
    exec(
        compile("wait()", torch.autograd.graph.__file__, "exec"),
        {"__name__": "torch.autograd.graph", "wait": backward.wait},
    )


def become_autograds_thread():
    Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("pt_autograd_0")


def a_read_in_a_backward_hook(make_rank):
    def hook():
        become_autograds_thread()
        with suppress(dist.DistBackendError):  # Autograd hands it to the script's thread.
            rank.log.append(rank.gpu.item(rank.loss))
        backward.end()

    rank, backward = make_rank(), NativeWait()
    rank.fail_peer_once_blocked()
    rank.step(lambda: (_thread.start_new_thread(hook, ()), in_autograd(backward)))
    assert not rank.log, "garbage in the log"


def a_long_backward_pass(make_rank):
    def body():
        rank.fail_peer()
        threading.Timer(LONG_PASS, backward.end).start()
        in_autograd(backward)

    rank, backward = make_rank(), NativeWait()
    rank.step(body)
    assert not rank.heard(m.Stuck), "a healthy rank is killed"


def a_long_backward_pass_over_gloo(make_rank):
    def compute():
        become_autograds_thread()
        data, end = bytes(1 << 24), time.monotonic() + LONG_PASS
        while time.monotonic() < end:
            hashlib.sha256(data)
        backward.end()

    rank, backward = make_rank(), NativeWait()
    rank.aborter.uses_nccl = False
    rank.fail_peer()
    threading.Thread(target=compute).start()
    in_autograd(backward)
    assert not rank.heard(m.Stuck), "a healthy rank is killed"


def a_long_step_beside_a_stopped_worker(make_rank):
    rank = make_rank()
    rank.aborter.uses_nccl = False
    rank.obey(m.Abort(1, suspects_hang=True, is_culprit_known=True), [])
    time.sleep(LONG_PASS)
    assert not rank.heard(m.Stuck), "a healthy rank is killed"


def a_wait_for_an_operation_that_has_failed(make_rank):
    def body():
        rank.fail_peer()
        wait_until(lambda: looked, "the fence to look")
        dist.Work.wait(None)

    def is_blocked(script_fence, stock=ScriptFence.is_blocked):
        looked.append(True)
        return stock(script_fence)

    looked = []
    with (
        patched(dist.Work, "wait", lambda _: rank.log.append("torch's abort")),
        patched(ScriptFence, "is_blocked", is_blocked),
    ):
        rank = make_rank()
        rank.step(body)
        rank.aborter.before_restore()
    assert not rank.log, "torch may abort"


def a_communicator_that_connects_through_the_abort(make_rank):
    rank, connecting = make_rank(abort_timeout=1.0), NativeWait()
    rank.on_stuck = rank.connection.let_go = connecting.end
    rank.step(lambda: (rank.fail_peer(), connecting.wait()))
    assert rank.heard(m.Stuck) == [m.Stuck(1, is_in_collective=True)], "the job would hang"


def a_failure_after_a_shutdown_has_hung(make_rank):
    rank = make_rank(abort_timeout=0.1)
    assert not rank.aborter.shut_down_communicators()
    rank.fail_peer()
    threading.Thread(target=rank.aborter.wait_until_free, daemon=True).start()
    wait_until(lambda: rank.heard(m.Stuck | m.ReadyToAbort), "the rank to answer")
    assert not rank.heard(m.ReadyToAbort), "an abort behind the shutdown's lock"
    assert rank.nccl.calls == ["shutdown"]


def abort_with_no_deadline(aborter, order, stock=CommAborter._abort):
    if stock(aborter, order):
        aborter._connection.let_go()  # Or the test would hang too.


def shut_down_and_forget(aborter, stock=CommAborter.shut_down_communicators):
    has_ended, aborter._will_not_end = stock(aborter), False
    return has_ended


def refuse_only_reads(script_fence, holder, *rest, stock=ScriptFence._refuse):
    if holder is torch.Tensor:
        stock(script_fence, holder, *rest)


def free_with_the_old_clock(aborter, order, free=CommAborter._free):
    aborter._watchdog.follow(order)
    free(aborter, order)


def never(*_):
    return False


def answer_only(script_fence, *_):
    script_fence._is_asked = False


PLANTED = {
    a_read_under_way: (ScriptFence, "_on_signal", answer_only, "garbage in the log"),
    a_branch_on_a_tensor: (fence, "_CONVERSIONS", (), "garbage in the log"),
    a_percent_format: (fence, "_CONVERSIONS", (), "garbage in the log"),
    the_shape_of_a_selection: (fence, "_READERS", (), "garbage in the log"),
    a_read_in_a_backward_hook: (fence, "_interrupt_hooks", never, "garbage in the log"),
    a_read_after_some_work: (ScriptFence, "try_to_close", lambda _: True, "under a running script"),
    a_checkpoint_in_an_except_block: (fence, "_READERS", (), "garbage in the checkpoint"),
    a_checkpoint_in_a_signal_handler: (interrupts, "is_in_handler", bool, "garbage in the checkpoint"),
    an_exit_over_garbage: (CommAborter, "is_fenced", False, "the script is blamed"),
    an_update_of_weights_to_donate: (CommAborter, "_refuse_garbage", never, "garbage in the weights"),
    a_snapshot_behind_torchs_own_abort: (CommAborter, "has_comm_error", never, "garbage in the snapshot"),
    torchs_watchdog_on_every_rung: (nccl, "make_watchdog_lenient", bool, "torch may abort"),
    a_long_backward_pass: (CommAborter, "_free", free_with_the_old_clock, "a healthy rank is killed"),
    a_long_backward_pass_over_gloo: (HangWatchdog, "has_work_in_hand", never, "a healthy rank is killed"),
    a_long_step_beside_a_stopped_worker: (m.Abort, "seeks_culprit", True, "a healthy rank is killed"),
    a_wait_for_an_operation_that_has_failed: (ScriptFence, "_refuse", refuse_only_reads, "torch may abort"),
    a_communicator_that_connects_through_the_abort: (
        CommAborter,
        "_abort",
        abort_with_no_deadline,
        "would hang",
    ),
    a_failure_after_a_shutdown_has_hung: (
        CommAborter,
        "shut_down_communicators",
        shut_down_and_forget,
        "lock",
    ),
}


@pytest.mark.parametrize("check", PLANTED, ids=lambda check: check.__name__)
def test_an_abort_does_no_harm(check, make_rank):
    check(make_rank)


@pytest.mark.parametrize("check", PLANTED, ids=lambda check: check.__name__)
def test_a_planted_bug_is_caught(check, make_rank, monkeypatch):
    owner, name, replacement, symptom = PLANTED[check]
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(AssertionError, match=symptom):
        check(make_rank)


def test_another_librarys_native_thread_is_left_alone(make_rank):
    def serve():
        try:
            request.wait()
            endings.append("served")
        except dist.DistBackendError:
            endings.append("interrupted")

    request, endings = NativeWait(), []
    _thread.start_new_thread(serve, ())
    a_read_in_a_backward_hook(make_rank)
    request.end()
    assert wait_until(lambda: endings, "the thread to end") == ["served"]


def test_the_patches_are_gone_before_the_restore(make_rank):
    rank = make_rank()
    before = dict(vars(torch.Tensor)), dict(vars(dist.Work))
    rank.fail_peer_once_blocked()
    rank.step(lambda: rank.gpu.item(rank.loss))
    assert vars(torch.Tensor) != before[0] and vars(dist.Work) != before[1]
    rank.aborter.before_restore()
    assert (vars(torch.Tensor), vars(dist.Work)) == before and float(torch.ones(())) == 1


def test_a_rank_whose_thread_is_writing_holds_the_abort_back(make_rank):
    def finish():
        rank.log.append(list(rank.nccl.calls))
        rank.is_writing = False

    rank = make_rank()
    rank.is_writing = True
    rank.fail_peer()
    threading.Timer(0.3, finish).start()
    rank.step(bool)
    assert rank.log == [[]] and rank.nccl.calls == ["abort"]


def test_a_read_between_steps_gets_the_rank_replaced(make_rank, monkeypatch):
    monkeypatch.setattr(abort, "_TIME_BETWEEN_STEPS", 0.1)
    rank, read = make_rank(), NativeWait()
    rank.on_stuck = read.end
    rank.fail_peer()
    read.wait()
    assert rank.heard(m.Stuck | m.ReadyToAbort) == [m.Stuck(1, is_in_collective=True)]


def test_the_fence_changes_nothing_that_the_compiler_does(make_rank):
    from torch._dynamo.utils import counters

    def branch(x):
        return x * float(x[0]) if x.sum() > 0 else x + [1, 2][x[0].long() + 1]

    def compiled():
        torch.compiler.reset()
        counters.clear()
        function = torch.compile(branch, backend="eager")
        return [function(sign * torch.ones(2)).tolist() for sign in (1, -1)], dict(counters["frames"])

    before = compiled()
    make_rank()
    assert compiled() == before


def test_connecting_after_a_swap_has_the_groups_timeout(make_rank, monkeypatch):
    monkeypatch.setattr(abort, "_POLL_INTERVAL", 0.05)
    rank, connecting = make_rank(), NativeWait()
    rank.nccl.options._timeout = timedelta(seconds=0.2)
    rank.connection.report = lambda *fault: (rank.log.append(fault), connecting.end())
    rank.nccl.error = "TIMEOUT"  # The old backend's, which is no news.
    rank.aborter.before_connecting()
    connecting.wait()
    assert rank.log == [("hang", "NCCL has not connected within 0.2 s")]


def test_a_rank_that_will_not_abort_after_all_knows_that_its_gpu_may_be_blocked(make_rank):
    """Or it would read the weights for a donation, and never park."""
    rank = make_rank()
    assert not rank.aborter.obstacle
    rank.aborter._protection.needs_restart("a CUDA graph may hold the old communicators")
    rank.fail_peer()
    rank.step(bool)
    assert not rank.nccl.calls and rank.aborter.obstacle


def test_no_thread_asks_a_communicator_once_the_exit_handlers_have_run(make_rank, monkeypatch):
    handlers = []
    monkeypatch.setattr(abort, "atexit", SimpleNamespace(register=handlers.append))
    watcher = make_rank().aborter._watcher
    assert watcher.is_alive()
    for handler in handlers:
        handler()
    assert not watcher.is_alive()
