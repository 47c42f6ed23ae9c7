"""The folder in which the runs keep their records, and the process that cleans up however verify ends."""

import errno
import fcntl
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from torchpass_hpc.wire.rehearsal import Folder
from torchpass_launcher import errors, reaping
from torchpass_launcher.console import complain
from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.registry import users_directory
from torchpass_launcher.verify import claims, nodes, other_versions
from torchpass_launcher.verify.originals import Output
from torchpass_launcher.wording import count, names

_stop_signal = 0


class Interrupted(Exception):
    """By a signal. Raised only where verify waits, so that none can cut a restore short."""


class NotRestored(Exception):
    """Some of the user's files are not back in their place. The text says which, and what to do."""


class Place(msgspec.Struct, frozen=True):
    """Where the workers run, which is where their files are restored."""

    is_on_nodes: bool = False
    srun_args: list[str] = []


class Workspace:
    def __init__(self, path: Path, place: Place) -> None:
        self.path, self.place = path, place
        self.kept: list[str] = []
        """The folders with what other processes may have written during a run."""

    def restore(self, folder: Folder, is_finished: bool = False) -> dict[str, Output]:
        """Returns the files as a finished run had left them."""
        restored = nodes.restore(folder, self.place.srun_args, self.place.is_on_nodes, is_finished)
        self._keep_other_versions(folder)
        if troubles := restored.troubles:
            raise NotRestored(
                f"{count(len(troubles), 'file')} could not be put back, such as {troubles[0]}. "
                f"The originals are in {folder.originals}. Mend that, and run `{self.restore_command}`"
            )
        shutil.rmtree(folder.originals, ignore_errors=True)
        return restored.outputs

    def _keep_other_versions(self, folder: Folder) -> None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{folder.path.name}"
        target = self.path.with_name("verify-kept") / name
        try:
            paths = other_versions.move_out(folder.originals, target)
        except OSError as error:
            raise NotRestored(
                f"cannot move files that another process may have written to {target}: {error.strerror}. "
                f"Mend that, and run `{self.restore_command}`"
            ) from None
        if paths:
            self.kept.append(str(target))
            with suppress(OSError):  # The terminal may be gone.
                complain(
                    f"another process may have written to {names(paths)} during the run. "
                    f"That is taken back too, and kept in {target}",
                    "warning",
                )

    @property
    def restore_command(self) -> str:
        return f"torchpass verify --restore {self.path}"

    def unrestored(self) -> list[Folder]:
        folders = (Folder(each.parent) for each in self.path.glob("*/originals"))
        return [each for each in folders if any(each.originals.glob("*.name")) or _has_other(each)]

    def keep_logs(self) -> Path | None:
        """Outside the user's project, in place of the last verify's."""
        with suppress(OSError, RuntimeError):
            shutil.rmtree(target := users_directory() / "verify", ignore_errors=True)
            target.mkdir(0o700, parents=True)
            for log in self.path.glob("*.log"):
                shutil.copyfile(log, target / log.name)
            return target
        return None


def _has_other(folder: Folder) -> bool:
    return bool(other_versions.entries(folder.originals))


@contextmanager
def open_workspace(parent: Path, place: Place) -> Iterator[Workspace]:
    workspace = Workspace(parent.resolve() / "verify-runs", place)
    missing = [each for each in workspace.path.parents if not each.exists()]
    try:
        workspace.path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot make {workspace.path}: {error.strerror}. Give --state-dir a writable folder."
        ) from None
    with _locked(workspace.path):
        if workspace.unrestored():
            raise UsageError(
                "an earlier verify was killed before it had put your files back. To do that now, run "
                f"`{workspace.restore_command}`. To keep them as they are, delete that folder."
            )
        for each in filter(Path.is_dir, workspace.path.iterdir()):
            shutil.rmtree(each)
        for each in workspace.path.glob("*.log"):
            each.unlink()
        (workspace.path / "place.json").write_bytes(msgspec.json.encode(place))
        claims.begin(workspace.path)
        try:
            yield workspace
        finally:
            if not workspace.unrestored():
                claims.end(workspace.path)
                shutil.rmtree(workspace.path, ignore_errors=True)
                for each in missing:
                    with suppress(OSError):
                        each.rmdir()


def restore_after_kill(path: Path) -> None:
    try:
        place = msgspec.json.decode((path / "place.json").read_bytes(), type=Place)
    except (OSError, msgspec.DecodeError):
        raise UsageError(f"{path} holds nothing to restore. Name the folder that verify has named.") from None
    workspace = Workspace(path.resolve(), place)
    with _locked(path):
        for folder in workspace.unrestored():
            workspace.restore(folder)
        claims.end(workspace.path)
        shutil.rmtree(path, ignore_errors=True)


def check_signals() -> None:
    if _stop_signal:
        raise Interrupted


def in_own_session(work: Callable[[], int]) -> int:
    """Works in a child, which outlives even a SIGKILL of this process's group, and restores the files."""
    parent = os.getpid()
    signums = {
        signal.SIGTERM,
        *(each for each in reaping.STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN),
    }
    sys.stdout.flush()
    with reaping.signals_blocked(signums):
        child = os.fork()
        for signum in signums:
            signal.signal(signum, (lambda number, _: os.kill(child, number)) if child else _note_signal)
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        for signum in signums:
            signal.signal(signum, signal.SIG_IGN)
        return status if status >= 0 else 128 - status
    status = 1
    try:
        os.setsid()
        reaping.die_with_parent(signal.SIGTERM, parent)
        reaping.become_subreaper()
        status = _conclude(work)
        sys.stdout.flush()
    finally:
        os._exit(status)


def _conclude(work: Callable[[], int]) -> int:
    try:
        return work()
    except Interrupted:
        return 128 + _stop_signal
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (UsageError, NotRestored) as error:
        complain(str(error))
        return errors.BAD_USAGE if isinstance(error, UsageError) else 1
    except Exception:
        traceback.print_exc()
        return 1


def _note_signal(signum: int, _frame: object) -> None:
    global _stop_signal
    _stop_signal = _stop_signal or signum


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with open(folder / "lock", "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:  # Some file systems have no locks.
                raise UsageError(
                    f"another verify is using {folder}, and the two would write the same files. Wait for it."
                ) from None
        yield
