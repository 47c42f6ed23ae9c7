"""The state that torch's kinds of parallelism keep out of any `state_dict`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torchpass_hpc.comms.stores import STORES, Log
from torchpass_hpc.parallel import fsdp1
from torchpass_hpc.parallel.communicators import OtherCommunicators
from torchpass_hpc.parallel.compiler_caches import SeenShapes
from torchpass_hpc.parallel.ddp import DdpWrappers, WrapperState
from torchpass_hpc.parallel.fsdp2 import Settings, ShardedModules, Switches
from torchpass_hpc.parallel.fsdp2_gathered import Gathered
from torchpass_hpc.parallel.pipelines import Pipelines, Readiness
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import dtensor


@stored_as("layout_state")
@dataclass
class LayoutState:
    ddp: list[WrapperState]
    fsdp: Switches
    pipelines: list[Readiness]
    has_random_tracker: bool
    fsdp_settings: list[Settings] | None = None
    """Older stored snapshots lack this and what follows."""
    fsdp_gathered: dict[int, Gathered] | None = None
    fsdp_prefetches: dict[int, Any] | None = None
    store_log: Log | None = None
    compiled_shapes: bytes | None = None


class Layouts:
    """Puts DDP, FSDP, pipelines and DTensor behind one interface. Called on the script's thread."""

    def __init__(
        self,
        on_obstacle: Callable[[str], None],
        wait_for_snapshot: Callable[[], None],
        without_trace: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.ddp = DdpWrappers(on_obstacle)
        self.fsdp = ShardedModules(on_obstacle)
        self._pipelines = Pipelines(wait_for_snapshot, without_trace)
        dtensor.track_meshes()
        fsdp1.watch(on_obstacle)
        self._communicators = OtherCommunicators(on_obstacle)
        self.compiled_shapes = SeenShapes()

    def end_setup(self) -> None:
        self.ddp.end_setup()

    def has_uneven_inputs(self) -> bool:
        return self.ddp.has_uneven_inputs()

    def settle(self) -> bool:
        """Every rank calls this at every boundary. Whether another process could go on from there."""
        self._communicators.check()
        return self.ddp.settle() and not self.fsdp.gradients_waiting()

    def has_pipelines(self) -> bool:
        return bool(self._pipelines.capture())

    def capture(self, registered: set[int]) -> LayoutState:
        """`registered` holds the ids of the objects that the script carries itself."""
        return LayoutState(
            self.ddp.capture(registered),
            self.fsdp.capture(),
            self._pipelines.capture(),
            dtensor.has_random_tracker(),
            self.fsdp.capture_settings(),
            self.fsdp.capture_gathered(),
            self.fsdp.capture_prefetches(),
            STORES.capture(),
            self.compiled_shapes.capture(),
        )

    def restore(self, state: LayoutState) -> None:
        self.ddp.restore(state.ddp)
        self.fsdp.restore(state.fsdp)
        if state.fsdp_settings:
            self.fsdp.restore_settings(state.fsdp_settings)
        self.fsdp.restore_gathered(state.fsdp_gathered or {})
        self.fsdp.restore_prefetches(state.fsdp_prefetches or {})
        STORES.restore(state.store_log)
        self._pipelines.restore(state.pipelines)
        dtensor.set_random_tracker(state.has_random_tracker)
        if state.compiled_shapes is not None:
            self.compiled_shapes.restore(state.compiled_shapes)

    def rejoin(self) -> None:
        """As a generation begins: makes a survivor's next collectives those of a new process."""
        self.ddp.restart_static_graphs()
        self.fsdp.forget_passes()
        self._pipelines.restore(self._pipelines.capture())
