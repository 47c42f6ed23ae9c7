"""Gives a replacement the source text that the original ran, whatever has become of the files.

The original reads its files as it would under torchrun, and stores each text in the journal.
"""

import ast
import importlib.util
import io
import linecache
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.setup.journal import Journal, digest, read_file
from torchpass_hpc.setup.libraries import is_users_file

_FIRST_RUN = "source 0 "


class Sources:
    """The texts of the user's Python files in this process. Paths are absolute."""

    def __init__(self, journal: Journal) -> None:
        self.in_setup = True
        self.edited: set[str] = set()
        """The files that are no longer what this process runs."""
        self._journal = journal
        self._texts: dict[str, bytes] = {}
        self._digests: dict[str, str] = {}
        self._runs: Counter[str] = Counter()
        self._reloaded = ""
        self._stored: set[str] = set()
        self._stored_names: set[str] = set()

    def install(self) -> None:
        get_code, open_code = SourceFileLoader.get_code, io.open_code

        def get_stored_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            path = os.path.abspath(loader.path)
            if is_users_file(path, name or ""):
                text = self.load(path)
                if path in self.edited or _may_have_stale_bytecode(path):
                    return loader.source_to_code(text, loader.path)
            return get_code(loader, name)

        def open_stored_code(path: str) -> Any:
            """`runpy.run_path` reads this way."""
            is_run = sys._getframe(1).f_globals.get("__name__") == "runpy" and not os.path.isdir(path)
            if is_run and (os.path.isfile(path) or self.exists(path)):
                return io.BytesIO(self.load(os.path.abspath(path), may_be_reload=False))
            return open_code(path)

        SourceFileLoader.get_code = get_stored_code  # type: ignore[method-assign, assignment]
        io.open_code = open_stored_code
        self.note_journal()

    def note_journal(self) -> None:
        """After it has been read."""
        self._stored = self._stored_paths()
        self._stored_names = {part.removesuffix(".py") for path in self._stored for part in path.split("/")}
        if self._stored and self not in sys.meta_path and PathFinder in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def load(self, path: str, may_be_reload: bool = True) -> bytes:
        """The text to run now. A set-up may write a file and run it several times, so runs are counted."""
        count = self._runs[path]
        if count and not (self.in_setup or may_be_reload):
            return read_file(path)
        key = f"source {count} {path}"
        text = self._journal.text(key) if self.in_setup or not count else None
        if text is None and not count:
            text = self._texts.get(path)
        if text is None:
            self.edited.discard(path)
            text = read_file(path)
        elif text != _on_disk(path):
            self.edited.add(path)
        if self.in_setup or not count:
            self._journal.add_text(key, text)
        elif text != self._texts[path]:
            self._reloaded = path
        self._note_run(path, text)
        return text

    def note_loaded(self, path: str) -> None:
        """For a file that Python had read before the library was imported."""
        if (text := _on_disk(path)) is not None:
            self._journal.add_text(_FIRST_RUN + path, text)
            self._note_run(path, text)
            if (stored := self._journal.text(_FIRST_RUN + path)) and _differ_in_comments_only(stored, text):
                self._digests[path] = digest(stored)

    def read(self, path: str) -> bytes:
        """The text to analyse, also of a file that has not run yet."""
        if path in self._texts:
            return self._texts[path]
        if not is_users_file(path):
            return read_file(path)
        text = self._journal.text(key := f"analysed {path}")
        text = self._journal.text(_FIRST_RUN + path) if text is None else text
        text = read_file(path) if text is None else text
        self._journal.add_text(key, text)
        return text

    def exists(self, path: str) -> bool:
        path = os.path.abspath(path)
        return path in self._stored or f"analysed {path}" in self._journal.earlier or os.path.isfile(path)

    def is_stored_folder(self, path: str) -> bool:
        return any(each.startswith(path + os.sep) for each in self._stored)

    def is_edited(self, path: str) -> bool:
        return self._journal.text(_FIRST_RUN + path) not in (None, _on_disk(path))

    def has_edits(self) -> bool:
        return any(map(self.is_edited, self._stored_paths()))

    def mention(self, *words: bytes) -> bool:
        return any(word in text for text in self._texts.values() for word in words)

    def capture(self) -> dict[str, str]:
        if self._reloaded:
            raise Refusal(
                f"{self._reloaded} was edited and then imported again during training, which a "
                "replacement cannot repeat; import it once"
            )
        return self._digests

    def check(self, digests: dict[str, str]) -> None:
        """Refuses if the journal has failed to give this process the texts behind a snapshot."""
        for path, expected in digests.items():
            if path not in self._digests:
                stored = self._journal.text(_FIRST_RUN + path)
                if (text := _on_disk(path) if stored is None else stored) is None:
                    continue  # An import of it fails, so no other text can run.
                self._texts[path], self._digests[path] = text, digest(text)
            if self._digests[path] != expected:
                raise Refusal(
                    f"{path} has been edited since the job began, and its earlier text could not be used; "
                    "undo the edit"
                )

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Finds a module where the original did, even if it has been deleted or moved."""
        tail = name.rpartition(".")[2]
        if tail not in self._stored_names:
            return None
        lost_folders = []
        for folder in (each for each in (sys.path if path is None else path) if isinstance(each, str)):
            stem = os.path.abspath(os.path.join(folder, tail))
            for file in (os.path.join(stem, "__init__.py"), stem + ".py"):
                if file in self._stored:
                    return importlib.util.spec_from_file_location(name, file)
            if (found := PathFinder.find_spec(name, [folder])) and found.loader:
                return None
            if not found and self.is_stored_folder(stem):
                lost_folders.append(stem)
        if not lost_folders or PathFinder.find_spec(name, path):
            return None
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = lost_folders
        return namespace

    def _stored_paths(self) -> set[str]:
        return {key.removeprefix(_FIRST_RUN) for key in self._journal.earlier if key.startswith(_FIRST_RUN)}

    def _note_run(self, path: str, text: bytes) -> None:
        self._runs[path] += 1
        self._texts[path] = text
        self._digests.setdefault(path, digest(text))
        with suppress(SyntaxError, ValueError):
            lines = io.StringIO(importlib.util.decode_source(text).removesuffix("\n") + "\n").readlines()
            # With no time in the entry, linecache never looks at the file.
            linecache.cache[path] = (len(text), None, lines, path)


def _on_disk(path: str) -> bytes | None:
    try:
        return read_file(path) if os.path.isfile(path) else None  # Reading a pipe would use it up.
    except OSError:
        return None


def _may_have_stale_bytecode(path: str) -> bool:
    """Python goes by the size and the second, and so can miss an edit."""
    try:
        return os.stat(importlib.util.cache_from_source(path)).st_mtime_ns <= os.stat(path).st_ctime_ns
    except (OSError, NotImplementedError):
        return False


def _differ_in_comments_only(first: bytes, second: bytes) -> bool:
    try:
        return first == second or ast.dump(ast.parse(first)) == ast.dump(ast.parse(second))
    except (SyntaxError, ValueError):
        return False
