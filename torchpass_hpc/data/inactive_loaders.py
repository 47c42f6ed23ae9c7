"""Saves the loaders that the step loop is not reading, such as the validation loader."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchpass_hpc.data import baselines, creation_sites, torch_internals
from torchpass_hpc.data.attributes import State
from torchpass_hpc.data.creation_sites import CreationSite, Stack, TrackedLoader
from torchpass_hpc.data.cursor import PositionError, attempt, known
from torchpass_hpc.data.iterators import TrackedIterator, unfinished_passes
from torchpass_hpc.data.loader_info import (
    PassStart,
    PersistentWorkers,
    has_running_workers,
    info_of,
    pending_of,
    preserved,
    reset,
    state_of,
)
from torchpass_hpc.data.sources import without_progress_bar
from torchpass_hpc.stored import stored_as

EVERY_CURSOR = object()
"""In place of the step loop's source, where each open cursor is carried by itself."""


@stored_as("inactive_loader")
@dataclass(frozen=True)
class InactiveState:
    state: State
    persistent: PersistentWorkers | None
    # The rest concerns StatefulDataLoader.
    pending: bytes | None
    early: PassStart | None
    has_iterator: bool


@stored_as("loader")
@dataclass(frozen=True)
class SavedLoader:
    inactive: InactiveState | None  # None while the step loop reads it
    wrapped: State | None  # its state, if the step loop reads it through a wrapper
    half_read: tuple[tuple[int, int], ...]  # iterators that the script holds: which pass, and how far
    unread: tuple[PassStart, ...]
    passes: int
    initial_state: State
    kept: bool
    from_set_up: bool
    key: bytes = b""

    def is_mid_pass(self) -> bool:
        return bool(self.half_read)

    def is_as_new(self) -> bool:
        return self.inactive is None or (
            self.inactive.persistent is None and self.inactive.state == self.initial_state
        )


def _capture_loader(member: TrackedLoader, source: object) -> SavedLoader:
    loader = member.loader()
    passes = unfinished_passes(loader)
    held = [each for each in passes if not _feeds(each, source)]
    half_read = _half_read(held)
    inactive = _capture_inactive(loader, member, bool(half_read)) if len(held) == len(passes) else None
    unread = tuple(each.owed_restart or each.beginning() for each in held if not each.yielded)
    initial_state = known(member.initial_state) if inactive else {}
    is_wrapped = inactive is None and loader is not source and source is not EVERY_CURSOR
    wrapped = state_of(loader).capture() if is_wrapped else None
    count = info_of(loader).passes
    return SavedLoader(
        inactive,
        wrapped,
        half_read,
        unread,
        count,
        initial_state,
        member.kept,
        not member.created_at,
        member.key,
    )


def _restore_loader(member: TrackedLoader, saved: SavedLoader, source: object, name: str) -> None:
    loader = member.loader()
    held = [each for each in unfinished_passes(loader) if not _feeds(each, source)]
    # One that the set-up peeked into is in the same place here. Any other has been read in the steps.
    if not set(saved.half_read) <= set(_half_read(held)):
        if source is None:
            return  # in a plain loop, the script's load function positions it
        raise _read_outside_loop(name)
    unread = [each for each in held if not each.yielded]
    for each, start in zip(reversed(unread), reversed(saved.unread), strict=False):
        each.owed_restart = start
    _take_over(loader, member, saved)
    if saved.wrapped is not None:
        state_of(loader).restore(saved.wrapped)
    if saved.inactive is not None:
        if not saved.half_read:
            _restore_iterator(loader, saved.inactive)
        state_of(loader).restore(saved.inactive.state, deep=True)


def _restore_late_loader(member: TrackedLoader, saved: SavedLoader) -> None:
    """For a loader made after the move. What it shares with other loaders has moved on, and is left alone."""
    loader, initial_state = member.loader(), known(member.initial_state)
    _take_over(loader, member, saved)
    if saved.inactive is not None:
        _restore_iterator(loader, saved.inactive)
        state = saved.inactive.state
        state_of(loader).apply(
            {at: state[at] for at in state if initial_state.get(at) == saved.initial_state.get(at)}
        )


def _read_outside_loop(name: str) -> PositionError:
    return PositionError(
        f"the script reads {name} beside its step loop, and the new process cannot be brought to the "
        "same place in it. Give that loader to tp.steps, or make a new iterator for each use."
    )


def _feeds(each: TrackedIterator, source: object) -> bool:
    fed = each.owner.source_id if each.owner is not None else None
    return fed is not None and (source is EVERY_CURSOR or fed == id(source))


def _half_read(held: list[TrackedIterator]) -> tuple[tuple[int, int], ...]:
    return tuple((each.ordinal, each.yielded) for each in held if each.yielded)


def _take_over(loader: Any, member: TrackedLoader, saved: SavedLoader) -> None:
    info_of(loader).passes = max(info_of(loader).passes, saved.passes)
    member.kept |= saved.kept
    member.containers = None


def _capture_inactive(loader: Any, member: TrackedLoader, mid_pass: bool) -> InactiveState:
    info, source_state = info_of(loader), state_of(loader)
    state = source_state.capture()
    if not mid_pass:
        if member.containers is None or member.containers[0] != info.passes:
            deep = source_state.capture(deep=True)
            member.containers = info.passes, {at: each for at, each in deep.items() if type(each) is bytes}
        state |= {at: each for at, each in member.containers[1].items() if state.get(at) is None}
    persistent = info.to_restart
    if persistent is None and has_running_workers(loader) and not mid_pass:
        info.settle_workers(loader)
        reporters = info.known_reporters()
        persistent = reporters.as_persistent(reporters.log.between_passes())
    early = known(info.early) if torch_internals.has_early_iterator(loader) else None
    return InactiveState(
        state, persistent, pending_of(loader), early, torch_internals.cached_iterator(loader) is not None
    )


def _restore_iterator(loader: Any, inactive: InactiveState) -> None:
    if torch_internals.is_stateful_loader(loader) and inactive.early is not None:
        with preserved(loader):
            reset(loader, inactive.early.pending)
            state_of(loader).restore(inactive.early.state, deep=True)
            loader.state_dict()
    elif torch_internals.is_stateful_loader(loader) and inactive.has_iterator:
        # Without an iterator, the script's next state_dict() would begin a pass and draw its seeds.
        with preserved(loader):
            loader.state_dict()
        torch_internals.cache_iterator(loader, torch_internals.cached_iterator(loader))
    else:
        reset(loader, inactive.pending)
    info_of(loader).to_restart = inactive.persistent


@stored_as("loader_component")
@dataclass(frozen=True)
class SavedComponent:
    name: str
    initial_state: State
    state: State


@stored_as("loader_site")
@dataclass(frozen=True)
class SavedSite:
    loaders: tuple[SavedLoader, ...]
    components: tuple[SavedComponent, ...]  # those that outlive a loader
    has_dropped: bool


def capture_loaders(current: object) -> object:
    """`current` is the source of the running step loop, or None. May raise PositionError."""
    if current is not None and creation_sites.read_beside_loop:
        raise _read_outside_loop(creation_sites.read_beside_loop)
    source = without_progress_bar(current)
    saved = {
        stack: known(attempt(partial(_capture_site, site, source)))
        for stack, site in list(creation_sites.registry.items())
    }
    creation_sites.tick()
    return saved


def restore_loaders(saved: Any, current: object) -> None:
    """Call after the script's registered state is loaded. May raise PositionError."""
    source = without_progress_bar(current)
    baselines.rebase_loaders()
    for stack, saved_site in saved.items():
        _restore_site(stack, saved_site, source)
    creation_sites.tick()


def _capture_site(site: CreationSite, source: object) -> SavedSite:
    site.prune()
    owed: SavedSite = site.to_restore or SavedSite((), (), False)
    loaders = [_capture_loader(member, source) for member in site.members]
    components = [
        SavedComponent(component.name, component.initial_state, component.capture())
        for component in site.components
        if component.shared or component.first_loader() is None
    ]
    return SavedSite((*loaders, *owed.loaders), (*components, *owed.components), site.has_dropped)


def _restore_site(stack: Stack, saved: SavedSite, source: object) -> None:
    site = creation_sites.registry.setdefault(stack, CreationSite())
    restored = creation_sites.found
    site.prune()
    site.has_dropped |= saved.has_dropped
    site.to_restore = replace(saved, loaders=())
    _restore_components(site, site.components)
    loaders = _without_earlier_epochs(saved.loaders, len(site.members))
    pairs = list(zip(site.members, loaders, strict=False))
    is_in_order = all(restored.get(each.key, member.loader()) is member.loader() for member, each in pairs)
    if len(site.members) != len(loaders) or not is_in_order:
        found = [(restored[each.key], each) for each in saved.loaders if each.key in restored]
        others = (each for each in saved.loaders if each.key not in restored)
        awaited = tuple(each for each in others if _is_awaited(each, stack, site, source))
        site.to_restore = replace(site.to_restore, loaders=awaited)
        pairs = [
            (creation_sites.member_for(loader, site, each.initial_state), each) for loader, each in found
        ]
    for member, loader in pairs:
        _restore_loader(member, loader, source, creation_sites.describe(stack))
    site.on_creation = partial(_restore_new_loader, site)


def _without_earlier_epochs(loaders: tuple[SavedLoader, ...], made_here: int) -> tuple[SavedLoader, ...]:
    """Where each epoch makes the step loop's loader, earlier ones may linger until they are collected."""
    earlier, latest = loaders[:-made_here], loaders[-made_here:]
    being_read = [each for each in latest if each.inactive is None]
    if not made_here or not being_read or any(each.inactive is None for each in earlier):
        return loaders
    restored = creation_sites.found
    # One that has been read twice, if only for a rollback, may be kept. The search would have come to it.
    was_searched = all(each.key in restored for each in being_read)
    may_be_held = (each.kept and (each.key in restored or not was_searched) for each in earlier)
    return loaders if any(may_be_held) else latest


def _is_awaited(saved: SavedLoader, stack: Stack, site: CreationSite, source: object) -> bool:
    """This process lacks the loader. Will the next one made there be the same, built lazily, or a new one?"""
    if saved.is_mid_pass():
        if source is not None:
            raise _read_outside_loop(creation_sites.describe(stack))
        return False
    if not site.members and (saved.kept or (saved.from_set_up and source is None and not site.has_dropped)):
        return True
    if saved.is_as_new() or (site.has_dropped and not site.members):
        return False
    raise PositionError(
        f"{creation_sites.describe(stack)} has state to carry, but the new process has not made it, and "
        "whether the script will keep it or make it anew is not known yet. Make it once, before the training "
        "loop."
    )


def _restore_new_loader(site: CreationSite, loader: Any, member: TrackedLoader) -> None:
    _restore_components(site, [each for each in site.components if each.first_loader() is loader])
    if site.to_restore.loaders:
        saved, *rest = site.to_restore.loaders
        site.to_restore = replace(site.to_restore, loaders=tuple(rest))
        _restore_late_loader(member, saved)


def _restore_components(site: CreationSite, components: list[creation_sites.Component]) -> None:
    """A part is recognised by the state that it was first given in. One that has moved since is carried
    by something else already."""
    owed = list(site.to_restore.components)
    for component in components:
        identity = component.name, component.initial_state
        saved = next((each for each in owed if (each.name, each.initial_state) == identity), None)
        if saved is not None:
            owed.remove(saved)
            component.source_state().apply(saved.state)
            component.shared = True
    site.to_restore = replace(site.to_restore, components=tuple(owed))
