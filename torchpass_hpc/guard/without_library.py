"""Where no compiler has built the guard: watches what Python does to files, to say what rules a rung out."""

import functools
import mmap
import os
import sys
from collections.abc import Collection
from typing import Any

from torchpass_hpc.imports import when_imported
from torchpass_hpc.setup.libraries import is_users_file

_WAY_OUT = "install torchpass-hpc again where there is a C compiler, which builds its write guard"
_CHANGES = {"os.remove": "deletes", "os.rmdir": "deletes", "os.rename": "renames", "os.truncate": "truncates"}
_PROGRAMS = ("subprocess.Popen", "os.system", "os.posix_spawn")
_EVENTS = frozenset(("open", "sqlite3.connect", *_CHANGES, *_PROGRAMS))
_NATIVE_WRITERS = {"torch": "save", "safetensors.torch": "save_file", "h5py._hl.files": "make_fid"}
_LEFT = ("/dev/", "/proc/", "/sys/")
_MADE_AGAIN = ("/__pycache__", "/pymp-", "/torchinductor_")


class WriteDetector:
    """Called on any thread, and in forked children, which share its findings."""

    def __init__(self, unguarded: Collection[str]) -> None:
        self.in_setup = True
        self._unguarded = unguarded
        self._own: set[str] = set()
        self._findings = {True: mmap.mmap(-1, 1024), False: mmap.mmap(-1, 1024)}
        sys.addaudithook(self._on_event)
        for module, name in _NATIVE_WRITERS.items():
            when_imported(module, functools.partial(self._watch_writer, name))

    def obstacle(self, in_setup: bool) -> str:
        finding = os.fsdecode(self._findings[in_setup][:].rstrip(b"\0"))
        who = "the set-up" if in_setup else "training"
        return finding and f"{who} {finding}, and would do so a second time; {_WAY_OUT}"

    def _watch_writer(self, name: str, module: Any) -> None:
        stock = getattr(module, name)

        @functools.wraps(stock)
        def write(*args: Any, **kwargs: Any) -> Any:
            if self.in_setup and any(
                isinstance(each, str | bytes | os.PathLike) for each in (*args, *kwargs.values())
            ):
                self._note(f"writes a file with {module.__name__}")
            return stock(*args, **kwargs)

        setattr(module, name, write)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event in _PROGRAMS:
            if self.in_setup and _is_called_by_script():
                self._note(f"runs {arguments[0]!s:.200}")
            return
        if not isinstance(arguments[0], str | bytes | os.PathLike) or arguments[0] == ":memory:":
            return
        flags = arguments[2] if event == "open" else os.O_RDWR | (0 if event == "os.rename" else os.O_APPEND)
        if not flags & (os.O_WRONLY | os.O_RDWR) or flags & os.O_DIRECTORY:
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if flags & os.O_EXCL or (event == "open" and os.path.isdir(path)):  # As temporary files are made.
            self._own.add(path)
        elif (self.in_setup or flags & os.O_APPEND) and self._is_guarded(path):
            self._note(f"{_CHANGES.get(event, 'writes to')} {path}")
        elif event == "os.rename" and self._is_guarded(target := os.path.abspath(os.fsdecode(arguments[1]))):
            self._note(f"writes to {target}") if self.in_setup else None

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
