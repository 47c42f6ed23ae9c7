"""Follows the files that the steps since a snapshot have made, through their renames."""

from collections.abc import Container, Iterable

from torchpass_hpc.guard.changes import Change, Kind


class NewFiles:
    """A rollback needs none of their contents. Only the `chosen` changes count as making a file."""

    def __init__(self, changes: Iterable[Change], chosen: Container[Change]) -> None:
        self.changes: set[Change] = set()
        """To a file or folder that was new."""
        self.void: set[Change] = set()
        """Writes to a new file that has gone again, and whose content has not been kept."""
        self.paths: dict[str, list[Change] | None] = {}
        """With the writes to each, or None for a folder. A rename may have failed, so old names stay."""
        for each in changes:
            if each.path in self.paths:
                self.changes.add(each)
            if each.kind is Kind.RENAME:
                self._rename(each, each in chosen)
            elif each not in chosen:
                self.paths.pop(each.path, None)
            elif each.kind >= Kind.CREATE:
                self._make_or_remove(each)
            elif (writes := self.paths.get(each.path)) is not None:
                writes.append(each)

    def _make_or_remove(self, change: Change) -> None:
        if (writes := self.paths.pop(change.path, None)) and change.is_lost:
            self.void.update(writes)
        if change.kind in (Kind.CREATE, Kind.REPLACE, Kind.MKDIR):
            self.paths[change.path] = None if change.kind is Kind.MKDIR else []

    def _rename(self, change: Change, is_chosen: bool) -> None:
        def under(top: str) -> list[str]:
            if self.paths.get(change.path) is not None:
                return [top] if top in self.paths else []
            return [each for each in self.paths if f"{each}/".startswith(f"{top}/")]

        moved = {
            change.other + each.removeprefix(change.path): self.paths[each] for each in under(change.path)
        }
        for each in under(change.other):
            del self.paths[each]
        self.paths |= moved if is_chosen else {}
