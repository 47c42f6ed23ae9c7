"""`launches/<id>` in the state directory: what one call of torchpass-run keeps over the job's requeues."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from torchpass_launcher.files import replace_file

VERSION = 1


class Identity(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The script that a snapshot was taken from."""

    script: str
    checksum: str
    """Of its bytes. Empty if the script's file could not be read."""
    arguments: str = ""
    """A checksum of the script's arguments."""
    code: str = ""
    """A checksum that leaves out comments, docstrings and layout. Empty if the script is not Python."""

    def is_same_script(self, other: "Identity") -> bool:
        """By content where both could be read, and otherwise by name."""
        if not (self.checksum and other.checksum):
            return self.script == other.script
        return self.checksum == other.checksum or bool(self.code and self.code == other.code)


class Traits(msgspec.Struct, frozen=True):
    """A launch as the batch script has set it up. Values are checksums, since variables hold secrets."""

    command: str
    """The script's path, its arguments and the working directory."""
    values: dict[str, str]
    """Of each variable, as `$NAME`, and of each small file that the script or its arguments name."""
    masked: dict[str, str] = {}
    """The variables that hold a current host, address, date or restart count, with those left out."""
    hints: dict[str, str] = {}
    """What may change at a requeue, and so only decides between launches that are otherwise alike."""


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """What is fixed when a launch first starts."""

    version: int = VERSION
    job_id: str
    created: float
    turn: int
    """How many launches of the same command had come before it in that run of the batch script."""
    seed: int
    identity: Identity
    traits: Traits
    is_resumed: bool = False
    resumed: str = ""
    """The launch whose snapshot --resume asks for. Empty for whichever snapshot.json names."""
    resumed_folder: str = ""
    """The name of that snapshot's folder, if it is not simply the latest."""
    undoes: tuple[str, ...] = ()
    """The launches whose notes of changes to files this one has taken over."""
    supersedes: tuple[str, ...] = ()
    """Earlier jobs' launches in this state directory, whose snapshots go when this one stores or finishes."""


class LaunchDir:
    """One launch's folder, which is closed to other users."""

    def __init__(self, state_dir: Path, launch_id: str) -> None:
        self.id = launch_id
        self.path = state_dir / "launches" / launch_id
        self.setup = self.path / "setup"
        """The workers keep there what makes a later set-up come out as the first."""

    @classmethod
    def oldest_first(cls, state_dir: Path) -> dict["LaunchDir", Launch]:
        found = []
        for path in state_dir.glob("launches/*"):
            with suppress(OSError):
                folder = cls(state_dir, path.name)
                found.append((folder, folder.read()))
        return dict(sorted(found, key=lambda each: each[1].created))

    def create(self, launch: Launch, earlier: "LaunchDir | None" = None) -> None:
        """Also starts a launch over. With `earlier`, it goes on from that one's set-up."""
        self.path.parent.mkdir(exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        shutil.rmtree(self.setup, ignore_errors=True)
        self.unmark("set-up")
        if earlier and earlier.setup.is_dir():
            shutil.copytree(earlier.setup, self.setup)
        self.setup.mkdir(exist_ok=True)
        self.setup.chmod(0o700)
        replace_file(self.path / "launch.json", msgspec.json.encode(launch), 0o600)

    def restore(self, launch: Launch, requeues: int) -> None:
        """After it was deleted under a running job, whose snapshots need it to be stored and resumed."""
        if not (self.path / "launch.json").exists():
            self.setup.mkdir(0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)
            self.mark(f"run.{requeues}")
            self.mark("set-up")  # In doubt, since a set-up that runs again must change nothing.
            replace_file(self.path / "launch.json", msgspec.json.encode(launch), 0o600)

    def read(self) -> Launch:
        """Workers run the code that is in this folder, so it must be the user's own."""
        status = self.path.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"other users can write to {self.path}")
        try:
            return msgspec.json.decode((self.path / "launch.json").read_bytes(), type=Launch)
        except msgspec.DecodeError as error:
            raise OSError(f"{self.path / 'launch.json'} is damaged ({error})") from None

    @property
    def setup_is_kept(self) -> bool:
        """Not if the launch has only found its training finished."""
        return any(self.setup.glob("*"))

    def stored_texts(self) -> Iterator[bytes]:
        """The user's modules and configuration files, as the workers have read them."""
        for path in self.setup.glob("*/texts/*"):
            with suppress(OSError):
                yield path.read_bytes()

    def mark(self, name: str) -> bool:
        """False if it has that mark already."""
        try:
            (self.path / name).touch(0o600, exist_ok=False)
        except FileExistsError:
            return False
        return True

    def unmark(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def has(self, name: str) -> bool:
        try:
            os.close(os.open(self.path, os.O_DIRECTORY))  # Makes NFS forget that the name was missing.
        except OSError:
            return False
        return (self.path / name).exists()
