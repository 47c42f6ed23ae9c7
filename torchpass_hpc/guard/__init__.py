"""The write guard: work that runs again leaves no second mark on the job's files.

A replacement's set-up runs in a private view of the files (view.py), and a rollback undoes what the steps
since the snapshot have done (journal.py). These functions do nothing in a process that no agent has started.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchpass_hpc.guard import changes, originals, tasks, view
from torchpass_hpc.guard.journal import Saved
from torchpass_hpc.guard.library import NO_SNAPSHOT, Flag, is_preloaded
from torchpass_hpc.guard.without_library import WriteDetector
from torchpass_hpc.guard.worker import Guard
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.wire import rehearsal
from torchpass_hpc.wire.guard_library import VARIABLE

# Libraries fill these by themselves, under names that stand for the content.
_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": (),
    "TRITON_CACHE_DIR": ("~/.triton",),
    "CUDA_CACHE_PATH": ("~/.nv",),
    "TORCH_EXTENSIONS_DIR": ("~/.cache/torch_extensions", "~/.cache/torch/kernels"),
    "HF_HUB_CACHE": (),
    "HF_DATASETS_CACHE": (),
    "HF_MODULES_CACHE": (),
}

_guard: Guard | None = None
_watch: WriteDetector | None = None
_unguarded: list[str] = []
_continued: list[tuple[Any, str]] = []


def begin(journal: Journal, environment: Mapping[str, str] = os.environ) -> None:
    global _guard, _watch
    if not journal.folder:
        return
    folders = [*_caches(environment), os.path.dirname(journal.folder)]
    folders += filter(None, environment.get("TORCHPASS_UNGUARDED", "").split(":"))
    if rehearsed := environment.get(rehearsal.VARIABLE):
        folders.append(rehearsed)
        originals.refuse_without_library()
    _unguarded.extend(os.path.realpath(os.path.expanduser(each)) for each in folders)
    if not is_preloaded():
        _watch = WriteDetector(_unguarded)
        return
    _guard = Guard(journal, environment, _unguarded)
    if rehearsed:
        originals.keep(_guard.library, rehearsal.Folder(rehearsed), _caches(environment))
    # The script sees the variables that it would under torchrun. Its children are guarded all the same.
    variables = os.environ._data  # type: ignore[attr-defined]
    variables.pop(VARIABLE.encode(), None)
    preloaded = variables.pop(b"LD_PRELOAD", b"").split(b":")
    if others := [each for each in preloaded if each != _guard.library.shared.library]:
        variables[b"LD_PRELOAD"] = b":".join(others)


def begin_for_program(environment: Mapping[str, str]) -> None:
    """In a process that is about to become a program other than Python."""
    journal = Journal(environment.get("TORCHPASS_SETUP_DIR", ""), environment.get("RANK", "0"))
    if not environment.get("TORCHPASS_START", "fresh").startswith("fresh"):
        journal.read()
    begin(journal, environment)
    if _guard:
        os.set_inheritable(_guard.library.descriptor, True)


def is_available() -> bool:
    return _guard is not None


def is_up() -> bool:
    """Whether a replacement has yet to take over."""
    return bool(_guard and _guard.is_up)


def unguarded(folder: str | os.PathLike[str]) -> None:
    """Nothing under it is hidden, made private or undone."""
    _unguarded.append(path := os.path.realpath(folder))
    if _guard:
        _guard.library.set(path, Flag.UNGUARDED)


@contextmanager
def unguarded_meanwhile(folder: str | os.PathLike[str]) -> Iterator[None]:
    """For a library's own changes to a folder that the script may write to as well."""
    entry = _guard.library.entry(os.path.realpath(folder)) if _guard else None
    if entry is None or entry.flags & Flag.UNGUARDED:
        yield
        return
    entry.flags |= Flag.UNGUARDED
    try:
        yield
    finally:
        entry.flags &= ~Flag.UNGUARDED.value


def files_read() -> list[str]:
    """By the set-up of a trial."""
    return sorted({path for kind, path, _ in _guard.library.notes() if kind == "O"}) if _guard else []


def keep_changes() -> None:
    """Ends a trial, whose set-up was the job's after all."""
    if _guard and _guard.is_up:
        _guard.end_setup()
        _guard.keep_changes()


def drop_changes() -> None:
    """Ends a trial that has failed. The process must exit at once."""
    if _guard and _guard.is_up:
        view.discard(_guard.library)


def show_products() -> None:
    if _guard:
        _guard.show_products()


def continue_in(file: Any, path: str) -> None:
    """The set-up has made up another name for a log this time. From the takeover on, the job's is written."""
    if is_up() and os.path.isfile(path):
        _continued.append((file, path))


def end_setup() -> None:
    for folder in _caches(os.environ):  # The script may have named them itself.
        unguarded(folder)
    if _guard:
        _guard.end_setup()
    elif _watch:
        _watch.in_setup = False


def obstacle_to_setup() -> str:
    """Why the set-up must not run again."""
    return _guard.obstacle if _guard else _watch.obstacle(in_setup=True) if _watch else ""


def obstacle_to_steps() -> str:
    return _watch.obstacle(in_setup=False) if _watch else ""


def journal_failure() -> str:
    """Why changes do not reach the state directory, while that is so."""
    return os.strerror(number) if _guard and (number := _guard.library.shared.failure) else ""


def unexplained_file() -> str:
    """After `mark`. Why the job must stop, if a step has met a file that a lost node may have written."""
    return _guard.changes.unexplained if _guard else ""


def flush() -> dict[str, int]:
    """With each snapshot. Returns the offsets of the open files."""
    return _guard.files.flush() if _guard else {}


def capture(is_pausing: bool) -> Saved | None:
    """After `flush`, for `roll_back`. `is_pausing` means that the rank may move before its next step."""
    return _guard.changes.capture(is_pausing) if _guard else None


def keep_notes_in(descriptor: int) -> None:
    """Memory that outlives this process, and that the rank's next one on this node gets too."""
    if _guard:
        _guard.changes.spool_descriptor = descriptor


def is_mapped(address: int) -> bool:
    """Whether the script may write there, though the guard may keep the pages read-only until it does."""
    return bool(_guard and _guard.library.native.tp_is_mapped(address))


def mark(boundary: tuple[int, int] | None, retained: tuple[int, int] | None = None, step: int = 0) -> None:
    """A rollback to the snapshot at that boundary undoes what follows. With None, no rollback does.

    `retained` is the oldest snapshot that the job may still go back to. `step` counts the optimizer's steps.
    """
    if _guard:
        _guard.library.shared.step = step
        _guard.changes.retained = changes.number(retained) if retained else None
        _guard.mark(boundary)


def begin_task() -> None:
    """On a pool's thread. However old that is, a step that runs again gives it the task again."""
    if _guard:
        _guard.library.native.tp_set_born(_guard.library.shared.snapshot)


def take_item() -> None:
    """On a thread that has got from a queue what the script has put there since the latest snapshot."""
    if _guard:
        _guard.library.native.tp_take_item()


def as_task(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a pool that may run it in another process. What it changes then counts as this step's."""
    if not _guard or (snapshot := _guard.library.shared.snapshot) == NO_SNAPSHOT:
        return function
    return functools.partial(tasks.run, os.getpid(), snapshot, function)


def note_signal() -> None:
    """Before one of the script's handlers runs."""
    if _guard:
        _guard.library.native.tp_note_signal()


def detach() -> None:
    """In a forked process that changes no file, and must note nothing."""
    if is_preloaded():
        ctypes.CDLL(None).tp_detach()


def park() -> None:
    if _guard:
        _guard.park()


def roll_back(boundary: tuple[int, int], attempt: int, check: Callable[[], None], saved: Saved | None) -> str:
    """Returns why the steps since that snapshot must not run again, if so."""
    return _guard.roll_back(boundary, attempt, check, saved) if _guard else ""


def folders_set_aside() -> list[str]:
    """Where this process has put the files that a rollback has taken from an earlier run."""
    return _guard.changes.set_aside.folders() if _guard else []


def go_on(offsets: dict[str, int]) -> None:
    """Once the state is restored. In a replacement this lowers the guard."""
    if _guard and _guard.is_up:
        _guard.lower(_continued)
        _continued.clear()
    if _guard:
        _guard.return_to(offsets)


def _caches(environment: Mapping[str, str]) -> list[str]:
    """Not a folder that also holds the job, as when a variable names the user's whole scratch space."""
    named = [each for name, usual in _CACHES.items() for each in (environment.get(name), *usual) if each]
    home = environment.get("HF_HOME") or "~/.cache/huggingface"
    named += (f"{home}/{name}" for name in ("hub", "datasets", "modules"))
    own = [
        Path(os.path.realpath(each))
        for each in ("/proc/self/cwd", environment.get("TORCHPASS_SETUP_DIR", ""))
    ]
    folders = (os.path.realpath(os.path.expanduser(each)) for each in named)
    return [each for each in folders if not any(place.is_relative_to(each) for place in own)]
