"""Makes the cost of a snapshot's walk follow what has changed.

Now and then a *review* compares each object with what it was at the last one. Those that have stayed the same
become the `UnchangedPart`, which later walks check and take over. That choice is a guess, but only about
speed: if the check fails, the walk starts over without it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from torchpass_hpc import refusal
from torchpass_hpc.catalog import kinds
from torchpass_hpc.parallel import compiler, fsdp2
from torchpass_hpc.search.codecs.readers import readers_of
from torchpass_hpc.search.graph import memory
from torchpass_hpc.search.graph.chunks import Chunks
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.setup_objects import SetupObjects
from torchpass_hpc.search.graph.unchanged import Readers, UnchangedPart
from torchpass_hpc.source import files, user_code

_UNREADABLE = (LookupError, ValueError, RuntimeError, TypeError, AttributeError)
_BACKOFF = 4
_LONGEST_WAIT = 1 << 12
_MOST_WALKS_BETWEEN_REVIEWS = 64
_WORTHWHILE_GROWTH = 1.1
_LEAST_USES = 3
"""A part that is taken over less often has not paid for its review."""


@dataclass(slots=True)
class _Sighting:
    signature: int
    trusted_from: int
    """The number of the first walk that may count on it."""
    patience: int
    """In walks."""


class IncrementalWalks:
    """Keeps what one snapshot's walk leaves to the next."""

    def __init__(self, setup: SetupObjects) -> None:
        self._setup = setup
        self._chunks = Chunks(setup)
        self._part: UnchangedPart | None = None
        self._conditions: object = None
        self._sightings: dict[int, _Sighting] = {}
        """By an object's id."""
        self._waiting: set[int] = set()
        """The ids of those that are not in the part."""
        self._walks = self._uses = self._failures = self._size = 0
        self._patience_with_new = 1
        self._until_review = 0
        """In nodes that are made anew, so that reviews cost a fixed share of those."""
        self._walks_between_reviews = 1

    def forget(self) -> None:
        self._part, self._chunks = None, Chunks(self._setup)
        if self._uses >= _LEAST_USES:
            self._until_review = 0

    def walk(self, encode: Callable[[UnchangedPart | None, Chunks], Encoder]) -> Encoder:
        self._walks += 1
        if (conditions := self._read_conditions()) != self._conditions:
            self._conditions = conditions
            self.forget()
        part, failed, encoder = self._part, set[int](), None
        if part and self._until_review > 0:
            try:
                encoder = self._encode(encode, part)
                self._uses += 1
            except Exception:  # If that is the script's doing, the whole walk will meet it too.
                self._part, failed, self._until_review = None, part.kept, 0
        encoder = encoder or self._encode(encode, None)
        if self._until_review > 0:
            self._until_review -= len(encoder.described)
            for identity in [each for each in self._waiting if each not in encoder.numbers]:
                self._waiting.remove(identity)
                del self._sightings[identity]
        else:
            self._review(encoder, failed)
        return encoder

    def _encode(
        self, encode: Callable[[UnchangedPart | None, Chunks], Encoder], part: UnchangedPart | None
    ) -> Encoder:
        self._chunks.begin_walk()
        encoder = encode(part, self._chunks)
        self._chunks.end_walk()
        return encoder

    def _read_conditions(self) -> object:
        """What the codecs go by, apart from the objects."""
        of_source = len(files.indexed), len(user_code.loaded), len(user_code.callers)
        of_setup = self._setup.adoptions, self._setup.large_objects.count()
        of_torch = len(compiler.own_globals), fsdp2.gathered_memory()
        return of_source, of_setup, of_torch, refusal.names_to_leave(), kinds.process_local_count()

    def _review(self, encoder: Encoder, failed: set[int]) -> None:
        """`failed` are the ids of the objects in a part that has just been found changed."""
        self._part = None
        steady = self._steady(encoder, failed)
        if failed:
            self._failures = self._failures + 1 if self._uses < _LEAST_USES else 0
            self._walks_between_reviews = 1
        if failed and self._failures >= _LEAST_USES:
            self._walks_between_reviews = min(2**self._failures, _MOST_WALKS_BETWEEN_REVIEWS)
        elif steady:
            self._part = _make_part(encoder, steady)
            has_grown = self._part and len(self._part.kept) > _WORTHWHILE_GROWTH * self._size
            self._size = len(self._part.kept) if self._part else 0
            if not (has_grown or failed):
                longer = self._walks_between_reviews * _BACKOFF
                self._walks_between_reviews = min(longer, _MOST_WALKS_BETWEEN_REVIEWS)
        self._waiting = self._sightings.keys() - (self._part.kept if self._part else ())
        is_first = self._walks == 1
        self._uses, self._until_review = (
            0,
            0 if is_first else self._walks_between_reviews * len(encoder.objects),
        )

    def _steady(self, encoder: Encoder, failed: set[int]) -> dict[int, tuple[Readers, int]]:
        """An object that spoils a part has to wait longer each time, and so do new ones if one disappears."""
        earlier, self._sightings, steady = self._sightings, {}, {}
        if not failed <= encoder.numbers.keys():
            self._patience_with_new = min(self._patience_with_new * _BACKOFF, _LONGEST_WAIT)
        elif not failed:
            self._patience_with_new = max(self._patience_with_new // 2, 1)
        sharing, passing = _sharing_memory(encoder), _passing(encoder)
        for number, thing in enumerate(encoder.objects):
            try:
                if number in passing or (readers := readers_of(number, encoder)) is None:
                    continue
                contents = _signature(readers)
            except _UNREADABLE:
                continue
            signature = hash((contents, number in sharing))
            if not (seen := earlier.get(id(thing))):
                seen = _Sighting(signature, self._walks + self._patience_with_new, 1)
            elif seen.signature != signature:
                patience = min(seen.patience * (_BACKOFF if id(thing) in failed else 1), _LONGEST_WAIT)
                seen = _Sighting(signature, self._walks + patience, patience)
            elif seen.trusted_from <= self._walks and number not in sharing:
                steady[number] = readers, contents
            self._sightings[id(thing)] = seen
        return steady


def _make_part(encoder: Encoder, steady: dict[int, tuple[Readers, int]]) -> UnchangedPart | None:
    """Another thread may change an object after its node was made, and before the part has read it."""
    try:
        part = UnchangedPart(encoder.graph, encoder.objects, {at: each[0] for at, each in steady.items()})
        return part if all(_signature(readers) == before for readers, before in steady.values()) else None
    except _UNREADABLE:
        return None


def _signature(readers: Readers) -> int:
    read = (
        tuple(map(id, reader.read((thing,))) if reader.is_by_identity else reader.read((thing,)))
        for thing, each in readers
        for reader in each
    )
    return hash(tuple(read))


def _passing(encoder: Encoder) -> set[int]:
    """The containers of the roots and of reductions. A walk makes them anew, often at the same address."""
    nodes, found = encoder.graph.nodes, set[int]()
    waiting = [0, *encoder.by_codec.get("reduced", ())]
    for number in waiting:
        for _, child in nodes[number].edges():
            is_container = nodes[child].codec in ("list", "tuple", "dict")
            if is_container and child not in found and not encoder.is_from_setup(encoder.objects[child]):
                found.add(child)
                waiting.append(child)
    return found


def _sharing_memory(encoder: Encoder) -> set[int]:
    """The nodes of the tensors whose memory another tensor or a gradient has too."""
    numbers = encoder.by_codec.get("tensor", [])
    found = [encoder.objects[number] for number in numbers]
    starts = [each.untyped_storage().data_ptr() for each in (*found, *memory.plain_gradients(found))]
    users = Counter(starts)
    return {number for number, start in zip(numbers, starts, strict=False) if users[start] > 1}
