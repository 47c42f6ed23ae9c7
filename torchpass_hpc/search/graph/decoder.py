"""Makes this process's objects what a graph shows."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar, cast

from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.search.graph import naming, nodes, version1
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.naming import Unserializable
from torchpass_hpc.search.graph.nodes import CLASS, MISSING, OWN, Graph, Node, Value, is_special
from torchpass_hpc.search.graph.process_local import ProcessValue
from torchpass_hpc.search.graph.setup_objects import SetupObjects

Shared = TypeVar("Shared")

_CONTAINERS = ("list", "dict", "set", "deque", "tuple")
_BY_IDENTITY: Any = object.__hash__


class Decodes(Protocol):
    def obtain(self, node: Node, live: Any, decoder: "Decoder") -> Any: ...
    def fill(self, thing: Any, node: Node, decoder: "Decoder") -> None: ...


class Decoder:
    """Makes this process's objects what a graph shows: `pair`, and then `apply`."""

    def __init__(
        self, graph: Graph, setup: SetupObjects, codecs: Mapping[str, Decodes], is_lenient: bool
    ) -> None:
        """If lenient, what cannot be had stays as it is."""
        self._codecs = codecs
        self.graph = graph
        self.setup = setup
        self.is_lenient = is_lenient
        self.keeps_tensors = False
        """Whether a tensor that is found in the right place is reused, even if it is not from the set-up."""
        self.untouched: set[int] = set()
        """The ids of objects not to fill."""
        self.afterwards: list[tuple[int, Callable[[], bool]]] = []
        """To do once all objects are filled. Each says whether it has run any of the script."""
        self.gradients: list[tuple[Any, Any]] = []
        self.live: dict[int, Any] = {}
        """This process's object for a node, if it has one."""
        self.number = 0
        self._live_nodes: dict[int, Node] = {}
        self._made: dict[int, Any] = {}
        self._unfilled: dict[int, None] = {}
        self._shared: dict[object, Any] = {}

    def pair(self, packed_skeleton: bytes, look: Callable[[Iterable[Any]], Encoder]) -> None:
        """Finds this process's object for each node. `look` encodes the roots, and then what it is given."""
        theirs, counterparts = self.graph, self.setup.counterparts(packed_skeleton)
        from_setup = {
            number: counterparts[each] for number, each in theirs.from_setup.items() if each in counterparts
        }
        if theirs.version == 1:
            from_setup |= version1.cached_results(theirs.nodes, from_setup)
        encoder = look(from_setup.values())
        ours = encoder.graph
        seeds = {
            number: encoder.numbers[id(each)]
            for number, each in from_setup.items()
            if id(each) in encoder.numbers
        }
        pairs = nodes.pair(
            nodes.skeleton(theirs.nodes),
            nodes.skeleton(ours.nodes),
            {0: 0} | dict(sorted(seeds.items())),
            lambda their, our: (their in theirs.from_setup) == (our in ours.from_setup),
        )
        self.live = {their: encoder.objects[our] for their, our in pairs.items()}
        self._live_nodes = {their: ours.nodes[our] for their, our in pairs.items()}
        for their, our in self._live_nodes.items():
            self._leave_what_stays(theirs.nodes[their], our)

    def apply(self) -> bool:
        """Whether some of the script has run meanwhile, and may have changed things."""
        self.get([0])
        while self._unfilled:
            self._fill(next(iter(self._unfilled)))
        for number in self.graph.from_setup.keys() & self._made.keys():
            if self._made[number] is not MISSING and not self.is_lenient:
                self.setup.adopt(self._made[number])
        return True in [self._blaming(number, act) for number, act in self.afterwards]

    def get(self, value: Value) -> Any:
        """An object that may not be filled yet, or MISSING."""
        if type(value) is not list:
            return value.value if type(value) is ProcessValue else value
        if not value:
            return MISSING
        if (number := value[0]) not in self._made:
            node, live = self.graph.nodes[number], self.live.get(number, MISSING)
            self._made[number] = self._blaming(
                number, lambda: self._codecs[node.codec].obtain(node, live, self)
            )
            if self._made[number] is not MISSING and id(self._made[number]) not in self.untouched:
                self._unfilled[number] = None
        return self._made[number]

    def complete(self, value: Value) -> Any:
        """For a constructor's argument: containers are filled."""
        thing, waiting = self.get(value), deque([value])
        while waiting:
            each = waiting.popleft()
            if type(each) is list and each and each[0] in self._unfilled:
                node = self.graph.nodes[each[0]]
                if node.codec in _CONTAINERS:
                    self._fill(each[0])
                    waiting += node.items
        if thing is MISSING:
            raise Unserializable("holds something that the new process lacks")
        return thing

    def elements(self, values: Iterable[Value]) -> list[Any]:
        return [None if (each := self.get(value)) is MISSING else each for value in values]

    def keys(self, values: list[Value]) -> list[Any]:
        """Elements that are filled far enough to be hashed."""
        waiting, seen = list(values), set()
        while waiting:
            value = waiting.pop()
            if type(value) is not list or not value or value[0] in seen:
                continue
            seen.add(number := value[0])
            node = self.graph.nodes[number]
            if node.codec in (*_CONTAINERS, "object") and type(self.get(value)).__hash__ is not _BY_IDENTITY:
                if number in self._unfilled:
                    self._fill(number)
                waiting += (*node.attributes.values(), *node.items)
        return self.elements(values)

    def resolve(
        self, owner: object, entries: Iterable[tuple[Any, Value]], present: Mapping[Any, Any]
    ) -> dict[Any, Any]:
        own, resolved = self.setup.own.get(id(owner), {}), {}
        for key, value in entries:
            if type(value) is ProcessValue:
                thing = self._choose(owner, key, value)
            elif (thing := self.get(value)) is MISSING:
                thing = present.get(key, MISSING) if value else own.get(key, present.get(key, MISSING))
            elif type(thing) is str and type(present.get(key)) is str and present[key] == thing:
                thing = present[key]  # A pickle's bytes depend on which strings are one object.
            if thing is not MISSING:
                resolved[key] = thing
            elif value and not self.is_lenient:
                resolved[key] = None
        return resolved

    def changes(
        self, owner: object, node: Node, present: Mapping[str, Any], is_live: bool = False
    ) -> tuple[dict[str, Any], list[str]]:
        """The attributes to set, and those to delete."""
        entries = ((name, value) for name, value in node.attributes.items() if not is_special(name))
        resolved = self.resolve(owner, entries, present)
        changed = {name: each for name, each in resolved.items() if present.get(name, MISSING) is not each}
        own = self.live_node() if is_live or owner is self.live.get(self.number) else None
        before = own.attributes if own else {}
        deleted = [name for name in before if name not in node.attributes and not is_special(name)]
        if self.graph.version == 1:
            deleted = [name for name in deleted if not version1.may_lack(node, name)]
        return changed, deleted

    def fingerprint(self, thing: Any) -> str | None:
        """Of one of this process's large objects, to compare with the graph's."""
        return self.setup.large_objects.fingerprint_in(self.graph.version, thing)

    def class_of(self, node: Node) -> Any:
        return self.complete(node.attributes[CLASS])

    def shared(self, make: Callable[["Decoder"], Shared]) -> Shared:
        """What a codec keeps from one node to the next. It is made on first use."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return cast(Shared, self._shared[make])

    def live_node(self) -> Node | None:
        return self._live_nodes.get(self.number)

    def _choose(self, owner: object, key: Any, theirs: ProcessValue) -> Any:
        process_values = self.setup.process_values.setdefault(id(owner), {})
        if key not in process_values:
            return theirs.value
        if not theirs.gives_way_to(process_values[key]):
            process_values[key] = theirs
        return process_values[key].value

    def _fill(self, number: int) -> None:
        del self._unfilled[number]
        node = self.graph.nodes[number]
        self._blaming(number, lambda: self._codecs[node.codec].fill(self._made[number], node, self))

    def _blaming(self, number: int, act: Callable[[], Any]) -> Any:
        outer, self.number = self.number, number
        try:
            return act()
        except _Explained:
            raise
        except Exception as error:
            if self.is_lenient:
                return MISSING
            obstacle = (
                error
                if isinstance(error, Unserializable)
                else Unserializable(f"cannot be restored ({describe(error)})")
            )
            raise _Explained(naming.explain(self.graph.nodes, number, obstacle)) from error
        finally:
            self.number = outer

    def _leave_what_stays(self, their: Node, our: Node) -> None:
        stays = self.setup.exemptions.stays
        for name in their.attributes.keys() & our.attributes.keys():
            if stays(our.attributes[name], their.attributes[name]):
                their.attributes[name] = OWN
        if their.keys and their.keys == our.keys:
            their.items[:] = [
                OWN if stays(*pair) else pair[1] for pair in zip(our.items, their.items, strict=True)
            ]


class _Explained(Refusal):
    pass
