"""The fork server's loop. It has one thread, and sleeps until the agent calls or a child ends."""

import os
import select
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from torchpass_hpc.wire.packets import ChannelClosed, PacketChannel
from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver import children, messages, self_check, store
from torchpass_launcher.forkserver.fork_safety import ForkSafety
from torchpass_launcher.forkserver.job import Job
from torchpass_launcher.forkserver.messages import Reply
from torchpass_launcher.forkserver.preload import Preload
from torchpass_launcher.forkserver.worker import NewWorker
from torchpass_launcher.forkserver.workers import Stop, Workers, write_report
from torchpass_launcher.network.addresses import RangeFull
from torchpass_launcher.reaping import JOB_SIGNALS, kill_descendants

SIGNAL_MEMORY = 30.0  # longer than the coordinator takes to come back with a signal
LONGEST_SLEEP = 3600.0
LAST_TEE_TIMEOUT = 2.0


class SignalTracker:
    """Tells whether the workers already have a signal that the agent is about to pass on.

    Slurm may signal every process of a task. Nobody has a reason to single out the server, so a signal that
    it gets has reached the workers too.
    """

    def __init__(self) -> None:
        self._watched: set[int] = set()
        self._seen: list[tuple[int, float]] = []

    def watch(self, signums: Iterable[int]) -> None:
        for signum in signums:
            self._watched.add(signum)
            signal.signal(signum, lambda seen, _: self._seen.append((seen, time.monotonic())))

    def take(self, signum: int) -> bool:
        """True once for each time that the signal has lately come."""
        for entry in self._seen[:]:
            if entry[0] == signum:
                self._seen.remove(entry)
                if time.monotonic() - entry[1] < SIGNAL_MEMORY:
                    return True
        return False

    def forget(self) -> None:
        """For new workers, which have had nothing."""
        self._seen.clear()

    def look_away(self) -> None:
        """In a child of the server, whose signals are blocked. Ignoring one would discard it if pending."""
        for signum in self._watched:
            signal.signal(signum, signal.SIG_DFL)


class Server:
    """Answers the agent by forking workers and stores, which it owns. It runs on the process's one thread."""

    def __init__(self, channel: PacketChannel[messages.ToServer], job: Job, preload: Preload) -> None:
        self._channel = channel
        self._job = job
        self._fork_safety = ForkSafety(job, preload, self._notify)
        self._workers = Workers(job, lambda exit: channel.send(messages.Exited(exit)))
        self._signals = SignalTracker()
        self._helpers: dict[int, Callable[[int], None]] = {}  # what to do with each one's exit status
        self._stores: dict[int, int] = {}  # port to pid
        self._stops: dict[int, Iterator[float]] = {}  # by the number of the call

        self._child_ended, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        children.after_fork.append(self._let_go)

        self._timer = None
        if job.env.get(store.ENABLING_VARIABLE) == "1":
            try:
                self._timer = store.FileTimer(job.env, job.request.run_id)
            except OSError as error:
                raise UsageError(f"{error}. Set {store.PATH_VARIABLE} to a writable path.") from error
            job.env[store.PATH_VARIABLE] = self._timer.path
            self._helpers[self._timer.pid] = lambda status: self._notify(f"the file timer ended ({status})")

    def run(self, request: messages.Configure) -> NewWorker:
        """Returns only in a new worker. The server itself leaves by an exception, with no process behind."""
        try:
            settings = self._job.settings(self._notify)
            self._signals.watch({*JOB_SIGNALS, *settings.stop_signals} - {signal.SIGCHLD})
            self._fork_safety.warm_up()
            reason = self._fork_safety.reason_for_cold(self._job.env)
            self._job.env.update(self_check.decide(self._notify))
            self._channel.send(Reply(request.number, torchrun=settings, started_cold=_sendable(reason)))
            while True:
                self._turn()
        except NewWorker as worker:
            return worker.with_traceback(None)
        except BaseException:
            self._end_everything()
            raise

    def _turn(self) -> None:
        self._reap()
        delays = []
        for number, steps in list(self._stops.items()):
            if (delay := next(steps, None)) is None:
                del self._stops[number]
                self._channel.send(Reply(number))
            else:
                delays.append(min(max(delay, 0), LONGEST_SLEEP))
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        poller.register(self._child_ended, select.POLLIN)
        ready = dict(poller.poll(min(delays) * 1000 if delays else None))
        if self._child_ended in ready:
            os.read(self._child_ended, 4096)
        if self._channel.socket.fileno() in ready:
            self._reap()
            self._dispatch(*self._channel.receive())

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid in self._helpers:
                    self._helpers.pop(pid)(status)
                else:
                    self._workers.note_exit(pid, status)

    def _dispatch(self, request: messages.ToServer, descriptors: list[int]) -> None:
        try:
            match request:
                case messages.OpenStore():
                    self._open_store(request)
                case messages.CloseStore():
                    self._close_store(request)
                case messages.StartWorkers():
                    self._start_workers(request)
                case messages.SignalWorkers():
                    for worker in self._workers.select(request.local_ranks):
                        worker.send_signal(request.signum, request.group)
                case messages.TakeSignal():
                    self._channel.send(Reply(request.number, had_signal=self._signals.take(request.signum)))
                case messages.StopWorkers():
                    stop = Stop(self._workers, lambda: {*self._helpers, *self._workers.tee_pids()}, request)
                    self._stops[request.number] = stop.steps(self._notify, self._signals.take(request.signum))
                case messages.ReportFailure():
                    self._report_failure(request, descriptors[0])
        except ChannelClosed:
            raise
        except Exception as error:
            # One refused call must not cost the workers that are running.
            text = f"{type(request).__name__} failed: {error}"
            if isinstance(request, messages.Call):
                self._channel.send(Reply(request.number, error=messages.one_line(text)))
            else:
                self._notify(text)

    def _open_store(self, request: messages.OpenStore) -> None:
        try:
            pid, port = store.start_store(request.loopback, request.preferred_port, request.port_range)
        except RangeFull as error:
            # A port that a firewall may close is better than a failure that is certain.
            pid, port = store.start_store(request.loopback, request.preferred_port)
            self._notify(f"{error}, so torch's store listens on {port}")

        def ended_unasked(status: int) -> None:
            del self._stores[port]
            self._notify(f"the store on port {port} ended unasked, with status {status}")

        self._stores[port] = pid
        self._helpers[pid] = ended_unasked
        self._channel.send(Reply(request.number, port=port))

    def _close_store(self, request: messages.CloseStore) -> None:
        if pid := self._stores.pop(request.port, None):
            os.kill(pid, signal.SIGKILL)
            self._helpers[pid] = lambda _: self._channel.send(Reply(request.number))
        else:
            self._channel.send(Reply(request.number))

    def _start_workers(self, request: messages.StartWorkers) -> None:
        for worker in self._workers.select(list(request.extra_env)):
            if worker.running:
                raise ValueError(f"local rank {worker.local_rank} is still running")
        self._signals.forget()
        pids, cold = {}, None
        for local_rank, extra_env in sorted(request.extra_env.items()):
            pids[local_rank], reason = self._workers.start(
                request.placement, local_rank, extra_env, self._fork_safety.reason_for_cold
            )
            cold = cold or reason
        self._channel.send(Reply(request.number, pids=pids, started_cold=_sendable(cold)))

    def _report_failure(self, request: messages.ReportFailure, descriptor: int) -> None:
        name, workers = self._job.name, self._workers.by_pid
        try:
            pid = children.start_helper(lambda: write_report(name, request.exits, workers, descriptor))
        finally:
            os.close(descriptor)
        self._helpers[pid] = lambda _: self._channel.send(Reply(request.number))

    def _notify(self, text: str) -> None:
        self._channel.send(messages.Notice(messages.one_line(text)))

    def _let_go(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._signals.look_away()
        os.close(self._child_ended)
        os.close(self._wakeup)
        self._channel.close()

    def _end_everything(self) -> None:
        tees = self._workers.tee_pids()
        kill_descendants(keep=tees)
        for worker in self._workers.by_pid.values():
            worker.logs.finish_tee()
        deadline = time.monotonic() + LAST_TEE_TIMEOUT
        while (tees := {pid for pid in tees if not os.waitpid(pid, os.WNOHANG)[0]}) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.005)
        kill_descendants(timeout=1.0)
        if self._timer:
            self._timer.remove_pipe()


def _sendable(reason: str | None) -> str | None:
    return reason and messages.one_line(reason)
