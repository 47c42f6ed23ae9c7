"""Keeps the agent told of what a move would do to this rank."""

from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection, shorten


class Protection:
    """Collects the reasons why this rank cannot be moved, or not live, and reports each change."""

    def __init__(self, connection: AgentConnection) -> None:
        self._connection = connection
        self._phase: m.ProtectionLevel = "starting"
        self._refusals: dict[str, str] = {}
        self.obstacle = ""
        self._is_guess = self._has_loop = False
        self._has_snapshots = bool(connection.welcome.snapshot_every)
        self._told: m.ProtectionReport | None = None
        self._tell()

    def enter(self, phase: m.ProtectionLevel) -> None:
        self._phase = phase
        self._is_guess &= phase != "live"
        self._tell()

    def set_guess(self, is_guess: bool) -> None:
        if is_guess != self._is_guess:
            self._is_guess = is_guess
            self._tell()

    def note_loop(self) -> None:
        if not self._has_loop:
            self._has_loop = True
            self._tell()

    def refuse(self, topic: str, reason: str) -> None:
        """No move while this stands. An empty reason lifts it."""
        self._refusals[topic] = reason
        self._tell()

    def set_snapshots(self, has_snapshots: bool) -> None:
        if has_snapshots != self._has_snapshots:
            self._has_snapshots = has_snapshots
            self._tell()

    @property
    def has_snapshots(self) -> bool:
        return self._has_snapshots and not self.is_refused

    @property
    def is_starting(self) -> bool:
        return self._phase == "starting" and not self.is_refused

    @property
    def is_refused(self) -> bool:
        return any(self._refusals.values())

    @property
    def refusal(self) -> str:
        return next(filter(None, self._refusals.values()), "")

    def needs_restart(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
        self._tell()

    def _tell(self) -> None:
        if refusal := self.refusal:
            protection = m.ProtectionReport("refused", shorten(refusal), False, self._is_guess)
        elif self._phase == "live" and self.obstacle:
            protection = m.ProtectionReport("restart", self.obstacle, self._has_snapshots)
        else:
            has_loop = self._has_loop and self._phase == "starting"
            protection = m.ProtectionReport(self._phase, "", self._has_snapshots, self._is_guess, has_loop)
        if protection != self._told:
            self._told = protection
            self._connection.send(protection)
