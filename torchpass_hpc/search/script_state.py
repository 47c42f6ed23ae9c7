"""All that the script's variables lead to, found by a search, saved and restored."""

import importlib
import pickle
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch

from torchpass_hpc import interrupts, refusal
from torchpass_hpc.garbage import gc_paused
from torchpass_hpc.parallel import fsdp2
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.search import codecs, iterators, undo
from torchpass_hpc.search.autograd_history import AutogradHistoryCheck
from torchpass_hpc.search.codecs.base import made_too_late
from torchpass_hpc.search.codecs.models import is_wrapper
from torchpass_hpc.search.codecs.variables import Roots, Scope
from torchpass_hpc.search.exemptions import Exemptions
from torchpass_hpc.search.graph import background, comparison, memory, naming, packing
from torchpass_hpc.search.graph.chunks import Chunks
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder, Purpose
from torchpass_hpc.search.graph.hooks import GlobalHooks
from torchpass_hpc.search.graph.nodes import VERSION, Graph, Node
from torchpass_hpc.search.graph.setup_objects import SetupObjects
from torchpass_hpc.search.graph.unchanged import Changed, UnchangedPart
from torchpass_hpc.search.incremental import IncrementalWalks
from torchpass_hpc.search.libraries.native_memory import NativeMemory
from torchpass_hpc.search.libraries.variables import LibraryVariables
from torchpass_hpc.search.output_settings import OutputSettings
from torchpass_hpc.search.process_settings import ProcessSettings
from torchpass_hpc.snapshot.known import KnownTensors, TensorList
from torchpass_hpc.state.unchanged import Unchanged
from torchpass_hpc.values import known_sums, native_rng, rng_imports
from torchpass_hpc.values.torch_internals import LAYERS, PARAMETERS, comm_hook_states
from torchpass_hpc.writes import monitors

Tree = dict[str, Any]

_IRREPLACEABLE = ("own", "mixed", "buffer", "file")


class ScriptState:
    """The search for state, in all modes. It runs on the script's thread, and checks its own restores."""

    def __init__(
        self,
        find_roots: Callable[[], Roots],
        put_back: Callable[[Roots], None] = lambda _: None,
        refuse: Callable[[str], None] = lambda _: None,
        started_in: str = "",
        stop: Callable[[str], None] | None = None,
    ) -> None:
        """`put_back` gets the roots after a restore. `refuse` hears of what shows only in a later step."""
        self.obstacle = ""
        """Why the latest graph failed."""
        self.irreplaceable: list[Any] = []
        """What `small_values` last found that was made after the set-up, and cannot be built."""
        self._find_roots = find_roots
        self._put_back = put_back
        self._stop = stop or refuse
        self._autograd = AutogradHistoryCheck(refuse)
        self._setup = SetupObjects()
        self._libraries = LibraryVariables(self._setup)
        self._walks = IncrementalWalks(self._setup)
        self._epoch_walks = IncrementalWalks(self._setup)
        self._unreferenced: list[Any] = []
        self._unsaved_from_setup: list[Callable[[], Any]] = []
        self._hooks = GlobalHooks()
        self._settings = ProcessSettings(started_in)
        self._output = OutputSettings()
        self._native = NativeMemory()
        self._tree: Tree | None = None
        self._unchanged: Unchanged | None = None
        self._has_failed = False
        self._members: list[Callable[[], Any]] = []
        self._members_from: object = None
        """The unchanged part, and all else that has decided the members."""
        self._hook_states: list[Any] = []
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._imports: tuple[str, ...] = ()
        self._leftovers: set[int] = set()
        self._from_prologue: set[int] | None = None

    def exempt(self, exemptions: Exemptions) -> None:
        self._setup.exemptions = exemptions

    def end_setup(self, trained: list[Any]) -> None:
        """Ends the set-up. Those of `trained` that no variable leads to are carried all the same."""
        with self._failing_safe():
            self._settings.end_setup()
            self._output = OutputSettings()
            native_rng.end_setup()
            encoder = self._look(Purpose.SETUP)
            if unreferenced := [each for each in trained if id(each) not in encoder.numbers]:
                self._unreferenced = unreferenced
                encoder = self._look(Purpose.SETUP)
            self._setup.fix(encoder.graph, encoder.objects)
            self._unsaved_from_setup = [_reference(each) for each in self._unsaved(encoder)]
            with gc_paused():
                self._libraries.end_setup()
            rng_imports.follow()
            self._note_members(encoder)

    def close(self) -> None:
        """As the process exits, lets go of the script's objects and its libraries'. Any later use fails.

        Threads that never end keep this object alive, and some native libraries report what outlives Python.
        """
        vars(self).clear()

    def begin_loop(self, leftovers: set[int]) -> None:
        """A replacement's prologue will make again all that is there now, apart from the `leftovers`."""
        self._from_prologue, self._leftovers = None, leftovers

    def prepare(self) -> bool:
        """Takes the graph that `capture` gives until `release`. False if there is an `obstacle`."""
        with self._failing_safe():
            if not self._has_failed and (self._review() or self._tree is None):
                self._take()
        return not self.obstacle

    def release(self) -> None:
        self._tree = self._unchanged = None

    def unchanged(self) -> Unchanged | None:
        """From `prepare` until `release`."""
        return self._unchanged if self._tree else None

    def capture(self) -> Tree:
        if self._tree is None:
            self.prepare()
        return self._tree or {}

    def is_from_setup(self, thing: object) -> bool:
        return id(thing) in self._setup.numbers

    def scopes(self) -> list[Scope]:
        """The script's running functions and its modules."""
        return [each for each in self._find_roots().values() if type(each) is Scope]

    def members(self) -> list[Any]:
        return [*(member for find in self._members if (member := find()) is not None), *self._hook_states]

    def restore(self, tree: Tree, streams: Collection[int] = ()) -> None:
        """`streams` are the ids of sources that are in their place already, and must be left as they are."""
        if self._has_failed:
            raise Refusal(self.obstacle)
        for name in rng_imports.so_far():
            if name not in tree.get("imports", [name]):
                raise Refusal(f"it has imported {name} since, which draws random numbers only the first time")
        self._imports = tree.get("imports", ())
        graph = self._unpack(tree)
        expected = comparison.checksums(graph)
        self._setup.large_objects.review()
        # Finding a loader's place may have run some of the script.
        if self._apply(graph, tree, untouched=streams):
            self._apply(graph, tree, is_again=True, untouched={*streams, *iterators.reloaded_streams()})
        encoder = self._look(Purpose.CHECK)
        self._note_members(encoder)
        self._from_prologue = None
        passed_over = {encoder.numbers.get(each) for each in (*streams, *iterators.reloaded_streams())}
        found = comparison.first_difference(graph, expected, encoder.graph, passed_over)
        if found and known_sums.forget():  # It may be a sum from before the tensor was restored.
            found = comparison.first_difference(graph, expected, encoder.graph, passed_over)
        if found:
            differs = naming.Unserializable("does not come out as it was saved")
            raise Refusal(naming.explain(graph.nodes, found[0], differs, found[1]))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        self._libraries.review()
        before = self._look_in_step()
        expected, take_back = comparison.checksums(before.graph), undo.prepare(before)
        yield
        take_back()
        found = comparison.first_difference(before.graph, expected, self._look_in_step().graph, ())
        if found := found or comparison.first_changed_pickle(before.graph, before.objects):
            changed = naming.Unserializable(
                "was changed by the extra pass that a pipeline makes after a swap, so results would differ",
                "keep it in a buffer",
            )
            self._stop(naming.explain(before.graph.nodes, found[0], changed, found[1]))

    def finish_restore(self) -> None:
        """Once the data has been replayed, which may import, and all gradients have been given copies.

        Those that lie in a buffer of the script's are linked to it again.
        """
        rng_imports.repeat(self._imports)
        while self._gradients:
            tensor, gradient = self._gradients.pop()
            tensor.grad = gradient

    def small_values(self) -> Tree:
        """The small values, from which a replacement runs a piece of the script again."""
        with self._failing_safe():
            self._review()
            encoder = self._look_at_changes(Purpose.EPOCH, self._epoch_walks)
            self.irreplaceable = [encoder.objects[number] for number in _irreplaceable(encoder)]
            return self._pack(encoder)
        return {}

    def unsaved_since_setup(self) -> list[Any]:
        """What training has made, and a restore would leave in the place of an earlier one."""
        self._review()
        encoder, known = self._look(Purpose.EPOCH), {id(find()) for find in self._unsaved_from_setup}
        unsaved = [each for each in self._unsaved(encoder) if id(each) not in known]
        return [*(encoder.objects[number] for number in _irreplaceable(encoder)), *unsaved]

    def follow(self, small_values: Tree) -> None:
        self._apply(self._unpack(small_values), small_values, is_lenient=True)
        rng_imports.repeat(small_values.get("imports", ()))

    def restore_weights(self, tree: Tree) -> None:
        decoder = self._decoder(self._unpack(tree), tree, self._roots(), is_lenient=True)
        decoder.shared(memory.Memory).restore_in_place()

    @contextmanager
    def _failing_safe(self) -> Iterator[None]:
        """An error in the search costs the job its protection, and never its training."""
        with interrupts.passed_on():
            try:
                yield
            except Exception as error:
                self._tree, self._has_failed = {}, True
                self.obstacle = (
                    f"the search for its state has failed ({describe(error)}), which is a bug to report"
                )

    def _review(self) -> bool:
        """Whether something that was left out has changed."""
        with gc_paused():
            return self._setup.large_objects.review() | self._libraries.review()

    def _take(self) -> None:
        try:
            encoder = background.when_finished(self._look_for_snapshot)
            self._check_newcomers(encoder)
            self._check_native_state()
        except Refusal as error:
            self._tree, self.obstacle = {}, str(error)
            return
        self._unchanged = None
        if part := encoder.part:
            known = KnownTensors(part.tensors(encoder.objects), part.forms)
            self._unchanged = Unchanged(part.kept, known, part.derived)
            encoder.graph.payloads = payloads = TensorList(encoder.graph.payloads)
            payloads.known = known
        self._tree, self.obstacle = self._pack(encoder), ""
        self._setup.note_seen(encoder.numbers)
        self._autograd.watch(encoder)
        _flush_outputs(encoder)

    def _roots(self) -> Roots:
        roots = self._find_roots()
        roots["strays"], roots["switches"] = self._unreferenced, tuple(self._settings.changes().items())
        roots["global hooks"] = self._hooks.read()
        if running := monitors.capture():
            roots["monitors"] = running
        self._libraries.add_to(roots)
        return roots

    def _look_in_step(self) -> Encoder:
        """A forward pass may leave gathered parameters in the place of FSDP's shards."""
        self._setup.large_objects.review()
        models = (each for each in self.members() if isinstance(each, torch.nn.Module))
        tables = {
            id(getattr(layer, PARAMETERS))
            for model in models
            if any(map(fsdp2.is_sharded, model.modules()))
            for layer in model.modules()
        }
        return self._look(Purpose.CHECK, lambda each: id(each) in tables)

    def _look(self, purpose: Purpose, is_passed_over: Callable[[Any], bool] | None = None) -> Encoder:
        with gc_paused():
            return self._encode(purpose, self._roots(), (), is_passed_over)

    def _look_for_snapshot(self) -> Encoder:
        return self._look_at_changes(Purpose.SNAPSHOT, self._walks)

    def _look_at_changes(self, purpose: Purpose, walks: IncrementalWalks) -> Encoder:
        def encode(part: UnchangedPart | None, chunks: Chunks) -> Encoder:
            encoder = Encoder(self._setup, purpose, codecs.codec_of)
            encoder.chunks = chunks
            if part:
                encoder.take_over(part)
            _walk(encoder, roots, ())
            if purpose is Purpose.SNAPSHOT:
                self._note_members(encoder)
            return encoder

        with gc_paused():
            roots = self._roots()
            return walks.walk(encode)

    def _encode(
        self,
        purpose: Purpose,
        roots: Roots,
        others: Iterable[Any],
        is_passed_over: Callable[[Any], bool] | None = None,
    ) -> Encoder:
        encoder = Encoder(self._setup, purpose, codecs.codec_of)
        encoder.is_passed_over = is_passed_over
        _walk(encoder, roots, others)
        return encoder

    def _decoder(self, graph: Graph, tree: Tree, roots: Roots, is_lenient: bool) -> Decoder:
        decoder = Decoder(graph, self._setup, codecs.NAMED, is_lenient)
        decoder.pair(tree["outline"], lambda others: self._encode(Purpose.PAIRING, roots, others))
        return decoder

    def _pack(self, encoder: Encoder) -> Tree:
        skeleton, libraries = self._setup.packed_skeleton, self._libraries.addresses()
        beside = {"imports": rng_imports.so_far(), "output": self._output.changes()}
        graph, part = encoder.graph, encoder.part
        blocks = graph.blocks[len(part.blocks) :] if part else graph.blocks
        latest = packing.pack_nodes(graph, encoder.objects, encoder.described, blocks)
        # A replacement saves an epoch's values again, so they must not point into a snapshot's memory.
        wrap = bytes if encoder.purpose is Purpose.EPOCH else pickle.PickleBuffer
        packed = packing.pack(graph, [part.packed] if part else [], latest, wrap)
        return dict(packed, outline=skeleton, libraries=libraries, **beside)

    def _unpack(self, tree: Tree) -> Graph:
        if tree.get("version") not in range(1, VERSION + 1):
            raise Refusal("they were saved by another version of torchpass; install one on all nodes")
        graph = packing.unpack(tree)
        left = refusal.names_to_leave()  # A job that resumes another may leave more than that did.
        for node in graph.nodes:
            for name in left.intersection(node.attributes):
                del node.attributes[name]
            if node.codec == "module":
                with suppress(ImportError):  # One that was loaded by its path.
                    importlib.import_module(node.data)
        return graph

    def _apply(
        self,
        graph: Graph,
        tree: Tree,
        is_lenient: bool = False,
        is_again: bool = False,
        untouched: Collection[int] = (),
    ) -> bool:
        self._walks.forget()
        self._epoch_walks.forget()
        if "libraries" in tree:
            self._libraries.follow(tree["libraries"], takes_back_others=not is_lenient)
        roots = self._roots()
        decoder = self._decoder(graph, tree, roots, is_lenient)
        decoder.keeps_tensors, decoder.untouched = is_again, set(untouched)
        has_run_script = decoder.apply()
        self._put_back(roots)
        self._libraries.put_back(roots)
        self._hooks.write(roots["global hooks"])
        self._settings.apply(dict(roots["switches"]))
        if "output" in tree:
            self._output.apply(tree["output"])
        if not is_lenient:
            monitors.restore(roots.get("monitors", ()))
        self._gradients = decoder.gradients
        return has_run_script

    def _unsaved(self, encoder: Encoder) -> list[Any]:
        """The walk also lists as left what it describes last, such as a large number or a hook's handle."""
        nodes, listed = encoder.graph.nodes, encoder.by_codec.get("left", ())
        left = (encoder.objects[number] for number in listed if nodes[number].codec in ("left", "own"))
        return [each for each in left if not self._setup.exemptions.is_saved_elsewhere(each)]

    def _check_newcomers(self, encoder: Encoder) -> None:
        """A move would find these too, but the user should hear of them at once."""
        graph, late = encoder.graph, _irreplaceable(encoder)
        if self._from_prologue is None:
            self._from_prologue = {id(encoder.objects[each]) for each in late} - self._leftovers
        for number in late:
            node = graph.nodes[number]
            if id(encoder.objects[number]) not in self._from_prologue:
                encoder.refuse_unless_idle(number, made_too_late(node.kind))
                graph.nodes[number] = Node("left", node.kind)

    def _check_native_state(self) -> None:
        if draw := native_rng.unreadable_draw():
            raise Refusal(draw)
        for library in self._native.changing():
            if library not in refusal.names_to_leave():
                raise Refusal(
                    f"the static variables of {library} change, and a new process would lack them; keep that "
                    "state in a tensor or an array; or, if it has no bearing on the training, set "
                    f"{refusal.LEAVE_VARIABLE}={library}"
                )

    def _note_members(self, encoder: Encoder) -> None:
        """In an order that another process has too: the set-up's first."""
        code = (number for codec in ("own", "named", "method") for number in encoder.by_codec.get(codec, ()))
        self._native.watch(encoder.objects[number] for number in code)
        part, objects = encoder.part, encoder.objects
        models = [objects[number] for number in encoder.by_codec.get("model", ())]
        others = (
            objects[number] for codec in ("object", "tensor") for number in encoder.by_codec.get(codec, ())
        )
        tables = (vars(model)[table] for model in models for table in (LAYERS, PARAMETERS))
        groups = (models, filter(_is_trained, others), *(table.values() for table in tables))
        sources = part and (part, [list(map(id, each)) for each in groups])
        if not sources or sources != self._members_from or any(find() is None for find in self._members):
            self._members = list(map(weakref.ref, self._find_members(encoder, encoder.all_of("model"))))
            self._members_from = sources
        models += (objects[number] for number in (part.wrappers if part else ()))
        self._hook_states = [state for model in models for state in comm_hook_states(model)]

    def _find_members(self, encoder: Encoder, models: list[Any]) -> list[Any]:
        inner = {id(each) for model in models for each in vars(model)[LAYERS].values()}
        owned = {id(each) for model in models for each in vars(model)[PARAMETERS].values()}
        groups = [
            [each for each in models if id(each) not in inner],
            list(filter(_is_trained, encoder.all_of("object"))),
            [each for each in encoder.all_of("tensor") if id(each) not in owned and _is_trained(each)],
        ]
        numbers = self._setup.numbers
        # Later ones go in the order in which a whole walk meets them.
        if encoder.part and any(sum(numbers.get(id(each), -1) < 0 for each in one) > 1 for one in groups):
            raise Changed
        return sorted(chain(*groups), key=lambda each: numbers.get(id(each), -1) % (1 << 30))


def _is_trained(thing: Any) -> bool:
    if isinstance(thing, torch.Tensor):
        return thing.requires_grad and thing.is_leaf
    return isinstance(thing, torch.optim.Optimizer)


def _walk(encoder: Encoder, roots: Roots, others: Iterable[Any]) -> None:
    encoder.add([roots])
    encoder.add(others)
    encoder.add(memory.shared_gradients(encoder))
    memory.lay_out(encoder)
    encoder.finish()


def _irreplaceable(encoder: Encoder) -> list[int]:
    graph = encoder.graph
    numbers = [number for codec in _IRREPLACEABLE for number in encoder.by_codec.get(codec, ())]
    numbers += [each for each in encoder.by_codec.get("model", ()) if is_wrapper(type(encoder.objects[each]))]
    late = (each for each in numbers if each not in graph.from_setup)
    return [each for each in late if not graph.nodes[each].recipe and graph.nodes[each].data != "closed"]


def _reference(thing: Any) -> Callable[[], Any]:
    return weakref.ref(thing) if type(thing).__weakrefoffset__ else lambda: thing


def _flush_outputs(encoder: Encoder) -> None:
    """The write guard flushes files too, but it may not have been built."""
    for number in encoder.by_codec.get("file", ()):
        with suppress(Exception):
            encoder.objects[number].flush()
