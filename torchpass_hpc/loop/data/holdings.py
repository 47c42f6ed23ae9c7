"""What a source remembers in its attributes: generators, counters, lists that it shuffles in place.

Generators are always carried. Any other attribute is carried only once it has changed, because the rest comes
from torchpass_hpc import stored
from the script's set-up and may be particular to the process (a descriptor, a device).
"""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchpass_hpc import stored
from torchpass_hpc.loop.data import frozen
from torchpass_hpc.loop.data.cursor import PositionError
from torchpass_hpc.loop.data.frozen import Draws
from torchpass_hpc.loop.data.walk import Path, attributes, forget_classes, is_custom, walk
from torchpass_hpc.state import generators

# A generator, a scalar in a tuple, a frozen container, or None for a change that is not carried.
Value = Draws | tuple[object] | bytes | None
State = dict[Path, Value]

_GLOBAL = "global"
_SCALARS = frozenset({type(None), bool, int, float})


@dataclass
class _FirstSight:
    scalars: dict[str, object]
    identities: dict[str, int]
    containers: dict[str, bytes | None] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)


_first_sights: dict[int, _FirstSight] = {}


class Holdings:
    """The state of everything under `roots`.

    Roots named in `lookups` (a map-style dataset, a collate function) hold data rather than a position.
    Their containers are never read, and an object among them that rebinds anything but a scalar is taken for
    a cache, whose counters would be wrong without the rest. Other containers are read only when `deep`.
    """

    def __init__(
        self, roots: Mapping[str, object], lookups: Iterable[str] = (), skip: Iterable[object] = ()
    ) -> None:
        self._roots, self._lookups, self._skip = roots, frozenset(lookups), tuple(skip)

    def objects(self) -> dict[Path, Any]:
        return dict(walk(self._roots, self._skip))

    def capture(self, deep: bool = False) -> State:
        state: State = {}
        kinds = frozen.generator_types()
        for path, thing in walk(self._roots, self._skip):
            if isinstance(thing, kinds):
                state[path] = frozen.freeze_generator(thing)
            elif attributes(thing):
                for name, value in self._changes(path, thing, deep).items():
                    state[(*path, name)] = value
        return state

    def capture_with_globals(self, deep: bool = False) -> State:
        return capture_globals() | self.capture(deep)

    def restore(self, state: State, deep: bool = False) -> None:
        """Also takes back the changes that this process has made and the captured one had not."""
        undo: State = {}
        for path, thing in self.objects().items():
            if not attributes(thing) or (first := _first_sight(thing)) is None:
                continue
            for name in self._changes(path, thing, deep):
                if name in first.scalars:
                    undo[(*path, name)] = (first.scalars[name],)
                elif deep:
                    undo[(*path, name)] = first.containers.get(name)
        self.apply(undo | state)

    def apply(self, state: State) -> None:
        """Sets what `state` names, global generators included, and nothing else."""
        restore_globals(state)
        objects = self.objects()
        for path, value in state.items():
            if path[0] == _GLOBAL or value is None:
                continue
            owner, name = objects.get(path[:-1]), path[-1]
            if isinstance(value, Draws):
                _set_generator(path, objects.get(path), owner, value)
            elif attributes(owner) and not self._is_cache(path, owner):
                _set_attribute(owner, str(name), value)

    def _changes(self, path: Path, thing: object, deep: bool) -> dict[str, Value]:
        if (first := _first_sight(thing)) is None:
            return {}
        deep = deep and path[0] not in self._lookups
        # The script may have loaded such an object before it was first seen, so no scalar counts as set-up.
        loadable = path[0] not in self._lookups and hasattr(type(thing), "load_state_dict")
        changes: dict[str, Value] = {}
        for name, value in list(attributes(thing).items()):
            if type(value) in _SCALARS:
                if loadable or name in first.changed or first.scalars.get(name, first) != value:
                    changes[name] = (value,)
            elif deep and not isinstance(value, str) and (data := self._freeze(value)) is not None:
                reference = first.containers.setdefault(name, data if name in first.identities else None)
                if name in first.changed or data != reference:
                    changes[name] = data
            elif name in first.changed or first.identities.get(name) != id(value):
                changes[name] = None
        first.changed.update(name for name, value in changes.items() if value is not None)
        return dict.fromkeys(changes) if changes and self._is_cache(path, thing) else changes

    def _freeze(self, value: object) -> bytes | None:
        is_root = any(value is root for root in (*self._roots.values(), *self._skip))
        return None if is_root else frozen.freeze_plain(value)

    def _is_cache(self, path: Path, thing: object) -> bool:
        if path[0] not in self._lookups or (first := _first_sight(thing)) is None:
            return False
        carried = (*_SCALARS, *frozen.generator_types())
        return any(
            first.identities.get(name) != id(value) and not isinstance(value, carried)
            for name, value in attributes(thing).items()
        )


def capture_globals() -> State:
    return {(_GLOBAL, name): frozen.freeze_draws(name, state) for name, state in generators.capture().items()}


def restore_globals(state: State) -> None:
    states = {
        str(path[1]): frozen.thaw_draws(value)
        for path, value in state.items()
        if path[0] == _GLOBAL and isinstance(value, Draws)
    }
    if states:
        generators.restore(generators.capture() | states)


def only_generators(state: State) -> State:
    return {path: value for path, value in state.items() if isinstance(value, Draws)}


def take_all_as_set_up() -> None:
    _first_sights.clear()
    forget_classes()


def _first_sight(thing: object) -> _FirstSight | None:
    if id(thing) not in _first_sights:
        if not type(thing).__weakrefoffset__:
            return None
        weakref.finalize(thing, _first_sights.pop, id(thing), None)
        members = attributes(thing).items()
        _first_sights[id(thing)] = _FirstSight(
            {name: value for name, value in members if type(value) in _SCALARS},
            {name: id(value) for name, value in members if type(value) not in _SCALARS},
        )
    return _first_sights[id(thing)]


def _set_generator(path: Path, generator: object, owner: Any, draws: Draws) -> None:
    if isinstance(generator, frozen.generator_types()):
        frozen.set_generator(generator, draws)
    elif isinstance(owner, dict | list):
        members: Any = owner
        members[path[-1]] = frozen.new_generator(draws)
    elif is_custom(owner) and str(path[-1]).isidentifier():
        object.__setattr__(owner, str(path[-1]), frozen.new_generator(draws))
    else:
        raise PositionError(
            f"the generator at {'.'.join(map(str, path))} was made on first use, where the new process "
            "cannot put it back. Make it in __init__ or in worker_init_fn."
        )


def _set_attribute(owner: object, name: str, carried: tuple[object] | bytes) -> None:
    members = attributes(owner)
    if (first := _first_sight(owner)) is not None:
        first.changed.add(name)
    if isinstance(carried, tuple):
        members[name] = carried[0]
        return
    old: Any = members.get(name)
    new: Any = stored.loads(carried)
    same_type = type(old) is type(new)
    # In place where possible: other objects may hold the same container.
    if same_type and isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif same_type and isinstance(old, list):
        old[:] = new
    elif frozen.freeze_plain(old) != carried:
        members[name] = new
