"""TensorBoard's event files, by torch's writer or by tensorboardX.

Each event is appended at once, by the thread that logs it. So the file is a log like any other, from which
the write guard takes back the steps that run again. A new process appends to the job's file.
"""

import functools
import importlib
import io
import itertools
import os
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from torchpass_hpc.setup import process
from torchpass_hpc.trackers.base import Tracker, TrackerContext

_FILE = "_torchpass_file"
_numbers = itertools.count()
Saved = tuple[str, str, bool]
"""An open file's folder and path, and whether it is a SummaryWriter's main one."""


class _EventFile:
    def __init__(self, folder: str, path: str, owner: Any) -> None:
        self.folder = folder
        """As the script gave it."""
        self.path = path
        self.is_open = True
        self.owner: Callable[[], Any] = weakref.ref(owner) if owner else lambda: None
        """The SummaryWriter whose main file it is."""


class TensorBoard(Tracker):
    """For the `EventFileWriter` of either package. One with a remote folder is left as it is."""

    def __init__(self, place: TrackerContext, module: ModuleType) -> None:
        super().__init__(place)
        self._is_stock = module.__name__.startswith("tensorboard.")
        records = importlib.import_module(f"{module.__package__}.record_writer")
        self._checksum, self._event = records.masked_crc32c, module.event_pb2.Event
        self._lock = threading.RLock()
        self._files: weakref.WeakValueDictionary[int, _EventFile] = weakref.WeakValueDictionary()
        self._unclaimed: list[Saved] = []
        """The job's open files that this process has no writer for yet."""
        self._renamed: dict[str, str] = {}
        """The job's folders, by the names that this process has made up for them."""
        self._made: list[str] = []
        kind = module.EventFileWriter
        self._replace_init(kind)
        self._replace(kind, "add_event", self._append)
        self._replace(kind, "get_logdir", lambda file: file.folder)
        self._replace(kind, "flush", lambda file: None)
        self._replace(kind, "close", lambda file: setattr(file, "is_open", False))
        self._replace(kind, "reopen", lambda file: setattr(file, "is_open", True))

    def capture(self) -> list[Saved]:
        own = ((file.folder, file.path, file.owner() is not None) for file in self._open_files())
        return [*own, *self._unclaimed]

    def restore(self, saved: list[Saved] | None) -> None:
        held = {file.path for file in self._open_files()}
        self._unclaimed = [each for each in saved or () if each[1] not in held]
        if not self._context.is_taking_over:
            return
        paths = {each[1] for each in saved or ()}
        strangers = [file for file in self._open_files() if file.path not in paths and not self._claim(file)]
        # The others have a name from the clock or the host, and were made in the same order.
        owned = [file for file in strangers if file.owner()]
        for file, folder in zip(owned, [each[0] for each in self._unclaimed if each[2]], strict=False):
            if not process.is_given_anew(file.folder, folder):
                self._renamed[file.folder] = folder
        for file in strangers:
            file.folder = self._jobs_name(file.folder)
            self._claim(file)
        for file in owned:
            members = vars(file.owner())
            members.update({name: file.folder for name in ("log_dir", "logdir") if name in members})
            members["all_writers"] = {each.get_logdir(): each for each in members["all_writers"].values()}

    def take_over(self) -> None:
        for folder in reversed(self._made):
            if self._jobs_name(folder) != folder:
                with suppress(OSError):
                    os.unlink(folder) if os.path.islink(folder) else os.rmdir(folder)  # The guard's link.

    def _open_files(self) -> list[_EventFile]:
        return [file for file in list(self._files.values()) if file.is_open]

    def _jobs_name(self, folder: str) -> str:
        for own, jobs in self._renamed.items():
            if f"{folder}/".startswith(os.path.join(own, "")):
                return jobs + folder.removeprefix(own)
        return folder

    def _claim(self, file: _EventFile) -> bool:
        """Gives it the job's file in its folder, or else moves it there."""
        file.path = os.path.abspath(os.path.join(file.folder, os.path.basename(file.path)))
        for each in self._unclaimed:
            if os.path.dirname(each[1]) == os.path.dirname(file.path):
                self._unclaimed.remove(each)
                file.path = each[1]
                return True
        return False

    def _replace_init(self, kind: Any) -> None:
        stock = kind.__init__

        @functools.wraps(stock)
        def init(
            writer: Any,
            logdir: Any,
            max_queue_size: int = 10,
            flush_secs: int = 120,
            filename_suffix: str = "",
        ) -> None:
            folder = os.fspath(logdir)
            if "://" in folder or not self._context.is_own_process():
                stock(writer, logdir, max_queue_size, flush_secs, filename_suffix)
                return
            folder, number = self._jobs_name(folder), next(_numbers)
            name = f"events.out.tfevents.{int(time.time()):010}.{socket.gethostname()}"
            name += f".{os.getpid()}.{number}" * self._is_stock + filename_suffix
            file = _EventFile(folder, os.path.abspath(os.path.join(folder, name)), _summary_writer())
            self._files[number] = vars(writer)[_FILE] = file
            if not self._context.is_taking_over:
                self._claim(file)
            elif not os.path.isdir(folder):  # The script may put more into it.
                os.makedirs(folder)
                self._made.append(folder)
            vars(writer).update(_logdir=folder, _file_name=file.path)
            self._append(file)

        kind.__init__ = init

    def _replace(self, kind: Any, name: str, act: Callable[..., Any]) -> None:
        if stock := getattr(kind, name, None):

            @functools.wraps(stock)
            def method(writer: Any, *args: Any) -> Any:
                return act(vars(writer)[_FILE], *args) if _FILE in vars(writer) else stock(writer, *args)

            setattr(kind, name, method)

    def _append(self, file: _EventFile, *events: Any) -> None:
        """A rollback may have removed the file. Closing it each time takes it to a network disk at once."""
        if self._context.is_taking_over or not file.is_open:
            return
        with self._lock:
            if not os.path.exists(file.path):
                os.makedirs(os.path.dirname(file.path), exist_ok=True)
                events = (self._event(wall_time=time.time(), file_version="brain.Event:2"), *events)
            if events:
                with io.FileIO(file.path, "a") as raw, io.BufferedWriter(raw) as output:
                    output.write(b"".join(self._record(each.SerializeToString()) for each in events))

    def _record(self, content: bytes) -> bytes:
        length = struct.pack("<Q", len(content))
        return b"".join(part + struct.pack("<I", self._checksum(part)) for part in (length, content))


def _summary_writer() -> Any:
    """The one that is making its main file, if that is the caller."""
    frame = sys._getframe(1)
    while (caller := frame.f_back) and caller.f_code.co_name in ("__init__", "_get_file_writer"):
        if (frame := caller).f_code.co_name == "_get_file_writer":
            return frame.f_locals["self"]
    return None
