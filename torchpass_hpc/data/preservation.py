"""Keeps the script's own `state_dict` and `load_state_dict` calls from moving loaders that are in use."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torchpass_hpc.data import creation_sites, torch_internals
from torchpass_hpc.data.attributes import AttributeState
from torchpass_hpc.data.iterators import is_stock_loader, unfinished_passes
from torchpass_hpc.data.loader_info import pending_of, preserved, reset, state_of
from torchpass_hpc.data.sources import is_sequence, without_progress_bar
from torchpass_hpc.data.state_dicts import is_stateful
from torchpass_hpc.data.walk import attributes_of
from torchpass_hpc.values import trees


def side_passes() -> int:
    """Grows whenever a loader begins a pass, or is read beside the step loop."""
    return creation_sites.uses


def is_self_contained(source: object) -> bool:
    """Whether all that a fetch changes can be seen from the source itself."""
    source = without_progress_bar(source)
    return is_sequence(source) or is_stock_loader(source)


def objects_behind(*sources: object, with_loaders: bool = True) -> Iterator[object]:
    """What the data position carries: these sources, every loader, and their parts."""
    yield from sources
    for each in (*map(without_progress_bar, sources), *(creation_sites.loaders() if with_loaders else ())):
        if not is_sequence(each):
            yield from (
                (state_of(each) if is_stock_loader(each) else AttributeState({"source": each}))
                .objects()
                .values()
            )


@contextmanager
def unstarted_loaders_kept() -> Iterator[None]:
    """A StatefulDataLoader that is asked for its state before its first pass begins that pass."""
    with ExitStack() as afterwards:
        for loader in _stateful_loaders():
            if torch_internals.cached_iterator(loader) is None:
                afterwards.enter_context(preserved(loader))
                afterwards.callback(reset, loader, pending_of(loader))
        yield


@contextmanager
def source_preserved(source: Any) -> Iterator[None]:
    """For a rollback to the source's latest item, in which the source stays where it is."""
    source = without_progress_bar(source)
    source_state = state_of(source) if is_stock_loader(source) else AttributeState({"source": source})
    held = [] if is_sequence(source) else source_state.objects().values()
    loadable = [*_stateful_loaders(), *filter(is_stateful, held)]
    before = [(attributes_of(thing), dict(attributes_of(thing))) for thing in loadable]
    yield
    for members, contents in before:
        trees.refill(members, contents)
    for loader in _stateful_loaders():
        for running in unfinished_passes(loader):
            running.reattach()


def _stateful_loaders() -> list[Any]:
    return [loader for loader in creation_sites.loaders() if torch_internals.is_stateful_loader(loader)]
