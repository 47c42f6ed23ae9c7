"""Everything that one rank takes with it, apart from its place in the loops."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc import data
from torchpass_hpc.comms import intercept
from torchpass_hpc.parallel import zero
from torchpass_hpc.parallel.layouts import Layouts, LayoutState
from torchpass_hpc.parallel.modules import ModuleIndex
from torchpass_hpc.search.exemptions import Exemptions
from torchpass_hpc.search.script_state import ScriptState
from torchpass_hpc.setup import process
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state import module_extras
from torchpass_hpc.state.optimizers import OptimizerTracker, parameters_of
from torchpass_hpc.state.registry import StateRegistry
from torchpass_hpc.state.unchanged import Listing, Sources
from torchpass_hpc.values import digest, dtensor, known_sums, native_rng, rng, tensors

_VARIABLES = "variables"
_VARIABLES_IN_VERSION_3 = "part/variables"


@dataclass
class Registered:
    """What the script's own `state_dict` and `save` functions give, and the random states of that moment."""

    rng_states: rng.RngStates
    trees: dict[str, Any]


def has_variables(snapshot: SnapshotReader) -> bool:
    """Before version 4, only a snapshot of transparent mode had them."""
    return not {_VARIABLES, _VARIABLES_IN_VERSION_3}.isdisjoint(snapshot.names())


class WorkerState:
    """Saves and restores, on the script's thread: the registered parts, all that the search finds from the
    script's variables, and what torch keeps hidden from both."""

    _search: ScriptState
    """There from the end of the set-up."""

    def __init__(self, registry: StateRegistry, optimizers: OptimizerTracker, layouts: Layouts) -> None:
        self._registry, self._optimizers, self._layouts = registry, optimizers, layouts
        self._is_searched = False
        self.restored_sums: dict[tuple[int, int], int] = {}
        """Of the large tensors as the latest restore has left them, by address and size."""
        data.track_loaders()
        native_rng.follow()

    def begin_search(self, search: ScriptState, exemptions: Exemptions) -> None:
        gc.collect()  # Optimizers that the set-up has dropped must not count.
        search.exempt(exemptions)
        search.end_setup([*self._optimizers.alive(), *self._layouts.ddp.alive()])
        self._search, self._is_searched = search, True
        self._registry.note_originals()

    def is_safe(self) -> bool:
        """Called once at each boundary."""
        safe = not self._optimizers.gradients_waiting()
        self._optimizers.end_iteration()
        return self._layouts.settle() and safe

    @contextmanager
    def without_side_effects(
        self, is_audited: bool = False, rng_states: rng.RngStates | None = None
    ) -> Iterator[None]:
        """For calling the script's own code when its peers do not, and when a plain run would not.

        Code that has passed an audit is known to call no collective, which is dear to rule out.
        """
        guard = nullcontext() if is_audited else intercept.forbidden()
        with self._optimizers.ignored(), rng.preserved(rng_states), guard, self._layouts.fsdp.as_sharded():
            yield

    def capture_registry(
        self, is_audited: bool = False, rng_states: rng.RngStates | None = None
    ) -> dict[str, Any]:
        """What is captured after an audit goes only into a snapshot."""
        if self._registry.is_empty():
            return {}
        # torch's get_state_dict steps an optimizer that has no state yet, to give it one.
        stateless = self._optimizers.stateless()
        try:
            with self.without_side_effects(is_audited, rng_states), data.unstarted_loaders_kept():
                return self._registry.capture(self._search.unchanged() if is_audited else None)
        finally:
            self._optimizers.empty(stateless)

    def write(self, writer: SnapshotWriter, registered: Registered) -> None:
        writer.add("generators", registered.rng_states)
        writer.add("process", process.capture())
        writer.live_tensors, extras = self._list_tensors()
        self._registry.write(registered.trees, writer)
        writer.add(_VARIABLES, self._search.capture())
        writer.add("unlisted", extras(writer))
        writer.add("stateless optimizers", self._optimizers.stateless())
        writer.add("layouts", self.capture_layouts())
        writer.flush()

    def tensors_in(self, trees: dict[str, Any]) -> list[Any]:
        """About what a snapshot holds, which is also the variables and the gradients."""
        with self.without_side_effects(is_audited=True):
            variables = self._search.capture()
        gradients = [parameter.grad for parameter in self._survey()[1].values()]
        gathered = [each.weights for each in self._layouts.fsdp.capture_gathered().values()]
        return [
            leaf
            for _, leaf in digest.leaves([trees, variables, gradients, gathered])
            if hasattr(leaf, "nbytes")
        ]

    def live_tensors(self) -> LiveTensors:
        return self._live_tensors(self._survey()[1])

    def trained_weights(self) -> dict[str, torch.Tensor]:
        """This rank's own part of each, in an order that its replicas have too."""
        wanted: list[torch.Tensor]
        if wrappers := self._layouts.ddp.alive():
            wanted = [each for wrapper in wrappers for each in wrapper.parameters() if each.requires_grad]
        else:
            wanted = [each for one in self._optimizers.alive() for each in parameters_of(one)]
        names = {id(each): name.partition(".")[2] or name for name, each in self._survey()[1].items()}
        weights: dict[str, torch.Tensor] = {}
        for number, each in enumerate(wanted):
            name = names.get(id(each), "a weight")
            weights[f"{name} ({number})" if name in weights else name] = tensors.unwrapped(
                dtensor.local(each)
            )
        return weights

    def may_drift(self) -> bool:
        """Whether the last step has let the replicas differ on purpose, as local SGD does."""
        return self._layouts.ddp.may_drift()

    @contextmanager
    def restoring(self, snapshot: SnapshotReader) -> Iterator[None]:
        """Around `restore` and `restore_hidden`, from anywhere in a step."""
        self._layouts.fsdp.reset()
        torch.clear_autocast_cache()  # A block around the step loop keeps casts of the later weights.
        for parameter in self._survey()[1].values():
            parameter.grad = None
        with self._named_as_in(snapshot):
            yield

    def restore(
        self,
        snapshot: SnapshotReader,
        streams: Collection[int] = (),
        around_loading: AbstractContextManager[None] | None = None,
    ) -> None:
        """The registered parts first, so that the search has the last word."""
        ignored = [_VARIABLES] if self._variables_section(snapshot) == _VARIABLES_IN_VERSION_3 else []
        with known_sums.remembering():
            with around_loading or nullcontext():
                incomplete = self._registry.restore_all(snapshot, self.live_tensors(), ignored)
            self.restore_variables(snapshot, streams)
            self._registry.check(incomplete)

    def restore_variables(self, snapshot: SnapshotReader, streams: Collection[int] = ()) -> None:
        with known_sums.remembering():
            if section := self._variables_section(snapshot):
                self._search.restore(snapshot.load(section, self.live_tensors()), streams)
            self.restored_sums = known_sums.by_address()

    def restore_hidden(self, snapshot: SnapshotReader) -> None:
        self._optimizers.empty(snapshot.load("stateless optimizers"))
        self._layouts.restore(snapshot.load("layouts"))
        module_extras.restore(snapshot.load("unlisted"), *self._survey())
        self._search.finish_restore()

    def restore_weights(self, snapshot: SnapshotReader) -> None:
        """Should the prologue of an epoch save or evaluate the model, let it at least be the trained one."""
        with self.without_side_effects(), self._named_as_in(snapshot):
            self._registry.restore_what_fits(snapshot, self.live_tensors())
            if section := self._variables_section(snapshot):
                self._search.restore_weights(snapshot.load(section))

    def capture_layouts(self) -> LayoutState:
        return self._layouts.capture({id(each) for each in self._members(object).values()})

    def _variables_section(self, snapshot: SnapshotReader) -> str | None:
        names = [_VARIABLES] if _VARIABLES in self._registry else [_VARIABLES, _VARIABLES_IN_VERSION_3]
        return next((name for name in names if name in snapshot.names()), None)

    @contextmanager
    def _named_as_in(self, snapshot: SnapshotReader) -> Iterator[None]:
        """A snapshot without variables names no tensor after a model that only the search knows."""
        self._is_searched = self._variables_section(snapshot) is not None
        try:
            yield
        finally:
            self._is_searched = True

    def _members(self, kind: type[Any]) -> dict[str, Any]:
        """The objects of one type, registered or found, under names that are the same in a replacement."""
        found = (
            each for each in (self._search.members() if self._is_searched else ()) if isinstance(each, kind)
        )
        prefix = f"<{_VARIABLES}>" if _VARIABLES in self._registry else _VARIABLES
        return self._registry.members(kind) | {f"{prefix}/{n}": each for n, each in enumerate(found)}

    def has_pipelines(self) -> bool:
        return self._layouts.has_pipelines()

    def modules(self) -> dict[str, torch.nn.Module]:
        wrappers = {f"ddp/{number}": each for number, each in enumerate(self._layouts.ddp.alive())}
        return {**self._members(torch.nn.Module), **wrappers}

    def _named_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        made = {f"optimizer/{number}": each for number, each in self._optimizers.from_setup().items()}
        named = {**self._members(torch.optim.Optimizer), **made}
        shards = [zero.local_optimizer(each) for each in named.values()]
        names = {id(each): name for name, each in named.items() if each not in shards}
        return {name: named[name] for name in names.values()}

    def _list_tensors(self) -> tuple[LiveTensors, Callable[[SnapshotWriter], object]]:
        """For a snapshot. The second gives the `ModuleExtras`, once the writer has all else."""
        if unchanged := self._search.unchanged():
            optimizers, under_ddp = self._named_optimizers(), self._layouts.ddp.replicas()
            sources = Sources(self.modules(), optimizers, self._members(torch.Tensor), under_ddp)
            listing = unchanged.derived.get(Listing)
            if not listing or (listing.is_usable and not listing.is_still_of(sources)):
                listing = unchanged.derived[Listing] = Listing(sources, *self._survey(), unchanged)
            if listing.is_usable:
                live_tensors, extras = listing.read(sources, unchanged.known)
                return live_tensors, lambda _: extras
        index, parameters = self._survey()
        return self._live_tensors(parameters), lambda writer: module_extras.capture(
            index, parameters, writer.addresses()
        )

    def _live_tensors(self, parameters: dict[str, torch.Tensor]) -> LiveTensors:
        return LiveTensors(parameters, self._named_optimizers(), self._layouts.ddp.replicas())

    def _survey(self) -> tuple[ModuleIndex, dict[str, torch.Tensor]]:
        """The modules as they are now, and every parameter under the first of its names."""
        with self._layouts.fsdp.as_sharded():
            index = ModuleIndex(self.modules())
        names: dict[int, tuple[str, torch.Tensor]] = {}
        for name, parameter in (*index.parameters.items(), *self._members(torch.Tensor).items()):
            names.setdefault(id(parameter), (name, parameter))
        for name, optimizer in self._named_optimizers().items():
            for number, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in names:
                    names[id(parameter)] = (f"{name}/{number}", parameter)
        return index, {name: parameter for name, parameter in names.values() if parameter.is_leaf}
