"""One rank's part in the journal of changes: its segments, its trash, and its share of each rollback."""

import itertools
import json
import os
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchpass_hpc.guard import changes, undoing
from torchpass_hpc.guard.changes import ROLLBACKS, Change, Kind
from torchpass_hpc.guard.disks import Disks
from torchpass_hpc.guard.library import NO_SNAPSHOT, Flag, Library
from torchpass_hpc.setup.journal import digest

_SEGMENT_SECONDS = 60
_KEPT_SECONDS = 3600
"""A snapshot on disk may be that much older than the job's last step."""
_KEPT_SNAPSHOTS = 3
_POLL_INTERVAL = 0.005
_SEGMENT_KILOBYTES, _KEPT_BYTES = 16 << 10, 64 << 20


class ChangeJournal:
    """Used on the script's thread."""

    def __init__(self, library: Library, disks: Disks, setup_folder: Path, rank: str, run: str) -> None:
        self.folder = setup_folder / "v1" / "changes"
        self.trash = setup_folder.parent / "files" / rank
        self.repeats: dict[str, tuple[bytes, bool]] = {}
        self._library, self._disks, self._rank = library, disks, rank
        self._is_served = disks.is_served(os.path.realpath(setup_folder))
        self._node, self._launch, self._run = map(_word, (os.uname().nodename, setup_folder.parent.name, run))
        self._snapshots: deque[int] = deque(maxlen=_KEPT_SNAPSHOTS)
        self.retained: int | None = None
        self._segment_began = 0.0
        self._opens = 0
        self._repeats_until = NO_SNAPSHOT
        library.shared.trash = os.fsencode(self.trash)

    def clear(self) -> None:
        """For a start from the top."""
        shutil.rmtree(self.folder / self._rank, ignore_errors=True)
        self.empty_trash()

    def empty_trash(self) -> None:
        shutil.rmtree(self.trash, ignore_errors=True)

    def mark(self, snapshot: int) -> None:
        """From now on, changes count as later than that snapshot."""
        shared, native = self._library.shared, self._library.native
        if snapshot == NO_SNAPSHOT:
            native.tp_mark(snapshot)
            return
        if snapshot not in self._snapshots:
            self._snapshots.append(snapshot)
        if shared.repeats and snapshot > self._repeats_until:
            self._expect({}, [], [])
        is_old = shared.journalled and time.monotonic() - self._segment_began > _SEGMENT_SECONDS
        is_old = is_old or shared.journalled > _SEGMENT_KILOBYTES
        if is_new := not self._segment_began or is_old:
            self._begin_segment(snapshot)
        elif not self._is_served:
            native.tp_reopen_if_deleted()
        native.tp_mark(snapshot)
        if is_new or shared.opens != self._opens:
            self._opens = shared.opens
            if shared.journalled or is_old:
                native.tp_note_snapshot()
        if shared.journalled and self._is_served:
            native.tp_start_sending(-1)
        if shared.trashed:
            self._prune_trash()

    def flush(self) -> None:
        """Another node is about to read it."""
        if self._library.shared.journalled:
            with suppress(OSError), open(self._library.shared.journal, "ab") as segment:
                os.fsync(segment.fileno())

    def roll_back(self, snapshot: int, attempt: int, check: Callable[[], None]) -> None:
        """All ranks call it, once none writes. `check` raises if the wait for another rank is to end."""
        self._segment_began = 0.0
        self._snapshots.clear()
        reports = []
        if changes.segments(self.folder):
            name = f"{self._run}-{attempt}"
            reports.append(self._roll_back_shared(name, snapshot, check))
            own = changes.standing(self.folder, snapshot, self._rank)
            local = [each for each in self._on_local_disks(own) if each.segment.node == self._node]
            if any(each.snapshot >= snapshot for each in local):
                reports.append(self._undo(f"{name}-{self._rank}", local, snapshot))
        self._repeats_until = max((each["until"] for each in reports), default=NO_SNAPSHOT)
        lines = [line for each in reports for line in each["lines"].get(self._rank, ())]
        names = [path for each in reports for path in each["names"]]
        self._expect(_read_lines(lines), names, [path for each in reports for path in each["folders"]])

    def _roll_back_shared(self, name: str, snapshot: int, check: Callable[[], None]) -> dict[str, Any]:
        """One rank does it for all, since one may have renamed a folder that others have written to."""
        folder = self.folder / ROLLBACKS
        try:
            (folder / name).mkdir(parents=True)
        except FileExistsError:
            while name in (names := changes.names_in(folder)) and f"{name}.done" not in names:
                check()
                time.sleep(_POLL_INTERVAL)
            with suppress(OSError, ValueError):
                return dict(json.loads((folder / f"{name}.done").read_bytes()))
            name = ""
        except OSError:
            name = ""
        report = self._undo(name, self._on_shared_disks(snapshot), snapshot)
        if name:
            try:
                _write(folder / f"{name}.done", report)
            except OSError:
                with suppress(OSError):
                    (folder / name).rmdir()
        return report

    def _undo(self, name: str, standing: list[Change], snapshot: int) -> dict[str, Any]:
        """With no `name`, or no room for its note, the changes stay and the replay is told to expect them.

        A later rollback would otherwise undo them a second time.
        """
        if not (due := [each for each in standing if each.snapshot >= snapshot]):
            return _report([], undoing.Outcome(), snapshot)
        # Between two runs the user has seen the files. Another launch may not even write to the same ones.
        reach: undoing.Reach = "logs" if any(each.segment.run != self._run for each in due) else "all"
        # First as if all went well: undoing a change twice would do harm, and not undoing it does little.
        is_noted = bool(name) and self._note_rollback(name, due, set())
        if not is_noted or any(each.segment.launch != self._launch for each in due):
            reach = "nothing"
        outcome = undoing.undo(standing, snapshot, reach)
        if is_noted:
            self._note_rollback(name, due, outcome.kept)
        return _report(due, outcome, snapshot)

    def _on_shared_disks(self, snapshot: int) -> list[Change]:
        standing = changes.standing(self.folder, snapshot)
        local = set(self._on_local_disks(standing))
        return [each for each in standing if each not in local]

    def _note_rollback(self, name: str, due: list[Change], kept: set[Change]) -> bool:
        undone = defaultdict(list)
        for each in due:
            if each not in kept:
                undone[each.segment.name].append(each.place)
        kept_in = sorted({each.segment.name for each in kept})
        with suppress(OSError):
            _write(self.folder / ROLLBACKS / f"{name}.json", {"undone": undone, "kept": kept_in})
            return True
        return False

    def _on_local_disks(self, standing: list[Change]) -> list[Change]:
        """Those that no other node can see."""
        folders = {os.path.dirname(each.path) for each in standing if each.path}
        local = {each for each in folders if self._disks.mount_of(each) in self._disks.local}
        return [each for each in standing if os.path.dirname(each.path) in local]

    def _expect(self, texts: dict[str, tuple[bytes, bool]], names: list[str], folders: list[str]) -> None:
        library = self._library
        if library.shared.repeats:
            library.clear_all(Flag.REPEATED)
        library.set_repeats(texts, list(self.repeats))
        self.repeats = texts
        for path in names:
            library.set(path, Flag.REPEATED)
        for path in folders:
            library.set(path, Flag.UNDONE)
        library.shared.repeats = bool(texts or names)

    def _begin_segment(self, snapshot: int) -> None:
        shared, self._segment_began = self._library.shared, time.monotonic()
        name = f"{time.time_ns()}-{snapshot}-{self._node}-{self._launch}-{self._run}"
        with suppress(OSError):
            for folder in (self.folder.parent, self.folder, self.folder / self._rank):
                folder.mkdir(0o700, exist_ok=True)
        own = changes.segments(self.folder, self._rank).get(self._rank, [])
        size = 0
        for newer, older in itertools.pairwise(reversed(own)):
            with suppress(OSError):
                size += older.path.stat().st_size
                is_spare = size > _KEPT_BYTES or time.time() - newer.time / 1e9 > _KEPT_SECONDS
                if is_spare and newer.snapshot < self._oldest():
                    older.path.unlink()
        shared.journal = os.fsencode(self.folder / self._rank / name)
        shared.segment += 1
        shared.journalled = 0

    def _oldest(self) -> int:
        """Of the snapshots that the job may go back to."""
        return self._snapshots[0] if self.retained is None else min(self._snapshots[0], self.retained)

    def _prune_trash(self) -> None:
        self._library.shared.trashed = 0
        for name in changes.names_in(self.trash):
            if (snapshot := name.partition("-")[0]).isdecimal() and int(snapshot) >= self._oldest():
                self._library.shared.trashed = 1
            else:
                with suppress(OSError):
                    (self.trash / name).unlink()


def _report(due: list[Change], outcome: undoing.Outcome, snapshot: int) -> dict[str, Any]:
    """What the replay must know."""
    lines = defaultdict(list)
    for each, span in sorted(outcome.lines.items(), key=lambda item: item[1]):
        lines[each.segment.rank].append((each.path, *span, not undoing.is_done_again(each, snapshot)))
    with_names = (each for each in outcome.kept | outcome.markers if each.kind >= Kind.CREATE)
    names = {
        path for each in with_names for path in (each.path, each.other)[: 1 + (each.kind is Kind.RENAME)]
    }
    until = max((each.snapshot for each in due), default=NO_SNAPSHOT)
    return {"until": until, "lines": lines, "names": sorted(names), "folders": outcome.removed_folders}


def _read_lines(lines: list[tuple[str, int, int, bool]]) -> dict[str, tuple[bytes, bool]]:
    texts = {}
    for path in {each[0] for each in lines}:
        own = [each[1:] for each in lines if each[0] == path]
        with suppress(OSError), open(path, "rb") as file:
            text = b"".join(os.pread(file.fileno(), end - start, start) for start, end, _ in own)
            is_exact = any(each[2] for each in own)
            if not (is_exact and b"\0" in text):  # A native writer counts on all of its bytes being there.
                texts[path] = (text, is_exact)
    return texts


def _write(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    (partial := path.with_name(f"{path.name}.partial")).write_text(json.dumps(content))
    partial.replace(path)


def _word(text: str) -> str:
    return digest(os.fsencode(text))[:8]
