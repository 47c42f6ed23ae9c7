"""What follows a rank from boundary to boundary under `torchpass verify`. No other job has one."""

from typing import Protocol

from torchpass_hpc.wire import messages as m


class Observer(Protocol):
    def reach(self, mark: m.SnapshotId, is_safe: bool) -> None: ...

    def note_restored(self, mark: m.SnapshotId) -> None: ...

    def enter_step(self) -> None: ...
