"""Where the launchers of one run find each other: `runs/<key>` in the state directory, closed to other users.

A state directory may see several runs: after a requeue, or when a batch script calls the launcher twice.
"""

import asyncio
import os
import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from torchpass_hpc.wire.messages import Address
from torchpass_launcher import background
from torchpass_launcher.errors import UsageError
from torchpass_launcher.files import writing
from torchpass_launcher.protocol.messages import Claim, Outcome

Stored = TypeVar("Stored")

_SECRET_BYTES = 32
_WORTH_PACKING = 4096
LONGEST_SILENCE = 3
"""In heartbeat timeouts: a coordinator's loss, and the election after it."""


class RunDir:
    """One run's folder: its secret, its terms, the votes of its elections, and its outcome.

    Each call may block on the filesystem, so an event loop makes it on another thread.
    """

    def __init__(self, state_dir: Path, key: str) -> None:
        self.state_dir = state_dir
        self.key = key
        self.path = state_dir / "runs" / key

    @classmethod
    def newest_first(cls, state_dir: Path) -> list["RunDir"]:
        dated = [(path.stat().st_mtime, path.parent.name) for path in state_dir.glob("runs/*/secret")]
        return [cls(state_dir, key) for _, key in sorted(dated, reverse=True)]

    async def check_answers(self, patience: float) -> None:
        """Before the first call that would wait for ever."""
        if await background.attempt(lambda: os.path.exists(self.path), patience) is None:
            raise UsageError(
                f"the state directory {self.state_dir} has not answered for {patience:g} s. "
                "Give --state-dir a directory on a filesystem that works."
            )

    def create_parent(self) -> None:
        with self.explaining_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(self.path.parent, os.W_OK) or not os.access(self.state_dir, os.W_OK):
                raise PermissionError(0, "Permission denied")

    def create(self, secret: bytes = b"") -> bool:
        """Any number of launchers may do this at once: they end up with one secret. True for the first."""
        self.create_parent()
        with self.explaining_errors():
            self.path.mkdir(mode=0o700, exist_ok=True)
            if self.path.stat().st_uid != os.getuid() and self.path.stat().st_mode & 0o022:
                raise PermissionError(0, f"another user has made {self.path}")
            return self._publish("secret", secret or secrets.token_bytes(_SECRET_BYTES))

    def secret(self) -> bytes | None:
        return self._read("secret")

    def sign_in(self, node: str) -> bool:
        """False if that name is taken."""
        return self.mark("node", node)

    def signed_in(self) -> set[str]:
        return self.marks("node")

    def mark(self, kind: str, name: str) -> bool:
        """False if it is there already."""
        return self._publish(f"{kind}.{name}", b"")

    def marks(self, kind: str) -> set[str]:
        return {path.name.removeprefix(f"{kind}.") for path in self.path.glob(f"{kind}.*")}

    def keep(self, name: str, value: object) -> None:
        """The first value stays."""
        self._publish(name, msgspec.json.encode(value))

    def kept(self, name: str, kind: type[Stored]) -> Stored | None:
        content = self._read(name)
        return msgspec.json.decode(content, type=kind) if content else None

    def claim(self, claim: Claim) -> bool:
        """False if another agent has that term, or a later one: a failing disk leaves gaps."""
        if max(self._terms(), default=-1) >= claim.term:
            return False
        content = msgspec.json.encode(claim)
        # It names all nodes, and in an election all of them read it.
        packed = zlib.compress(content) if len(content) > _WORTH_PACKING else content
        return self._publish(f"coordinator.{claim.term}", packed)

    def has_claim(self, term: int) -> bool:
        return (self.path / f"coordinator.{term}").exists()

    def claim_of(self, term: int) -> Claim | None:
        if not (content := self._read(f"coordinator.{term}")):
            return None
        return msgspec.json.decode(content if content[:1] == b"{" else zlib.decompress(content), type=Claim)

    def latest_claim(self) -> Claim | None:
        terms = self._terms()
        return self.claim_of(max(terms)) if terms else None

    def conclude(self, outcome: Outcome) -> bool:
        """False if the run already has an outcome."""
        is_first = self._publish("outcome", msgspec.json.encode(outcome))
        (self.path / "recipe").unlink(missing_ok=True)  # It has the job's environment, tokens and all.
        return is_first

    def outcome(self) -> Outcome | None:
        return self.kept("outcome", Outcome)

    def show_life(self) -> None:
        """Shows nodes that are cut off, but see the filesystem, that the job lives."""
        with open(os.open(self.path / "pulse", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(secrets.token_bytes(8))

    async def shows_life(self, heartbeat_timeout: float) -> bool:
        before = await background.attempt(lambda: self._read("pulse"), heartbeat_timeout)
        await asyncio.sleep(heartbeat_timeout)
        return await background.attempt(lambda: self._read("pulse"), heartbeat_timeout) not in (None, before)

    async def wait_for_end(self, heartbeat_timeout: float) -> Outcome | None:
        """None if the job has died without a word, or the directory hangs."""
        patience = LONGEST_SILENCE * heartbeat_timeout + 5
        last, deadline = None, time.monotonic() + patience
        while seen := await background.attempt(lambda: (self.outcome(), self._read("pulse")), patience):
            outcome, pulse = seen
            if pulse != last:
                last, deadline = pulse, time.monotonic() + patience
            if outcome or time.monotonic() > deadline:
                return outcome
            await asyncio.sleep(min(0.5, heartbeat_timeout))
        return None

    def register_voter(self, term: int, node: str, addresses: tuple[Address, ...]) -> bool:
        """False if it has answered already."""
        # In a directory of its own, since every voter lists this one for the latest claim.
        (self.path / f"roll.{term}").mkdir(0o700, exist_ok=True)
        return self._publish(f"roll.{term}/answer@{node}", msgspec.json.encode(addresses))

    def voter_addresses(self, term: int, node: str) -> tuple[Address, ...]:
        return self.kept(f"roll.{term}/answer@{node}", tuple[Address, ...]) or ()

    def vote(self, term: int, node: str, choice: str, earlier: str) -> None:
        """In the file's name, so that one listing counts all votes."""
        ballot = f"roll.{term}/vote@{node}@"
        if earlier:
            os.replace(self.path / f"{ballot}{earlier}", self.path / f"{ballot}{choice}")
        else:
            self._publish(f"{ballot}{choice}", b"")

    def votes(self, term: int) -> dict[str, str]:
        ballots = (name.split("@") for name in os.listdir(self.path / f"roll.{term}"))
        return {words[1]: words[2] for words in ballots if words[0] == "vote"}

    def _terms(self) -> list[int]:
        return [int(path.suffix[1:]) for path in self.path.glob("coordinator.*")]

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"cannot use the state directory {self.state_dir}: {error.strerror or error}. "
                "Give --state-dir a directory that you can write to and that all nodes share."
            ) from None

    def _publish(self, name: str, content: bytes) -> bool:
        try:
            with writing(self.path / name, 0o600, is_exclusive=True) as file:
                file.write(content)
        except FileExistsError:
            return False
        return True

    def _read(self, name: str) -> bytes | None:
        file = self.path / name
        try:
            os.close(os.open(file.parent, os.O_DIRECTORY))  # Makes NFS forget that the name was missing.
            with open(file, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW)) as opened:
                return opened.read()
        except OSError:
            return None
