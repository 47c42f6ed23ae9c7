"""Where no compiler has built the guard: watches what Python does to files, to say what rules a rung out."""

import fcntl
import functools
import mmap
import os
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from torchpass_hpc.imports import when_imported
from torchpass_hpc.setup.libraries import is_users_file

_WAY_OUT = "install torchpass-hpc again where there is a C compiler, which builds its write guard"
_CHANGES = {"os.remove": "deletes", "os.rmdir": "deletes", "os.rename": "renames", "os.truncate": "truncates"}
_PROGRAMS = ("subprocess.Popen", "os.system", "os.posix_spawn")
_EVENTS = frozenset(("open", "sqlite3.connect", *_CHANGES, *_PROGRAMS))
_NATIVE_WRITERS = {"torch": "save", "safetensors.torch": "save_file", "h5py._hl.files": "make_fid"}
_PATH = (str, bytes, os.PathLike)
_LEFT = ("/dev/", "/proc/", "/sys/")
_MADE_AGAIN = ("/__pycache__", "/pymp-", "/torchinductor_")


class WriteDetector:
    """Called on any thread, and in forked children, which share its findings."""

    def __init__(self, unguarded: Collection[str]) -> None:
        self.in_setup = True
        self._unguarded = unguarded
        self._own: set[str] = set()
        self._written: set[str] = set()
        """The files that this step has begun anew."""
        self._by_threads: set[str] = set()
        """Such a write may take several steps, and holds back the snapshots meanwhile."""
        self._script = threading.get_ident()
        self._findings = {True: mmap.mmap(-1, 1024), False: mmap.mmap(-1, 1024)}
        sys.addaudithook(self._on_event)
        for module, name in _NATIVE_WRITERS.items():
            when_imported(module, functools.partial(self._watch_writer, name))

    def obstacle(self, in_setup: bool) -> str:
        """For training, it is called between any two steps."""
        if not in_setup and self._written:
            written, self._written = self._written, set()
            for path in written.intersection(_open_for_writing()):
                self._note(f"keeps {path} open to write to it")
        finding = os.fsdecode(self._findings[in_setup][:].rstrip(b"\0"))
        who = "the set-up" if in_setup else "training"
        return finding and f"{who} {finding}, and would do so a second time; {_WAY_OUT}"

    def _watch_writer(self, name: str, module: Any) -> None:
        stock = getattr(module, name)

        @functools.wraps(stock)
        def write(*args: Any, **kwargs: Any) -> Any:
            given = (*args[name != "make_fid" :][:1], kwargs.get("f"), kwargs.get("filename"))
            paths = [each for each in given if isinstance(each, _PATH)]
            is_update = name == "make_fid" and args[1] in ("a", "r+")
            if paths and (self.in_setup or is_update):
                self._note(f"writes a file with {module.__name__}")
            for each in paths:
                self._overwrite(os.path.realpath(os.fsdecode(each)))
            return stock(*args, **kwargs)

        setattr(module, name, write)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event in _PROGRAMS:
            if _is_called_by_script():
                self._note(f"runs {arguments[0]!s:.200}")
            return
        if not isinstance(arguments[0], _PATH) or arguments[0] == ":memory:":
            return
        flags = arguments[2] if event == "open" else os.O_RDWR
        if not flags & (os.O_WRONLY | os.O_RDWR) or flags & os.O_DIRECTORY:
            return
        path = os.path.realpath(os.fsdecode(arguments[0]))
        is_temporary = flags & os.O_EXCL and arguments[1] is None  # By `os.open`.
        if is_temporary or (event == "open" and os.path.isdir(path)):
            self._own.add(path)
        elif event == "os.rename" and (
            path in self._written or path in self._by_threads or not self._is_guarded(path)
        ):
            self._by_threads.discard(path)
            self._overwrite(os.path.realpath(os.fsdecode(arguments[1])))
        elif flags & os.O_TRUNC:
            self._overwrite(path)
        elif self._is_guarded(path):
            self._note(f"{_CHANGES.get(event, 'writes to')} {path}")

    def _overwrite(self, path: str) -> None:
        """A step that writes a whole file may do so again."""
        if not self._is_guarded(path):
            return
        if self.in_setup:
            self._note(f"writes to {path}")
        else:
            (self._written if threading.get_ident() == self._script else self._by_threads).add(path)

    def _is_guarded(self, path: str) -> bool:
        is_left = path.startswith(_LEFT) and not path.startswith("/dev/shm/")
        is_left = is_left or any(each in path for each in _MADE_AGAIN) or path in self._own
        return not is_left and not path.startswith(tuple(f"{each}/" for each in self._unguarded))

    def _note(self, finding: str) -> None:
        if not self._findings[self.in_setup][0]:
            self._findings[self.in_setup][:] = os.fsencode(finding)[:1024].ljust(1024, b"\0")


def _is_called_by_script() -> bool:
    """Libraries run programs to learn about the machine."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return is_users_file(frame.f_code.co_filename, frame.f_globals.get("__name__", ""))


def _open_for_writing() -> Iterator[str]:
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if fcntl.fcntl(int(name), fcntl.F_GETFL) & os.O_ACCMODE:
                yield os.readlink(f"/proc/self/fd/{name}")
