"""The state of one loader between its passes."""

from dataclasses import dataclass
from typing import Any

from torchpass_hpc.loop.data import internals
from torchpass_hpc.loop.data.cursor import PositionError, known
from torchpass_hpc.loop.data.holdings import State
from torchpass_hpc.loop.data.ledger import (
    Start,
    Veterans,
    has_veterans,
    holdings_of,
    is_iterable,
    ledger_of,
    pending_of,
    preserved,
    reset,
)
from torchpass_hpc.loop.data.passes import Pass, unfinished_passes
from torchpass_hpc.loop.data.sites import Member
from torchpass_hpc.stored import stored_as

EVERY_CURSOR = object()
"""In place of the step loop's source, where each open cursor is carried by itself."""


@stored_as("inactive_loader")
@dataclass(frozen=True)
class Rest:
    state: State
    veterans: Veterans | None
    # The rest concerns StatefulDataLoader.
    pending: bytes | None
    early: Start | None
    has_iterator: bool


@stored_as("loader")
@dataclass(frozen=True)
class SavedLoader:
    rest: Rest | None  # None while the step loop reads it
    wrapped: State | None  # its state, if the step loop reads it through a wrapper
    half_read: tuple[tuple[int, int], ...]  # iterators that the script holds: which pass, and how far
    unread: tuple[Start, ...]
    passes: int
    birth: State
    kept: bool
    from_set_up: bool
    key: bytes = b""

    def is_mid_pass(self) -> bool:
        return bool(self.half_read)

    def is_as_new(self) -> bool:
        return self.rest is None or (self.rest.veterans is None and self.rest.state == self.birth)


def capture(member: Member, source: object) -> SavedLoader:
    loader = member.loader()
    passes = unfinished_passes(loader)
    held = [each for each in passes if not _feeds(each, source)]
    half_read = _half_read(held)
    rest = _capture_rest(loader, member, bool(half_read)) if len(held) == len(passes) else None
    unread = tuple(each.owed_restart or each.beginning() for each in held if not each.yielded)
    birth = known(member.birth) if rest else {}
    is_wrapped = rest is None and loader is not source and source is not EVERY_CURSOR
    wrapped = holdings_of(loader).capture() if is_wrapped else None
    count = ledger_of(loader).passes
    return SavedLoader(
        rest, wrapped, half_read, unread, count, birth, member.kept, not member.born, member.key
    )


def restore(member: Member, saved: SavedLoader, source: object, name: str) -> None:
    loader = member.loader()
    held = [each for each in unfinished_passes(loader) if not _feeds(each, source)]
    # One that the set-up peeked into is in the same place here. Any other has been read in the steps.
    if not set(saved.half_read) <= set(_half_read(held)):
        if source is None:
            return  # in a plain loop, the script's load function positions it
        raise read_outside_loop(name)
    unread = [each for each in held if not each.yielded]
    for each, start in zip(reversed(unread), reversed(saved.unread), strict=False):
        each.owed_restart = start
    _take_over(loader, member, saved)
    if saved.wrapped is not None:
        holdings_of(loader).restore(saved.wrapped)
    if saved.rest is not None:
        if not saved.half_read:
            _restore_iterator(loader, saved.rest)
        holdings_of(loader).restore(saved.rest.state, deep=True)


def restore_late(member: Member, saved: SavedLoader) -> None:
    """For a loader made after the move. What it shares with other loaders has moved on, and is left alone."""
    loader, birth = member.loader(), known(member.birth)
    _take_over(loader, member, saved)
    if saved.rest is not None:
        _restore_iterator(loader, saved.rest)
        state = saved.rest.state
        holdings_of(loader).apply({at: state[at] for at in state if birth.get(at) == saved.birth.get(at)})


def read_outside_loop(name: str) -> PositionError:
    return PositionError(
        f"the script reads {name} beside its step loop, and the new process cannot be brought to the "
        "same place in it. Give that loader to tp.steps, or make a new iterator for each use."
    )


def _feeds(each: Pass, source: object) -> bool:
    fed = each.host.source_id if each.host is not None else None
    return fed is not None and (source is EVERY_CURSOR or fed == id(source))


def _half_read(held: list[Pass]) -> tuple[tuple[int, int], ...]:
    return tuple((each.ordinal, each.yielded) for each in held if each.yielded)


def _take_over(loader: Any, member: Member, saved: SavedLoader) -> None:
    ledger_of(loader).passes = max(ledger_of(loader).passes, saved.passes)
    member.kept |= saved.kept
    member.containers = None


def _capture_rest(loader: Any, member: Member, mid_pass: bool) -> Rest:
    ledger, holdings = ledger_of(loader), holdings_of(loader)
    state = holdings.capture()
    if not mid_pass:
        if member.containers is None or member.containers[0] != ledger.passes:
            deep = holdings.capture(deep=True)
            member.containers = ledger.passes, {at: each for at, each in deep.items() if type(each) is bytes}
        state |= {at: each for at, each in member.containers[1].items() if state.get(at) is None}
    veterans = ledger.to_revive
    if veterans is None and has_veterans(loader) and not mid_pass:
        if not is_iterable(loader):
            internals.receive_prefetched(internals.cached_iterator(loader))
        crew = ledger.reporting_crew()
        veterans = crew.as_veterans(crew.log.resting())
    early = known(ledger.early) if internals.has_early_iterator(loader) else None
    return Rest(state, veterans, pending_of(loader), early, internals.cached_iterator(loader) is not None)


def _restore_iterator(loader: Any, rest: Rest) -> None:
    if internals.is_stateful_loader(loader) and rest.early is not None:
        with preserved(loader):
            reset(loader, rest.early.pending)
            holdings_of(loader).restore(rest.early.state, deep=True)
            loader.state_dict()
    elif internals.is_stateful_loader(loader) and rest.has_iterator:
        # Without an iterator, the script's next state_dict() would begin a pass and draw its seeds.
        with preserved(loader):
            loader.state_dict()
        internals.cache_iterator(loader, internals.cached_iterator(loader))
    else:
        reset(loader, rest.pending)
    ledger_of(loader).to_revive = rest.veterans
