"""Carries the loaders that the step loop is not reading, such as the validation loader."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchpass_hpc.loop.data import resting, sites
from torchpass_hpc.loop.data.cursor import PositionError, attempt, known
from torchpass_hpc.loop.data.holdings import State
from torchpass_hpc.loop.data.resting import SavedLoader
from torchpass_hpc.loop.data.sites import Member, Site, Stack
from torchpass_hpc.loop.data.sources import without_progress_bar
from torchpass_hpc.stored import stored_as


@stored_as("loader_component")
@dataclass(frozen=True)
class SavedPart:
    name: str
    birth: State
    state: State


@stored_as("loader_site")
@dataclass(frozen=True)
class SavedSite:
    loaders: tuple[SavedLoader, ...]
    parts: tuple[SavedPart, ...]  # those that outlive a loader
    has_dropped: bool


def capture_loaders(current: object) -> object:
    """`current` is the source of the running step loop, or None. May raise PositionError."""
    if current is not None and sites.read_beside_loop:
        raise resting.read_outside_loop(sites.read_beside_loop)
    source = without_progress_bar(current)
    saved = {
        stack: known(attempt(partial(_capture_site, site, source)))
        for stack, site in list(sites.registry.items())
    }
    sites.tick()
    return saved


def restore_loaders(saved: Any, current: object) -> None:
    """Call after the script's registered state is loaded. May raise PositionError."""
    source = without_progress_bar(current)
    for stack, saved_site in saved.items():
        _restore_site(stack, saved_site, source)
    sites.tick()


def _capture_site(site: Site, source: object) -> SavedSite:
    site.prune()
    owed: SavedSite = site.inheritance or SavedSite((), (), False)
    loaders = [resting.capture(member, source) for member in site.members]
    parts = [
        SavedPart(part.name, part.birth, part.capture())
        for part in site.parts
        if part.shared or part.first_loader() is None
    ]
    return SavedSite((*loaders, *owed.loaders), (*parts, *owed.parts), site.has_dropped)


def _restore_site(stack: Stack, saved: SavedSite, source: object) -> None:
    site = sites.registry.setdefault(stack, Site())
    site.prune()
    site.has_dropped |= saved.has_dropped
    site.inheritance = replace(saved, loaders=())
    _inherit_parts(site, site.parts)
    loaders = _without_earlier_epochs(saved.loaders, len(site.members))
    pairs = list(zip(site.members, loaders, strict=False))
    is_in_order = all(sites.found.get(each.key, member.loader()) is member.loader() for member, each in pairs)
    if len(site.members) != len(loaders) or not is_in_order:
        found = [(sites.found[each.key], each) for each in saved.loaders if each.key in sites.found]
        others = (each for each in saved.loaders if each.key not in sites.found)
        awaited = tuple(each for each in others if _is_awaited(each, stack, site, source))
        site.inheritance = replace(site.inheritance, loaders=awaited)
        pairs = [(sites.member_for(loader, site, each.birth), each) for loader, each in found]
    for member, loader in pairs:
        resting.restore(member, loader, source, sites.describe(stack))
    site.on_creation = partial(_inherit, site)


def _without_earlier_epochs(loaders: tuple[SavedLoader, ...], made_here: int) -> tuple[SavedLoader, ...]:
    """Where each epoch makes the step loop's loader, earlier ones may linger until they are collected."""
    earlier, latest = loaders[:-made_here], loaders[-made_here:]
    being_read = [each for each in latest if each.rest is None]
    if not made_here or not being_read or any(each.rest is None for each in earlier):
        return loaders
    # One that has been read twice, if only for a rollback, may be kept. The search would have come to it.
    was_searched = all(each.key in sites.found for each in being_read)
    may_be_held = (each.kept and (each.key in sites.found or not was_searched) for each in earlier)
    return loaders if any(may_be_held) else latest


def _is_awaited(saved: SavedLoader, stack: Stack, site: Site, source: object) -> bool:
    """This process lacks the loader. Will the next one made there be the same, built lazily, or a new one?"""
    if saved.is_mid_pass():
        if source is not None:
            raise resting.read_outside_loop(sites.describe(stack))
        return False
    if not site.members and (saved.kept or (saved.from_set_up and source is None and not site.has_dropped)):
        return True
    if saved.is_as_new() or (site.has_dropped and not site.members):
        return False
    raise PositionError(
        f"{sites.describe(stack)} has state to carry, but the new process has not made it, and whether the "
        "script will keep it or make it anew is not known yet. Make it once, before the training loop."
    )


def _inherit(site: Site, loader: Any, member: Member) -> None:
    _inherit_parts(site, [part for part in site.parts if part.first_loader() is loader])
    if site.inheritance.loaders:
        saved, *rest = site.inheritance.loaders
        site.inheritance = replace(site.inheritance, loaders=tuple(rest))
        resting.restore_late(member, saved)


def _inherit_parts(site: Site, parts: list[sites.Part]) -> None:
    """A part is recognised by the state that it was first given in. One that has moved since is carried
    by something else already."""
    owed = list(site.inheritance.parts)
    for part in parts:
        saved = next((each for each in owed if (each.name, each.birth) == (part.name, part.birth)), None)
        if saved is not None:
            owed.remove(saved)
            part.holdings().apply(saved.state)
            part.shared = True
    site.inheritance = replace(site.inheritance, parts=tuple(owed))
