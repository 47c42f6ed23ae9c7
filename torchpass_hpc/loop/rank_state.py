"""Everything that one rank takes with it, apart from its place in the loops."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc.comms import intercept
from torchpass_hpc.loop import data
from torchpass_hpc.parallel import dtensor, zero
from torchpass_hpc.parallel.layouts import Layouts, LayoutState
from torchpass_hpc.parallel.modules import Census
from torchpass_hpc.setup import process
from torchpass_hpc.state import digest, generators, unlisted
from torchpass_hpc.state.parts import Parts
from torchpass_hpc.state.reader import Reader
from torchpass_hpc.state.residents import Residents
from torchpass_hpc.state.trainers import Trainers, parameters_of
from torchpass_hpc.state.writer import Writer
from torchpass_hpc.transparent.graph.exemptions import Exemptions
from torchpass_hpc.transparent.program import Program

_VARIABLES = "variables"
_VARIABLES_IN_VERSION_3 = "part/variables"


@dataclass
class Registered:
    """What the script's own `state_dict` and `save` functions give, and the random states of that moment."""

    generators: generators.GeneratorStates
    trees: dict[str, Any]


def has_variables(snapshot: Reader) -> bool:
    """Before version 4, only a snapshot of transparent mode had them."""
    return not {_VARIABLES, _VARIABLES_IN_VERSION_3}.isdisjoint(snapshot.names())


class RankState:
    """Saves and restores, on the script's thread: the registered parts, all that the search finds from the
    script's variables, and what torch keeps hidden from both."""

    search: Program
    """There from the end of the set-up."""

    def __init__(
        self,
        on_new_optimizer: Callable[[], None],
        on_obstacle: Callable[[str], None],
        wait_for_snapshot: Callable[[], None],
        unrecorded: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.parts = Parts()
        self.trainers = Trainers(on_new_optimizer)
        self.layouts = Layouts(on_obstacle, wait_for_snapshot, self._without_trace)
        self._unrecorded = unrecorded
        self._is_searched = False
        data.track_loaders()

    def end_setup(self) -> None:
        self.trainers.optimizers.end_setup()
        self.layouts.ddp.end_setup()

    def begin_search(self, search: Program, exemptions: Exemptions) -> None:
        gc.collect()  # Optimizers that the set-up has dropped must not count.
        search.exempt(exemptions)
        search.anchor([*self.trainers.optimizers.alive(), *self.layouts.ddp.instances.alive()])
        self.search, self._is_searched = search, True
        self.parts.note_originals()

    def is_safe(self) -> bool:
        """Called once at each boundary."""
        safe = not self.trainers.gradients_waiting()
        self.trainers.end_turn()
        return self.layouts.settle() and safe

    @contextmanager
    def unobtrusively(self, is_vetted: bool = False) -> Iterator[None]:
        """For calling the script's own code when its peers do not, and when a plain run would not.

        Code that has passed an audit is known to call no collective, which is dear to rule out.
        """
        guard = nullcontext() if is_vetted else intercept.forbidden()
        with self.trainers.ignored(), generators.preserved(), guard, self.layouts.fsdp.as_sharded():
            yield

    def capture_parts(self, is_vetted: bool = False) -> dict[str, Any]:
        # torch's get_state_dict steps an optimizer that has no state yet, to give it one.
        stateless = self.trainers.stateless()
        try:
            with self.unobtrusively(is_vetted), data.unstarted_loaders_kept():
                return self.parts.capture()
        finally:
            self.trainers.empty(stateless)

    def write(self, writer: Writer, registered: Registered) -> None:
        writer.add("generators", registered.generators)
        writer.add("process", process.capture())
        census, parameters = self._survey()
        writer.residents = self._residents(parameters)
        self.parts.write(registered.trees, writer)
        writer.add(_VARIABLES, self.search.capture())
        writer.add("unlisted", unlisted.capture(census, parameters, writer.addresses))
        writer.add("stateless optimizers", self.trainers.stateless())
        writer.add("layouts", self.capture_layouts())
        writer.flush()

    def tensors_in(self, trees: dict[str, Any]) -> list[Any]:
        """About what a snapshot holds, which is also the variables and the gradients."""
        with self.unobtrusively(is_vetted=True):
            variables = self.search.capture()
        gradients = [parameter.grad for parameter in self._survey()[1].values()]
        gathered = [each.weights for each in self.layouts.fsdp.capture_gathered().values()]
        return [
            leaf
            for _, leaf in digest.leaves([trees, variables, gradients, gathered])
            if hasattr(leaf, "nbytes")
        ]

    def residents(self) -> Residents:
        return self._residents(self._survey()[1])

    def trained_weights(self) -> dict[str, torch.Tensor]:
        """This rank's own part of each, in an order that its replicas have too."""
        wanted: list[torch.Tensor]
        if wrappers := self.layouts.ddp.instances.alive():
            wanted = [each for wrapper in wrappers for each in wrapper.parameters() if each.requires_grad]
        else:
            wanted = [each for one in self.trainers.optimizers.alive() for each in parameters_of(one)]
        names = {id(each): name.partition(".")[2] or name for name, each in self._survey()[1].items()}
        weights: dict[str, torch.Tensor] = {}
        for number, each in enumerate(wanted):
            name = names.get(id(each), "a weight")
            weights[f"{name} ({number})" if name in weights else name] = dtensor.local(each)
        return weights

    def may_drift(self) -> bool:
        """Whether the last step has let the replicas differ on purpose, as local SGD does."""
        return not all(map(_keeps_replicas_equal, self.layouts.ddp.instances.alive()))

    @contextmanager
    def restoring(self, snapshot: Reader) -> Iterator[None]:
        """Around `restore` and `restore_hidden`, from anywhere in a step."""
        self.layouts.fsdp.reset()
        for parameter in self._survey()[1].values():
            parameter.grad = None
        with self._named_as_in(snapshot):
            yield

    def restore(
        self,
        snapshot: Reader,
        streams: Collection[int] = (),
        around_loading: AbstractContextManager[None] | None = None,
    ) -> None:
        """The registered parts first, so that the search has the last word."""
        ignored = [_VARIABLES] if self._variables_section(snapshot) == _VARIABLES_IN_VERSION_3 else []
        with around_loading or nullcontext():
            incomplete = self.parts.restore_all(snapshot, self.residents(), ignored)
        self.restore_variables(snapshot, streams)
        self.parts.check(incomplete)

    def restore_variables(self, snapshot: Reader, streams: Collection[int] = ()) -> None:
        if section := self._variables_section(snapshot):
            self.search.restore(snapshot.load(section, self.residents()), streams)

    def restore_hidden(self, snapshot: Reader) -> None:
        self.trainers.empty(snapshot.load("stateless optimizers"))
        self.layouts.restore(snapshot.load("layouts"))
        unlisted.restore(snapshot.load("unlisted"), *self._survey())
        self.search.relink_gradients()

    def restore_weights(self, snapshot: Reader) -> None:
        """Should the head of an epoch save or evaluate the model, let it at least be the trained one."""
        with self.unobtrusively(), self._named_as_in(snapshot):
            self.parts.restore_what_fits(snapshot, self.residents())
            if section := self._variables_section(snapshot):
                self.search.restore_weights(snapshot.load(section))

    def capture_layouts(self) -> LayoutState:
        return self.layouts.capture({id(each) for each in self._members(object).values()})

    def _variables_section(self, snapshot: Reader) -> str | None:
        names = [_VARIABLES] if _VARIABLES in self.parts else [_VARIABLES, _VARIABLES_IN_VERSION_3]
        return next((name for name in names if name in snapshot.names()), None)

    @contextmanager
    def _named_as_in(self, snapshot: Reader) -> Iterator[None]:
        """A snapshot without variables names no tensor after a model that only the search knows."""
        self._is_searched = self._variables_section(snapshot) is not None
        try:
            yield
        finally:
            self._is_searched = True

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        """For a pass through the model that a plain run would not make."""
        with self._unrecorded(), self.search.preserved(), self.parts.preserved(), generators.preserved():
            yield

    def _members(self, kind: type[Any]) -> dict[str, Any]:
        """The objects of one type, registered or found, under names that are the same in a replacement."""
        found = (
            each for each in (self.search.members() if self._is_searched else ()) if isinstance(each, kind)
        )
        prefix = f"<{_VARIABLES}>" if _VARIABLES in self.parts else _VARIABLES
        return self.parts.members(kind) | {f"{prefix}/{n}": each for n, each in enumerate(found)}

    def modules(self) -> dict[str, torch.nn.Module]:
        wrappers = {f"ddp/{number}": each for number, each in enumerate(self.layouts.ddp.instances.alive())}
        return {**self._members(torch.nn.Module), **wrappers}

    def _optimizers(self) -> dict[str, torch.optim.Optimizer]:
        made = {f"optimizer/{number}": each for number, each in self.trainers.optimizers.from_setup().items()}
        named = {**self._members(torch.optim.Optimizer), **made}
        shards = [zero.local_optimizer(each) for each in named.values()]
        names = {id(each): name for name, each in named.items() if each not in shards}
        return {name: named[name] for name in names.values()}

    def _residents(self, parameters: dict[str, torch.Tensor]) -> Residents:
        return Residents(parameters, self._optimizers(), self.layouts.ddp.replicas())

    def _survey(self) -> tuple[Census, dict[str, torch.Tensor]]:
        """The modules as they are now, and every parameter under the first of its names."""
        with self.layouts.fsdp.as_sharded():
            census = Census(self.modules())
        names: dict[int, tuple[str, torch.Tensor]] = {}
        for name, parameter in (*census.parameters.items(), *self._members(torch.Tensor).items()):
            names.setdefault(id(parameter), (name, parameter))
        for name, optimizer in self._optimizers().items():
            for number, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in names:
                    names[id(parameter)] = (f"{name}/{number}", parameter)
        return census, {name: parameter for name, parameter in names.values() if parameter.is_leaf}


def _keeps_replicas_equal(wrapper: Any) -> bool:
    is_local = any(type(state).__name__ == "PostLocalSGDState" for _, state in wrapper._comm_hooks)
    return bool(wrapper.require_forward_param_sync) and not is_local
