"""Names each loader by the call stack that made it, which is the same in every process of a rank."""

import os
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torchpass_hpc.data.attributes import AttributeState, State
from torchpass_hpc.data.cursor import Unknown, attempt
from torchpass_hpc.data.loader_info import COMPONENTS, state_of
from torchpass_hpc.values.rng import is_rng

Stack = tuple[tuple[str, int], ...]


@dataclass
class TrackedLoader:
    """A loader made at a site."""

    loader: "weakref.ref[Any]"
    initial_state: State | Unknown
    created_at: int
    first_used: int | None = None
    kept: bool = False  # used again after more training, so not one that the script makes anew each time
    containers: tuple[int, State] | None = None  # read after that many passes
    key: bytes = field(default_factory=lambda: os.urandom(8))


@dataclass
class Component:
    """A dataset, sampler or generator given to a site's loaders. It may outlive them."""

    name: str
    thing: Callable[[], Any]
    """None once the script has let go of it."""
    initial_state: State
    first_loader: "weakref.ref[Any]"
    shared: bool = False

    def capture(self) -> State:
        return self.source_state().capture()

    def source_state(self) -> AttributeState:
        return AttributeState({self.name: self.thing()}, lookups=[self.name])


@dataclass
class CreationSite:
    members: list[TrackedLoader] = field(default_factory=list)
    components: list[Component] = field(default_factory=list)
    has_dropped: bool = False  # one of its loaders is gone
    on_creation: Callable[[Any, TrackedLoader], None] | None = None
    to_restore: Any = None

    def prune(self) -> None:
        self.has_dropped |= any(member.loader() is None for member in self.members)
        self.members = [member for member in self.members if member.loader() is not None]
        self.components = [component for component in self.components if component.thing() is not None]


registry: dict[Stack, CreationSite] = {}
_members: dict[int, TrackedLoader] = {}
found: "weakref.WeakValueDictionary[bytes, Any]" = weakref.WeakValueDictionary()
"""The loaders that the search for state has restored or built, by the key that each was saved under."""
_held: "weakref.WeakValueDictionary[int, _Held]" = weakref.WeakValueDictionary()
_clock = 0
uses = 0
turn = 0
read_beside_loop = ""


def tick() -> None:
    """Training has gone on."""
    global _clock
    _clock += 1


def note_iteration() -> None:
    """The step loop goes round."""
    global turn
    turn += 1


def note_side_read(loader: Any, begun_in: int) -> None:
    """An iterator that is read across steps is a position that no cursor has. That stays so when it has run
    out, since `itertools.cycle` goes on from its own copy."""
    global uses, read_beside_loop
    uses += 1
    if begun_in != turn and not read_beside_loop:
        member = _members.get(id(loader))
        made_at = (stack for stack, site in registry.items() if any(each is member for each in site.members))
        read_beside_loop = describe(next(made_at, ()))


def note_creation(loader: Any) -> TrackedLoader:
    site = registry.setdefault(_stack(), CreationSite())
    site.prune()
    member = _add(site, loader, attempt(lambda: state_of(loader).capture(deep=True)))
    for name in COMPONENTS:
        attempt(lambda: _note_component(site, loader, name))  # noqa: B023
    if site.on_creation is not None:
        site.on_creation(loader, member)
    return member


def key_of(loader: Any) -> bytes | None:
    member = _members.get(id(loader))
    return member.key if member else None


def note_found(loader: Any, key: bytes) -> None:
    found[key] = loader


def member_for(loader: Any, site: CreationSite, initial_state: State) -> TrackedLoader:
    """One that the search has built joins the site that made the original."""
    return _members.get(id(loader)) or _add(site, loader, initial_state)


def _add(site: CreationSite, loader: Any, initial_state: State | Unknown) -> TrackedLoader:
    member = _members[id(loader)] = TrackedLoader(weakref.ref(loader), initial_state, _clock)
    weakref.finalize(loader, _members.pop, id(loader), None)
    site.members.append(member)
    return member


def loaders() -> list[Any]:
    return [loader for member in list(_members.values()) if (loader := member.loader()) is not None]


def note_use(loader: Any) -> None:
    global uses
    uses += 1
    member = _members.get(id(loader)) or note_creation(loader)  # a copy is made without __init__
    if member.first_used is None:
        member.first_used = _clock
    member.kept |= member.first_used != _clock


def describe(stack: Stack) -> str:
    return "the DataLoader made in {} line {}".format(*stack[0]) if stack else "a DataLoader"


def _note_component(site: CreationSite, loader: Any, name: str) -> None:
    thing = getattr(loader, name)
    for component in site.components:
        if component.thing() is thing:
            component.shared = True
            return
    if type(thing).__weakrefoffset__ or is_rng(thing):
        component = Component(name, reference_to(thing), {}, weakref.ref(loader))
        component.initial_state = component.capture()
        site.components.append(component)


def reference_to(thing: Any) -> Callable[[], Any]:
    """A weak one, also for a generator of torch 2.10, which takes none."""
    if type(thing).__weakrefoffset__:
        return weakref.ref(thing)
    return _held.setdefault(id(thing), _Held(thing))


class _Held:
    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def __call__(self) -> Any:
        return self._thing if sys.getrefcount(self._thing) > 2 else None


def _stack() -> Stack:
    """Up to the script's top level: what started the script differs between processes."""
    calls = []
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("torchpass_hpc."):
            calls.append((module, frame.f_lineno))
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return tuple(calls)
