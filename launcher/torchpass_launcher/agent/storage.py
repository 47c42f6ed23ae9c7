"""Carries out the orders that move snapshots between this node's memory and the disk."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.assignment import Assignment
from torchpass_launcher.agent.memory import Memory
from torchpass_launcher.cli.command_line import CommandLine
from torchpass_launcher.config.messages import printable
from torchpass_launcher.network.piece import Piece
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.report import stored_snapshot as stored


class Storage:
    def __init__(
        self, assignment: Assignment, command: CommandLine, memory: Memory, report: Callable[[m.Notice], None]
    ) -> None:
        self._report = report
        self._assignment = assignment
        self._state_dir = Path(assignment.state_dir)
        self._asked_for = Path(command.resume).absolute() if command.resume else None
        self._memory = memory
        # Now, before anybody can edit the script under the running job.
        arguments = hashlib.sha256(ascii(command.script_args).encode()).hexdigest()
        self._identity = replace(stored.identify(command.script, command.module), arguments=arguments)

    async def obey(self, order: p.StorageOrder) -> p.StorageReply | m.Refused:
        try:
            match order:
                case p.OpenFolder():
                    site, job_id = self._assignment.settings.snapshots.directory, self._assignment.job_id
                    folder = await asyncio.to_thread(
                        stored.new_folder, self._state_dir, site, job_id, order.size
                    )
                    return p.FolderOpened(order.attempt, str(folder))
                case p.Write():
                    pieces: list[int | str] = [*order.ranks, *order.shares]
                    parts = await asyncio.gather(*(self._write(order, each) for each in pieces))
                    return p.Written(order.attempt, tuple(parts))
                case p.Publish():
                    await asyncio.to_thread(stored.publish, self._state_dir, self._manifest(order))
                    return p.Published(order.attempt)
                case p.Load():
                    return p.Loaded(order.attempt, await self._load(order.seat))
        except (stored.SnapshotError, OSError) as error:
            if isinstance(order, (p.Write, p.Publish)):
                await asyncio.to_thread(stored.abandon, Path(order.folder))
            return m.Refused(order.attempt, printable(str(error)))  # A path need not be UTF-8.

    def delete_own(self) -> None:
        """Training has finished. Another script of the same batch job may still need its snapshot."""
        with suppress(stored.SnapshotError):
            manifest = stored.read_manifest(self._state_dir)
            if manifest and manifest.identity == self._identity:
                stored.delete(self._state_dir)

    async def _write(self, order: p.Write, which: int | str) -> stored.Part:
        is_rank = isinstance(which, int)
        piece = self._memory.find(
            p.Want(int(which), order.boundary) if is_rank else p.Want(0, order.boundary, str(which))
        )
        if piece is None:
            raise OSError(f"the snapshot of {'rank' if is_rank else 'share'} {which} is no longer in memory")
        return await asyncio.to_thread(
            stored.write_part, Path(order.folder), which, piece.descriptor, piece.size
        )

    def _manifest(self, order: p.Publish) -> stored.Manifest:
        return stored.Manifest(
            folder=order.folder,
            identity=self._identity,
            world_size=sum(isinstance(part.piece, int) for part in order.parts),
            step=order.mark.step,
            boundary=order.mark.boundary,
            finished=order.mark.finished,
            parts=order.parts,
        )

    async def _load(self, seat: p.Seat) -> m.Mark | None:
        """After a requeue, this job's own snapshot is later than the one that it was asked to resume from."""
        own = [self._state_dir] if self._assignment.requeues else []
        for source in (*own, *filter(None, [self._asked_for])):
            if manifest := await asyncio.to_thread(stored.read_manifest, source):
                stored.check_fits(manifest, self._identity, seat.world_size)
                if manifest.identity.arguments != self._identity.arguments:
                    self._note_other_arguments(source)
                mark = m.Mark(manifest.boundary, manifest.step, manifest.finished)
                heads = await _read(source, manifest, seat.ranks)
                held = {
                    rank: self._memory.keep(rank, mark, head)
                    for rank, head in zip(seat.ranks, heads, strict=True)
                }
                lacking = self._memory.lacking(seat.ranks, mark.boundary)
                for (key, rank), share in zip(
                    lacking.items(), await _read(source, manifest, lacking), strict=True
                ):
                    held[rank].shares[key] = share
                return mark
        if self._asked_for:
            raise OSError(
                f"{self._asked_for} holds no snapshot. Give the state directory that the earlier job named."
            )
        return None

    def _note_other_arguments(self, source: Path) -> None:
        """A batch script may run one script several times, and a requeue starts it from the top."""
        differ = f"the snapshot in {source} was taken with other script arguments"
        if source != self._asked_for:
            raise OSError(f"{differ}. To use it all the same, name it in --resume.")
        text = f"{differ}; where they set registered state or a range's end, its values win"
        self._report(m.Notice(printable(text)))


async def _read(source: Path, manifest: stored.Manifest, pieces: Iterable[int | str]) -> list[Piece]:
    def read(piece: int | str) -> Piece:
        return Piece(*stored.read_part(source, manifest, piece))

    return await asyncio.gather(*(asyncio.to_thread(read, piece) for piece in pieces))
