"""A new process on its way to the boundary where the job has stopped."""

import threading
from contextlib import AbstractContextManager
from typing import NoReturn

from torchpass_hpc import guard
from torchpass_hpc.refusal import giving_up_on_error
from torchpass_hpc.setup import process
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection
from torchpass_hpc.worker.mailbox import Mailbox


def end_setup() -> None:
    process.end_setup()
    guard.end_setup()


class Replacement:
    """Holds the snapshot that this process is to go on from, until it has. Called on the script's thread."""

    def __init__(self, connection: AgentConnection, mailbox: Mailbox) -> None:
        self.is_live = connection.welcome.origin == "live"
        self.attempt = connection.welcome.attempt
        self._connection = connection
        self._mailbox = mailbox
        with self.guarded():
            self.given = SnapshotReader(connection.welcome_descriptors)
            """The set-up record if the peers are live, else the snapshot."""
            self.is_manual_loop: bool = self.given.load("plain loop")
        self._snapshot = None if self.is_live else self.given
        self._has_caught_up = False

    def snapshot(self) -> SnapshotReader:
        """The first call waits, while training goes on elsewhere, until the job has stopped for us."""
        if self._snapshot is None:
            self._connection.send(m.Prepared(self.attempt))
            self._snapshot = SnapshotReader(self._mailbox.wait_for_snapshot(self.attempt)[1])
        if not self._has_caught_up:
            self._has_caught_up = True
            with self.guarded():  # Before the prologue of an epoch runs again, which may read a clock.
                end_setup()
                process.take_over(self._snapshot.get("process"))
        return self._snapshot

    def close(self) -> None:
        for reader in {self.given, self.snapshot()}:
            reader.close()

    def give_up(self, reason: str, restart_would_help: bool = False) -> NoReturn:
        """Waits to be killed. An exception could be caught, and the script would train on by itself."""
        self._connection.refuse(self.attempt, reason, restart_would_help)
        while True:
            threading.Event().wait()

    def mismatch(self, reason: str) -> NoReturn:
        self.give_up(reason, restart_would_help=True)

    def guarded(self) -> AbstractContextManager[None]:
        return giving_up_on_error(self.give_up)
