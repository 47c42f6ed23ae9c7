"""One rank's part in the journal of changes: its segments, and its share of each rollback."""

import functools
import io
import itertools
import json
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchpass_hpc.guard import changes, deadline, earlier_runs, lost_node, undoing
from torchpass_hpc.guard.changes import ROLLBACKS, Change, Kind, Segment
from torchpass_hpc.guard.disks import Disks
from torchpass_hpc.guard.library import NO_SNAPSHOT, Flag, Library
from torchpass_hpc.guard.new_files import NewFiles
from torchpass_hpc.guard.repeats import Repeats
from torchpass_hpc.guard.set_aside import SetAside
from torchpass_hpc.guard.spool import Spool
from torchpass_hpc.guard.trash import Trash
from torchpass_hpc.guard.withdrawing import Withdrawing
from torchpass_hpc.setup import process
from torchpass_hpc.setup.journal import digest
from torchpass_hpc.wire import atomic, shared_memory

_SEGMENT_SECONDS = 60
_KEPT_SECONDS = 3600
"""Beyond what the snapshots in memory need. One on disk may be older than those."""
_KEPT_SNAPSHOTS = 3
_POLL_INTERVAL = 0.005
_CLOCK_TICK = 10**7
"""In nanoseconds. A file's time may lag so much behind the clock."""
_SEGMENT_KILOBYTES, _KEPT_BYTES = 16 << 10, 64 << 20
_UNNOTED = "the state directory has failed"
_ALL_FILES = "the job's files"
_WAY_OUT = "With --resume the job goes on all the same"

Saved = dict[str, Any]


class ChangeJournal:
    """Used on the script's thread."""

    def __init__(self, library: Library, disks: Disks, setup_folder: Path, rank: str, run: str) -> None:
        self.folder = setup_folder / "v1" / "changes"
        self._earlier_notes: list[Path] = []
        self.repeats = Repeats(library)
        self.spool_descriptor: int | None = None
        self.retained: int | None = None
        self._library, self._disks, self._rank = library, disks, rank
        self._node, self._launch, self._run = map(_word, (os.uname().nodename, setup_folder.parent.name, run))
        self.trash = Trash(library, setup_folder, rank, _word(str(setup_folder)))
        name = f"{self._launch}-{self._run}"
        self.set_aside = SetAside(library, setup_folder.parent / "undone" / name, f".torchpass-undone/{name}")
        self._withdrawing = Withdrawing(library, setup_folder, rank, _word(str(setup_folder)), self._is_local)
        self._snapshots: deque[int] = deque(maxlen=_KEPT_SNAPSHOTS)
        self._segment_began = 0.0
        self._opens = 0
        self.unexplained = ""
        self._has_left_node = False
        shared = library.shared
        shared.journal = os.fsencode(self.folder / rank)
        shared.writer = f"{self._node}-{self._launch}-{self._run}".encode()
        shared.is_served = disks.is_served(os.path.realpath(setup_folder))
        with suppress(OSError):
            shared.device = setup_folder.stat().st_dev

    @functools.cached_property
    def _spool(self) -> Spool:
        given = self.spool_descriptor
        return Spool(self._library, shared_memory.create() if given is None else given)

    def start_over(self) -> None:
        """The earlier notes stay until `forget_earlier`, since `--resume` needs them if a trial fails."""
        own = self.folder / self._rank
        self._earlier_notes = [own / name for name in changes.names_in(own)]

    def forget_earlier(self) -> None:
        """Once the start from the top is final."""
        for path in self._earlier_notes:
            with suppress(OSError):
                path.unlink()
        self.trash.empty()
        self._withdrawing.forget()
        self._note_whole()

    def mark(self, snapshot: int) -> None:
        """From now on, changes count as later than that snapshot."""
        shared, native = self._library.shared, self._library.native
        if snapshot == NO_SNAPSHOT:
            native.tp_mark(snapshot)
            return
        assert self._spool
        if snapshot not in self._snapshots:
            self._snapshots.append(snapshot)
        self.repeats.mark(snapshot)
        native.tp_mark(snapshot)
        is_old = shared.journalled and time.monotonic() - self._segment_began > _SEGMENT_SECONDS
        is_old = is_old or shared.journalled > _SEGMENT_KILOBYTES
        if is_new := not self._segment_began or is_old:
            self._begin_segment()
        if is_new or shared.opens != self._opens:
            self._opens = shared.opens
            if shared.journalled or is_old:
                native.tp_note_snapshot()
        self.trash.prune(snapshot, self._wanted())
        self.set_aside.mark(shared.step)
        self._withdrawing.mark(shared.step)

    def capture(self, is_pausing: bool) -> Saved:
        """What a process on another node needs to know about this one's writes. Plain values."""
        shared = self._library.shared
        return {
            "launch": self._launch,
            "run": self._run,
            "node": self._node,
            "spool": self._spool.token,
            "is_pausing": is_pausing,
            "does_more": bool(shared.does_more),
            "is_behind": bool(shared.failure),
            "time": time.time_ns(),
            "noted_at": time.time_ns() if shared.journalled else 0,
            "ends": lost_node.file_ends(self._library),
            "repeats": self.repeats.capture(),
        }

    def flush(self) -> None:
        """Another node is about to read it. The agent ends a worker that does not come to rest."""
        while not self._library.native.tp_send(True):
            pass
        if self._library.shared.journalled:
            for segment in self._own_segments()[-1:]:
                with suppress(OSError), open(segment.path, "ab") as file:
                    os.fsync(file.fileno())

    def roll_back(self, snapshot: int, attempt: int, check: Callable[[], None], saved: Saved | None) -> str:
        """All ranks call it, once none writes. `check` raises if the wait for another rank is to end.

        Returns why the steps must not run again, if so.
        """
        self._segment_began = 0.0
        self._snapshots.clear()
        self.trash.forget_snapshots()
        self._library.shared.does_more |= bool(saved and saved["does_more"])
        self._library.native.tp_forget_recent()
        if not saved or saved["run"] != self._run:  # The earlier run's journal may not have come along.
            deadline.attempt(self._note_whole)
        lost = saved if saved and self._has_lost_memory(saved, snapshot) else None

        def is_gone(path: str) -> bool:
            return self._is_local(path) and bool(lost and lost["node"] != self._node)

        began, lost_now = time.time_ns(), lost if lost and lost["run"] == self._run else None
        unnoted = lost_now if lost_now and not self._has_all_notes(lost_now) else None
        if unnoted and (unnoted["does_more"] or lost_node.later_lines(unnoted["ends"], is_gone) is None):
            return f"its lost node's last changes to files are unknown, as {_UNNOTED}. {_WAY_OUT}"
        if self._library.shared.gap >= snapshot or self._spool.has_gap_since(snapshot):
            return f"a change to a file could not be noted, for want of memory or descriptors. {_WAY_OUT}"
        reports = []
        if changes.segments(self.folder):
            name = f"{self._run}-{attempt}"
            reports.append(self._roll_back_shared(name, snapshot, check))
            self._withdrawing.take_away(is_shared=False)
            own = changes.standing(self.folder, snapshot, self._rank)
            local = [each for each in self._on_local_disks(own) if each.segment.node == self._node]
            if any(each.snapshot >= snapshot for each in local):
                reports.append(self._undo(f"{name}-{self._rank}", local, snapshot))
        reports.append(self._undo("", self._only_in_spool(snapshot), snapshot))
        if expected := saved and saved.get("repeats"):
            reports.append(_report([], undoing.Outcome(), snapshot) | expected)
            reports[-1]["lines"] = {self._rank: expected["lines"]}
        until = max(each["until"] for each in reports), max(each["step"] for each in reports)
        lines = [tuple(line) for each in reports for line in each["lines"].get(self._rank, ())]
        if later := unnoted and lost_node.later_lines(unnoted["ends"], is_gone):
            lines = [each for each in lines if each[0] not in later]
            lines += [(path, *span, False) for path, span in later.items()]
            until = sys.maxsize, 0  # Nobody knows how far the rank had got.
        names = [path for each in reports for path in each["names"]]
        obstacles = [
            f"the changes to {path} cannot be undone, as {why}"
            for each in reports
            for path, why in each["obstacles"].items()
        ]
        if lost and not obstacles:
            obstacles.append(lost_node.repair(lost["ends"], lambda path: path in names or is_gone(path)))
        if lost_now and (unnoted or not (self.folder / changes.WHOLE).exists()):
            self._watch_for_unnoted(lost_now, began, [*names, *(each[0] for each in lines)])
        for path in (path for each in reports for path in each["folders"]):
            self._library.set(path, Flag.UNDONE)
        too_long = self.repeats.expect(lines, names, until)
        if not saved or saved["launch"] == self._launch:
            obstacles += (f"too many lines would be written to {path} a second time" for path in too_long)
        return next((f"{each}. {_WAY_OUT}" for each in obstacles if each), "")

    def note_unexplained(self, path: str) -> None:
        is_marker = os.path.isdir(path) and not changes.names_in(Path(path))  # No rollback would remove it.
        if not (is_marker or (self._has_left_node and self._is_local(path))):
            why = f"its lost node's last changes to files are unknown, as {_UNNOTED}"
            self.unexplained = f"{why}, and {path} may be one of them. {_WAY_OUT}"

    def _note_whole(self) -> None:
        with suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / changes.WHOLE).touch(0o600)

    def _watch_for_unnoted(self, lost: Saved, until: int, expected: list[str]) -> None:
        """Nobody knows where the rank has begun new files, but the replay will come to them."""
        shared, self._has_left_node = self._library.shared, lost["node"] != self._node
        shared.unnoted_from, shared.unnoted_until = lost["time"] - _CLOCK_TICK, until
        for path in (*expected, *lost_node.paths(lost["ends"])):
            self._library.set(path, Flag.EXPLAINED)

    def _has_lost_memory(self, saved: Saved, snapshot: int) -> bool:
        """Whether the rank has written on since the snapshot, on a node that cannot be asked."""
        is_here = saved["spool"] == self._spool.token and self._spool.has_all_since(snapshot)
        return saved["launch"] == self._launch and not (is_here or saved["is_pausing"])

    def _has_all_notes(self, saved: Saved) -> bool:
        """Not if the state directory was failing at the snapshot, has been deleted since, or fails now."""
        is_deleted = saved["noted_at"] and not any(
            each.time <= saved["noted_at"] for each in self._own_segments()
        )

        def probe() -> None:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (path := self.folder / f"probe-{self._rank}").write_bytes(b"\0")
            path.unlink()

        return deadline.attempt(probe) and not (saved["is_behind"] or is_deleted)

    def _only_in_spool(self, snapshot: int) -> list[Change]:
        """They stay there, since they are not undone, and a later rollback must expect them too."""
        segment = Segment(Path("spool"), self._rank, 0, snapshot, self._node, self._launch, self._run)
        own = list(changes.parse(segment, io.BytesIO(self._spool.read()), snapshot))
        if not (found := changes.not_in(self.folder, self._rank, own)):
            self._spool.forget()
        return found

    def _own_segments(self) -> list[Segment]:
        return changes.segments(self.folder, self._rank).get(self._rank, [])

    def _is_local(self, path: str) -> bool:
        return self._disks.mount_of(path) in self._disks.local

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
        if name:
            self._withdrawing.take_away(is_shared=True)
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
        earlier = [each for each in due if each.segment.run != self._run]
        left = changes.kept_earlier(self.folder, earlier)
        judged = [each for each in earlier if each not in left]
        left |= earlier_runs.made_for_signal(earlier)
        reach, doubts = self._judge(judged, snapshot, left)
        # First as if all went well: undoing a change twice would do harm, and not undoing it does little.
        is_noted = bool(name) and self._note_rollback(name, snapshot, due, set())
        own = [each for each in due if each.segment.run == self._run and is_noted]
        with self._withdrawing.around_undoing(own) as keep_end:

            def may_cut(path: str, start: int) -> bool:
                if earlier:
                    return self.set_aside.keep_end(path, start)
                keep_end(path, start)
                return True

            outcome = undoing.undo(standing, snapshot, reach if is_noted else "nothing", left, may_cut)
        if earlier:
            self.set_aside.note_rollback(max(each.step for each in earlier))
        staying = {each.path for each in outcome.kept} | {_ALL_FILES}
        outcome.obstacles |= {path: why for path, why in doubts.items() if path in staying}
        for each in () if is_noted else due:
            if not (undoing.can_stay(each, snapshot) or each in outcome.markers or each in left):
                outcome.obstacles[each.path] = _UNNOTED
        if is_noted:
            self._note_rollback(name, snapshot, due, outcome.kept)
        return _report(due, outcome, snapshot)

    def _judge(
        self, earlier: list[Change], snapshot: int, left: set[Change]
    ) -> tuple[undoing.Reach, dict[str, str]]:
        """How much to undo of an earlier run's changes, and by path why the job must stop if one stays.

        Sets aside what is to go, and adds to `left` what must not.
        """
        if not earlier:
            return "all", {}
        reach: undoing.Reach = "all"
        doubts: dict[str, str] = {}
        unrepeatable = earlier_runs.unrepeatable(earlier)

        def leave(paths: Collection[str], why: str) -> None:
            left.update(staying := earlier_runs.bound_up_with(earlier, paths))
            doubts.update((each.path, why) for each in unrepeatable if each in staying)

        is_resumed = any(each.segment.launch != self._launch for each in earlier)
        if is_resumed and process.may_write_elsewhere({each.path for each in earlier}):
            why = "this job has other arguments or paths, and may not write there again"
            reach, going = "rows and deletions", dict.fromkeys(undoing.database_files(earlier), True)
            doubts.update((each.path, why) for each in unrepeatable)
        else:
            touched = earlier_runs.touched(earlier, self._disks.is_served)
            touched = [each for each in touched if each not in self._withdrawing.touched]
            self.set_aside.keep_for_good(earlier_runs.strangers(earlier, touched))
            leave(touched, "it has been changed since the earlier run")
            made = NewFiles(earlier, set(earlier) - left).paths
            going = {path: bool(writes) for path, writes in made.items()}
            if changes.pruned_until(self.folder) >= snapshot:
                reach, doubts[_ALL_FILES] = "logs", "the snapshot is older than the notes that have been kept"
        leave(self.set_aside.keep(going), "there is no room to set it aside")
        return reach, doubts

    def _on_shared_disks(self, snapshot: int) -> list[Change]:
        standing = changes.standing(self.folder, snapshot)
        local = set(self._on_local_disks(standing))
        return [each for each in standing if each not in local]

    def _note_rollback(self, name: str, snapshot: int, due: list[Change], kept: set[Change]) -> bool:
        undone = defaultdict(list)
        for each in due:
            if each not in kept:
                undone[each.segment.name].append(each.place)
        kept_in = sorted({each.segment.name for each in kept})
        until = max((each.snapshot for each in kept), default=NO_SNAPSHOT)
        with suppress(OSError):
            _write(
                self.folder / ROLLBACKS / f"{name}.json",
                {"undone": undone, "kept": kept_in, "kept_until": until, "snapshot": snapshot},
            )
            return True
        return False

    def _on_local_disks(self, standing: list[Change]) -> list[Change]:
        """Those that no other node can see."""
        folders = {os.path.dirname(each.path) for each in standing if each.path}
        local = {each for each in folders if self._is_local(each)}
        return [each for each in standing if os.path.dirname(each.path) in local]

    def _begin_segment(self) -> None:
        shared, self._segment_began = self._library.shared, time.monotonic()
        if shared.journalled and not shared.repeats:  # An earlier segment may then hold later changes.
            deadline.attempt(functools.partial(self._prune_segments, min(self._wanted())))
        shared.segment += 1
        shared.journalled = 0

    def _prune_segments(self, oldest: int) -> None:
        size, pruned = 0, self.folder / self._rank / changes.PRUNED
        for newer, older in itertools.pairwise(reversed(self._own_segments())):
            with suppress(OSError):
                size += older.path.stat().st_size
                is_spare = size > _KEPT_BYTES or time.time() - newer.time / 1e9 > _KEPT_SECONDS
                if is_spare and newer.snapshot < oldest:
                    has_changes = any(each.kind is not Kind.SNAPSHOT for each in changes.read(older))
                    if has_changes and newer.snapshot > changes.pruned_until(self.folder, self._rank):
                        pruned.write_text(str(newer.snapshot))
                    older.path.unlink()

    def _wanted(self) -> list[int]:
        """The oldest snapshot that the job may go back to, and the latest ones."""
        if self.retained is None:
            return list(self._snapshots)
        # With a snapshot at each step, a slower rank may still lack the retained one.
        return [self.retained, *(each for each in self._snapshots if each >= self.retained - 1)]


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
    return {
        "until": until,
        "step": max((each.step for each in due), default=0),
        "lines": lines,
        "names": sorted(names),
        "folders": outcome.removed_folders,
        "obstacles": outcome.obstacles,
    }


def _write(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    atomic.write(path, json.dumps(content).encode())


def _word(text: str) -> str:
    return digest(os.fsencode(text))[:8]
