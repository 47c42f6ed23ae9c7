"""Builds a coming generation's backends on a thread, so that a peer who never shows up holds nobody."""

import atexit
import threading

from torch.distributed import DistBackendError

from torchpass_hpc.comms.groups import LATE_NCCL, Groups
from torchpass_hpc.comms.links import Generation, LateGroups
from torchpass_hpc.refusal import describe
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.abort import CommAborter
from torchpass_hpc.worker.connection import AgentConnection

_EXIT_PATIENCE = 10.0


class Reconnection:
    """The connection's thread calls `connect` and `discard`, and the script's thread `commit`."""

    def __init__(self, connection: AgentConnection, groups: Groups, aborter: CommAborter) -> None:
        self.inherited: LateGroups | None = None
        """The late groups as of the snapshot that this process has loaded."""
        self._connection = connection
        self._groups = groups
        self._aborter = aborter
        self._lock = threading.Lock()
        self._attempt: int | None = None
        self._generation: Generation | None = None
        self._threads: list[threading.Thread] = []
        atexit.register(self._join)

    def connect(self, order: m.Connect) -> None:
        self._attempt = order.attempt
        self._start(threading.Thread(target=self._connect, args=(order,), daemon=True))

    def discard(self) -> None:
        with self._lock:
            self._attempt = self._generation = None

    def commit(self) -> None:
        assert self._generation
        if not self._aborter.shut_down_communicators():
            raise DistBackendError("NCCL communicators will not shut down")
        self._aborter.before_connecting()
        replaced = self._groups.switch(self._generation, self._late())
        self._aborter.resume()
        self.inherited = None
        self.discard()
        # Closing a backend joins its threads, which need not delay the next step.
        self._start(threading.Thread(target=replaced.clear, daemon=True))

    def _late(self) -> LateGroups:
        return self.inherited or self._groups.late()

    def _connect(self, order: m.Connect) -> None:
        try:
            is_second_part = order.groups == "late"
            generation = self._generation if is_second_part else Generation(order.attempt, order.store)
            if generation is None:
                return
            late = self._late().specs if order.groups != "early" else {}
            if any(spec.uses("nccl") for spec in late.values()):
                self._connection.refuse(order.attempt, LATE_NCCL, restart_would_help=True)
                return
            if not is_second_part:
                specs = dict(self._groups.setup_specs)
                generation.keep(specs, order.moved)
                generation.connect(specs, self._connection.welcome.rank)
            generation.connect(late, self._connection.welcome.rank)
        except Exception as error:
            self._connection.refuse(order.attempt, f"cannot connect to its new peers: {describe(error)}")
            return
        with self._lock:
            if self._attempt == order.attempt:
                self._generation = generation
                self._connection.send(m.Connected(order.attempt))

    def _start(self, thread: threading.Thread) -> None:
        thread.start()
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]

    def _join(self) -> None:
        # A thread that comes back from torch's C++ while Python shuts down aborts the process.
        for thread in self._threads:
            thread.join(_EXIT_PATIENCE)
