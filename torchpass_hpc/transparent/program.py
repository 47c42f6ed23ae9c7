"""All that the script's variables lead to, found by a search, saved and restored."""

import importlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from torchpass_hpc.garbage import uncollected
from torchpass_hpc.parallel import fsdp2
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.state import drawing_imports
from torchpass_hpc.transparent import readings
from torchpass_hpc.transparent.graph import background, comparison, forms, memory, naming, undo
from torchpass_hpc.transparent.graph.anchors import Anchors
from torchpass_hpc.transparent.graph.decoding import Decoder
from torchpass_hpc.transparent.graph.encoding import Encoder, Purpose
from torchpass_hpc.transparent.graph.exemptions import Exemptions
from torchpass_hpc.transparent.graph.forms.base import made_too_late
from torchpass_hpc.transparent.graph.forms.frames import Roots
from torchpass_hpc.transparent.graph.forms.models import is_wrapper
from torchpass_hpc.transparent.graph.histories import Histories
from torchpass_hpc.transparent.graph.hooks import GlobalHooks
from torchpass_hpc.transparent.graph.nodes import VERSION, Node, Picture
from torchpass_hpc.transparent.installed import Libraries
from torchpass_hpc.transparent.switches import Switches
from torchpass_hpc.writes import monitors

Tree = dict[str, Any]

_IRREPLACEABLE = ("own", "mixed", "buffer", "file")


class Program:
    """The search for state, in all modes. It runs on the script's thread, and checks its own restores."""

    def __init__(
        self,
        find_roots: Callable[[], Roots],
        put_back: Callable[[Roots], None] = lambda _: None,
        refuse: Callable[[str], None] = lambda _: None,
        started_in: str = "",
    ) -> None:
        """`put_back` gets the roots after a restore. `refuse` hears of what shows only in a later step."""
        self.obstacle = ""
        """Why the latest picture failed."""
        self.irreplaceable: list[Any] = []
        """The objects in the latest sketch that were made after the set-up, and cannot be built."""
        self._find_roots = find_roots
        self._put_back = put_back
        self._refuse = refuse
        self._histories = Histories(refuse)
        self._anchors = Anchors()
        self._libraries = Libraries(self._anchors)
        self._strays: list[Any] = []
        self._hooks = GlobalHooks()
        self._switches = Switches(started_in)
        self._tree: Tree | None = None
        self._members: list[Callable[[], Any]] = []
        self._hook_states: list[Any] = []
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._leftovers: set[int] = set()
        self._from_head: set[int] | None = None

    def exempt(self, exemptions: Exemptions) -> None:
        self._anchors.exemptions = exemptions

    def anchor(self, trainers: list[Any]) -> None:
        """Ends the set-up. Those of `trainers` that no variable leads to are carried all the same."""
        self._switches.end_setup()
        encoder = self._look(Purpose.SETUP)
        if strays := [each for each in trainers if id(each) not in encoder.numbers]:
            self._strays = strays
            encoder = self._look(Purpose.SETUP)
        self._anchors.fix(encoder.picture, encoder.objects)
        with uncollected():
            self._libraries.end_setup()
        drawing_imports.follow()
        self._note_members(encoder)

    def begin_loop(self, leftovers: set[int]) -> None:
        """But for those, what is there now the head has made, and a replacement's head will make again."""
        self._from_head, self._leftovers = None, leftovers

    def prepare(self) -> bool:
        """Takes the picture that `capture` gives until `release`. False if there is an `obstacle`."""
        if self._review() or self._tree is None:
            self._take()
        return not self.obstacle

    def release(self) -> None:
        self._tree = None

    def capture(self) -> Tree:
        if self._tree is None:
            self._review()
            self._take()
        return self._tree or {}

    def members(self) -> list[Any]:
        return [*(member for find in self._members if (member := find()) is not None), *self._hook_states]

    def restore(self, tree: Tree, streams: Collection[int] = ()) -> None:
        """`streams` are the ids of sources that are in their place already, and must be left as they are."""
        for name in drawing_imports.so_far():
            if name not in tree.get("imports", [name]):
                raise Refusal(f"it has imported {name} since, which draws random numbers only the first time")
        drawing_imports.repeat(tree.get("imports", ()))
        picture = self._unpack(tree)
        expected = comparison.checksums(picture)
        self._anchors.constants.review()
        if self._apply(
            picture, tree, untouched=streams
        ):  # Finding a loader's place has run some of the script.
            self._apply(picture, tree, is_again=True, untouched={*streams, *readings.reloaded_streams()})
        encoder = self._look(Purpose.CHECK)
        self._note_members(encoder)
        self._from_head = None
        passed_over = {encoder.numbers.get(each) for each in (*streams, *readings.reloaded_streams())}
        if found := comparison.first_difference(picture, expected, encoder.picture, passed_over):
            differs = naming.Obstacle("does not come out as it was saved")
            raise Refusal(naming.explain(picture.nodes, found[0], differs, found[1]))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        self._libraries.review()
        before = self._look_in_step()
        expected, take_back = comparison.checksums(before.picture), undo.prepare(before)
        yield
        take_back()
        found = comparison.first_difference(before.picture, expected, self._look_in_step().picture, ())
        if found := found or comparison.first_changed_pickle(before.picture, before.objects):
            changed = naming.Obstacle(
                "was changed by the extra pass that a pipeline makes after a swap, so results now differ",
                "keep it in a buffer",
            )
            self._refuse(naming.explain(before.picture.nodes, found[0], changed, found[1]))

    def relink_gradients(self) -> None:
        """Those that lie in a buffer of the script's, after all gradients have been given copies."""
        while self._gradients:
            tensor, gradient = self._gradients.pop()
            tensor.grad = gradient

    def sketch(self) -> Tree:
        """The small values, from which a replacement runs a piece of the script again."""
        self._review()
        encoder = self._look(Purpose.EPOCH)
        self.irreplaceable = [encoder.objects[number] for number in _irreplaceable(encoder)]
        return self._pack(encoder)

    def follow(self, sketch: Tree) -> None:
        drawing_imports.repeat(sketch.get("imports", ()))
        self._apply(self._unpack(sketch), sketch, is_lenient=True)

    def restore_weights(self, tree: Tree) -> None:
        decoder = self._decoder(self._unpack(tree), tree, self._roots(), is_lenient=True)
        decoder.shared(memory.Memory).restore_in_place()

    def _review(self) -> bool:
        """Whether something that was left out has changed."""
        with uncollected():
            return self._anchors.constants.review() | self._libraries.review()

    def _take(self) -> None:
        try:
            encoder = background.when_finished(lambda: self._look(Purpose.SNAPSHOT))
            self._check_newcomers(encoder)
        except Refusal as refusal:
            self._tree, self.obstacle = {}, str(refusal)
            return
        self._tree, self.obstacle = self._pack(encoder), ""
        self._anchors.note_seen(encoder.numbers)
        self._note_members(encoder)
        self._histories.watch(encoder)
        _flush_outputs(encoder)

    def _roots(self) -> Roots:
        roots = self._find_roots()
        roots["strays"], roots["switches"] = self._strays, tuple(self._switches.changes().items())
        roots["global hooks"] = self._hooks.read()
        if running := monitors.capture():
            roots["monitors"] = running
        self._libraries.add_to(roots)
        return roots

    def _look_in_step(self) -> Encoder:
        """A forward pass may leave gathered parameters in the place of FSDP's shards."""
        self._anchors.constants.review()
        models = (each for each in self.members() if isinstance(each, torch.nn.Module))
        tables = {
            id(layer._parameters)
            for model in models
            if any(map(fsdp2.is_sharded, model.modules()))
            for layer in model.modules()
        }
        return self._look(Purpose.CHECK, lambda each: id(each) in tables)

    def _look(self, purpose: Purpose, is_passed_over: Callable[[Any], bool] | None = None) -> Encoder:
        with uncollected():
            return self._encode(purpose, self._roots(), (), is_passed_over)

    def _encode(
        self,
        purpose: Purpose,
        roots: Roots,
        others: Iterable[Any],
        is_passed_over: Callable[[Any], bool] | None = None,
    ) -> Encoder:
        encoder = Encoder(self._anchors, purpose, forms.form_of)
        encoder.is_passed_over = is_passed_over
        encoder.add([roots])
        encoder.add(others)
        encoder.add(memory.shared_gradients(encoder))
        memory.lay_out(encoder)
        encoder.finish()
        return encoder

    def _decoder(self, picture: Picture, tree: Tree, roots: Roots, is_lenient: bool) -> Decoder:
        decoder = Decoder(picture, self._anchors, forms.NAMED, is_lenient)
        decoder.pair(tree["outline"], lambda others: self._encode(Purpose.PAIRING, roots, others))
        return decoder

    def _pack(self, encoder: Encoder) -> Tree:
        outline, libraries = self._anchors.packed_outline, self._libraries.addresses()
        return dict(
            encoder.picture.pack(), outline=outline, libraries=libraries, imports=drawing_imports.so_far()
        )

    def _unpack(self, tree: Tree) -> Picture:
        if tree.get("version") not in (1, VERSION):
            raise Refusal("they were saved by another version of torchpass; install one on all nodes")
        picture = Picture.unpack(tree)
        left = naming.names_to_leave()  # A job that resumes another may leave more than that did.
        for node in picture.nodes:
            for name in left.intersection(node.attributes):
                del node.attributes[name]
            if node.form == "module":
                with suppress(ImportError):  # One that was loaded by its path.
                    importlib.import_module(node.data)
        return picture

    def _apply(
        self,
        picture: Picture,
        tree: Tree,
        is_lenient: bool = False,
        is_again: bool = False,
        untouched: Collection[int] = (),
    ) -> bool:
        if "libraries" in tree:
            self._libraries.follow(tree["libraries"], takes_back_others=not is_lenient)
        roots = self._roots()
        decoder = self._decoder(picture, tree, roots, is_lenient)
        decoder.keeps_tensors, decoder.untouched = is_again, set(untouched)
        has_run_script = decoder.apply()
        self._put_back(roots)
        self._libraries.put_back(roots)
        self._hooks.write(roots["global hooks"])
        self._switches.apply(dict(roots["switches"]))
        if not is_lenient:
            monitors.restore(roots.get("monitors", ()))
        self._gradients = decoder.gradients
        return has_run_script

    def _check_newcomers(self, encoder: Encoder) -> None:
        """A move would find these too, but the user should hear of them at once."""
        picture, late = encoder.picture, _irreplaceable(encoder)
        if self._from_head is None:
            self._from_head = {id(encoder.objects[each]) for each in late} - self._leftovers
        for number in late:
            node = picture.nodes[number]
            if id(encoder.objects[number]) not in self._from_head:
                encoder.refuse_unless_idle(number, made_too_late(node.kind))
                picture.nodes[number] = Node("left", node.kind)

    def _note_members(self, encoder: Encoder) -> None:
        """In an order that another process has too: the set-up's first."""
        models = [encoder.objects[number] for number in encoder.by_form.get("model", ())]
        inner = {id(each) for model in models for each in vars(model)["_modules"].values()}
        owned = {id(each) for model in models for each in vars(model)["_parameters"].values()}
        plain = (encoder.objects[number] for number in encoder.by_form.get("object", ()))
        tensors = (encoder.objects[number] for number in encoder.by_form.get("tensor", ()))
        members = [
            *(each for each in models if id(each) not in inner),
            *(each for each in plain if isinstance(each, torch.optim.Optimizer)),
            *(each for each in tensors if each.requires_grad and each.is_leaf and id(each) not in owned),
        ]
        members.sort(key=lambda each: self._anchors.numbers.get(id(each), -1) % (1 << 30))
        hook_states = [state for model in models for _, state in vars(model).get("_comm_hooks", ())]
        self._members, self._hook_states = list(map(weakref.ref, members)), hook_states


def _irreplaceable(encoder: Encoder) -> list[int]:
    picture = encoder.picture
    numbers = [number for form in _IRREPLACEABLE for number in encoder.by_form.get(form, ())]
    numbers += [each for each in encoder.by_form.get("model", ()) if is_wrapper(type(encoder.objects[each]))]
    late = (each for each in numbers if each not in picture.anchors)
    return [each for each in late if not picture.nodes[each].recipe and picture.nodes[each].data != "closed"]


def _flush_outputs(encoder: Encoder) -> None:
    """The write guard flushes files too, but it may not have been built."""
    for number in encoder.by_form.get("file", ()):
        with suppress(Exception):
            encoder.objects[number].flush()
