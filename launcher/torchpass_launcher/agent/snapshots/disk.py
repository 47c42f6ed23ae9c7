"""Carries out the orders that move snapshots between this node's memory and the disk."""

import asyncio
import functools
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from torchpass_hpc.wire import leftovers
from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent import launch_choice, step_notes
from torchpass_launcher.agent.snapshots.cache import SnapshotCache
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir import reached_steps, retention, snapshot_writing
from torchpass_launcher.statedir import stored_snapshot as stored
from torchpass_launcher.statedir.launch_dir import Launch
from torchpass_launcher.wording import printable

_TIME_FOR_THE_CAUSE = 2.0
"""A node that cannot write removes the folder under the others. Its reason is the one to reach the log."""


class _PassedOver(Exception):
    """The snapshot is sound, but resuming from it has led the job in circles."""

    def __init__(self, reason: str, manifest: stored.Manifest) -> None:
        super().__init__(reason)
        self.mark = m.SnapshotId(manifest.boundary, manifest.step, manifest.finished)


class DiskSnapshots:
    """Writes this node's part of a snapshot to disk, and loads it again for a job that resumes.

    `obey` runs on the agent's event loop. The other methods block, so they belong on a thread.
    """

    def __init__(
        self,
        assignment: Assignment,
        command: CommandLine,
        cache: SnapshotCache,
        report: Callable[[m.Notice], None],
    ) -> None:
        self._report = report
        self._assignment = assignment
        self._state_dir = Path(assignment.state_dir)
        self._command = command
        self._cache = cache

    async def obey(self, order: p.StorageOrder) -> p.StorageReply | m.Refused:
        try:
            match order:
                case p.OpenFolder():
                    site, job_id = self._assignment.settings.snapshots.directory, self._assignment.job_id
                    folder = await asyncio.to_thread(
                        snapshot_writing.new_folder,
                        self._state_dir,
                        site,
                        job_id,
                        order.size,
                        self._assignment.launch,
                    )
                    return p.FolderOpened(order.attempt, str(folder))
                case p.Write():
                    pieces: list[int | str] = [*order.ranks, *order.slices]
                    writes = [asyncio.ensure_future(self._write(order, each)) for each in pieces]
                    # All come to an end before any failure counts, or they would fill the folder again.
                    await asyncio.gather(*writes, return_exceptions=True)
                    parts = [write.result() for write in writes]
                    return p.Written(order.attempt, (*parts, *await self._write_warm_ups(order)))
                case p.Publish():
                    await asyncio.to_thread(self._publish, order)
                    return p.Published(order.attempt)
                case p.Load():
                    return p.Loaded(order.attempt, await self._load(order.slot))
        except _PassedOver as passed:
            return m.Refused(order.attempt, str(passed), passed_over=passed.mark)
        except (stored.SnapshotError, OSError) as error:
            if isinstance(order, p.Write) and not await asyncio.to_thread(os.path.isdir, order.folder):
                await asyncio.sleep(_TIME_FOR_THE_CAUSE)
            if isinstance(order, (p.Write, p.Publish)):
                await asyncio.to_thread(retention.abandon, Path(order.folder))
            earlier = "" if isinstance(order, p.Load) else await asyncio.to_thread(self._name_earlier)
            return m.Refused(order.attempt, printable(f"{error}{earlier}"))  # A path need not be UTF-8.

    def finish(self) -> None:
        """Training has finished. Only the snapshots that the user has asked for stay."""
        with suppress(stored.SnapshotError, OSError):
            self._assignment.launch_dir.mark("finished")
            self._assignment.launch_dir.mark(f"finished.{self._assignment.requeues}")
            self._retire_superseded()
            self.discard()
            self._prune(only_wanted=True)
        leftovers.delete(self._assignment.launch_dir.setup)

    def discard(self) -> None:
        launch, keep = self._assignment.launch, self._assignment.settings.snapshots.keep
        with suppress(stored.SnapshotError, OSError):
            stored.manifest_path(self._state_dir, launch).unlink(missing_ok=True)
            retention.prune(self._state_dir, [launch], keep, only_wanted=True)

    def _name_earlier(self) -> str:
        with suppress(stored.SnapshotError, OSError):
            if manifest := stored.read_manifest(self._state_dir, self._assignment.launch):
                return f" The snapshot of step {manifest.step} is still in {self._state_dir}, for --resume."
        return ""

    @functools.cached_property
    def _launch(self) -> Launch:
        return self._assignment.launch_dir.read()

    def _publish(self, order: p.Publish) -> None:
        manifest = stored.Manifest(
            folder=order.folder,
            identity=self._launch.identity,
            world_size=sum(isinstance(part.piece, int) for part in order.parts),
            step=order.mark.step,
            boundary=order.mark.boundary,
            finished=order.mark.finished,
            parts=order.parts,
            launch=self._assignment.launch,
            time=time.time(),
            is_wanted=order.is_wanted,
        )
        stored.publish(self._state_dir, manifest)
        with suppress(stored.SnapshotError, OSError):
            self._retire_superseded()
            self._prune()
            stored.take_first_name(self._state_dir, manifest.launch)

    def _retire_superseded(self) -> None:
        for launch in self._launch.supersedes:
            stored.retire(self._state_dir, launch)

    def _prune(self, only_wanted: bool = False) -> None:
        launches = (self._assignment.launch, *self._launch.supersedes)
        retention.prune(self._state_dir, launches, self._assignment.settings.snapshots.keep, only_wanted)

    async def _write(self, order: p.Write, which: int | str) -> p.Part:
        is_rank = isinstance(which, int)
        piece = self._cache.find(
            p.BlobKey(int(which), order.boundary) if is_rank else p.BlobKey(0, order.boundary, str(which))
        )
        if piece is None:
            raise OSError(f"the snapshot of {'rank' if is_rank else 'slice'} {which} is no longer in memory")
        return await asyncio.to_thread(
            snapshot_writing.write_part, Path(order.folder), which, piece.descriptor, piece.size
        )

    async def _write_warm_ups(self, order: p.Write) -> list[p.Part]:
        """The snapshot is good without them."""

        async def write(rank: int, piece: SharedBuffer) -> p.Part | None:
            with suppress(stored.SnapshotError):
                return await asyncio.to_thread(
                    snapshot_writing.write_part,
                    Path(order.folder),
                    _warm_up_of(rank),
                    piece.descriptor,
                    piece.size,
                )
            return None

        held = [each for each in self._cache.warm_ups.items() if each[0] in order.ranks]
        return list(filter(None, await asyncio.gather(*(write(*each) for each in held))))

    async def _load_warm_ups(self, source: Path, manifest: stored.Manifest, ranks: Iterable[int]) -> None:
        pieces = {part.piece for part in manifest.parts}
        wanted = {rank: _warm_up_of(rank) for rank in ranks if _warm_up_of(rank) in pieces}
        try:
            self._cache.warm_ups.update(
                zip(wanted, await _read(source, manifest, wanted.values()), strict=True)
            )
        except stored.SnapshotError:
            text = (
                f"the compiler's cache in {source} cannot be read, so kernels are compiled and tuned afresh"
            )
            self._report(m.Notice(printable(text)))

    async def _load(self, slot: p.Slot) -> m.SnapshotId | None:
        if not (found := await asyncio.to_thread(self._find)):
            return None
        source, manifest = found
        identity = await asyncio.to_thread(lambda: self._launch.identity)
        stored.check_fits(manifest, identity, slot.world_size)
        if manifest.identity.arguments != identity.arguments:
            text = (
                f"the snapshot in {source} was taken with other script arguments; "
                "where they set a number that the snapshot holds, such as a range's end, the snapshot's wins"
            )
            self._report(m.Notice(printable(text)))
        mark = m.SnapshotId(manifest.boundary, manifest.step, manifest.finished)
        local_states = await _read(source, manifest, slot.ranks)
        held = {
            rank: self._cache.keep(rank, mark, local_state)
            for rank, local_state in zip(slot.ranks, local_states, strict=True)
        }
        lacking = self._cache.lacking(slot.ranks, mark.boundary)
        for (key, rank), piece in zip(lacking.items(), await _read(source, manifest, lacking), strict=True):
            held[rank].slices[key] = piece
        await self._load_warm_ups(source, manifest, slot.ranks)
        return mark

    def _find(self) -> tuple[Path, stored.Manifest] | None:
        """This launch's own snapshot is later than the one that it was asked to resume from."""
        found = self._find_own() or self._find_asked_for()
        if found and self._assignment.requeues:
            self._check_not_in_circles(found[1])
        return found

    def _find_own(self) -> tuple[Path, stored.Manifest] | None:
        manifest = stored.read_manifest(self._state_dir, self._assignment.launch)
        if not manifest and self._assignment.requeues and "" in self._launch.supersedes:
            first = stored.read_manifest(self._state_dir)
            manifest = first if first and not first.launch else None
        return (self._state_dir, manifest) if manifest else None

    def _find_asked_for(self) -> tuple[Path, stored.Manifest] | None:
        if not (source := launch_choice.resume_source(self._state_dir, self._command, self._launch)):
            return None
        folder = self._launch.resumed_folder
        manifest = stored.read_kept(source, folder) if folder else None
        if manifest := manifest or stored.read_manifest(source, self._launch.resumed):
            self._check_not_overtaken(source, manifest)
            return source, manifest
        if self._launch.resumed:
            raise OSError(
                f"the launch in {source} that is most like this one has finished, and the snapshot there is "
                "another's. Leave this launch out, or run it without --resume."
            )
        raise OSError(f"{source} holds no snapshot. Give the state directory that the earlier job named.")

    def _check_not_overtaken(self, source: Path, manifest: stored.Manifest) -> None:
        """Going back would overwrite what the later job has written, unless this one can undo that."""
        passed = [
            each
            for each in reached_steps.beyond(source, manifest.launch, manifest.step)
            if each.launch not in self._launch.undoes or each.has_gone_behind(manifest.step)
        ]
        if later := [each for each in passed if each.launch != self._assignment.launch]:
            furthest = max(later, key=lambda each: each.last)
            has_own = stored.exists(Path(furthest.state_dir), furthest.launch)
            way_on = (
                f"Give --resume {furthest.state_dir}"
                if has_own
                else "Leave --resume out, to go on from the script's own checkpoint"
            )
            notes = " ".join(str(reached_steps.path_of(source, each)) for each in later)
            went = f"gone back to step {furthest.first} and " * furthest.has_gone_behind(manifest.step)
            raise OSError(
                f"the snapshot in {source} is of step {manifest.step}, and job {furthest.job_id} has since "
                f"{went}reached step {furthest.last}. {way_on}. To go back all the same, delete {notes}"
            )

    def _check_not_in_circles(self, manifest: stored.Manifest) -> None:
        launch_dir, mark = self._assignment.launch_dir, f"passed.{Path(manifest.folder).name}"
        if reason := step_notes.why_pass_over(self._assignment, manifest.step):
            launch_dir.mark(mark)
            raise _PassedOver(reason, manifest)
        if launch_dir.has(mark):
            raise _PassedOver(
                f"an earlier run has passed over the snapshot of step {manifest.step}", manifest
            )


def _warm_up_of(rank: int) -> str:
    """It is stored as a slice that no snapshot needs."""
    return f"warm-up of rank {rank}"


async def _read(source: Path, manifest: stored.Manifest, pieces: Iterable[int | str]) -> list[SharedBuffer]:
    def read(piece: int | str) -> SharedBuffer:
        return SharedBuffer(*stored.read_part(source, manifest, piece))

    return await asyncio.gather(*(asyncio.to_thread(read, piece) for piece in pieces))
