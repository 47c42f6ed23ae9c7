"""Where a poll gets its answer: the site's file, else pyslurm, else sinfo."""

from collections.abc import Sequence

from torchpass_launcher.protocol.scheduler import Remark, SchedulerError
from torchpass_launcher.scheduler import pyslurm_states
from torchpass_launcher.scheduler.node_states import NodeState, NodeStates, ask_sinfo, read_maintenance
from torchpass_launcher.scheduler.state_file import StateFile

_LONGEST_CAUSE = 200


class StateSources:
    def __init__(self, file: StateFile | None = None) -> None:
        self.remarks: list[Remark] = []
        """One for each choice of source, until the caller takes them."""
        self._file = file
        self._has_missed_file = False
        self._uses_pyslurm: bool | None = None

    def read(self, nodes: Sequence[str]) -> NodeStates:
        if self._file:
            try:
                return self._file.read(nodes)
            except SchedulerError as error:
                if not self._has_missed_file:
                    text = f"Slurm is polled while {self._file.path} is of no use: {error}. Tell the admins"
                    self.remarks.append(Remark(text, "warning"))
                self._has_missed_file = True
        return NodeStates(self._ask_slurm(nodes), read_maintenance())

    def _ask_slurm(self, nodes: Sequence[str]) -> dict[str, NodeState]:
        is_first = self._uses_pyslurm is None
        if is_first:
            self._uses_pyslurm = self._chooses_pyslurm()
        if not self._uses_pyslurm:
            return ask_sinfo(nodes)
        try:
            states = pyslurm_states.ask_pyslurm(nodes)
        except SchedulerError as error:
            # If sinfo fails too, the fault is the controller's, and pyslurm keeps its place.
            states = ask_sinfo(nodes)
            self._uses_pyslurm = False
            cause = str(error)[-_LONGEST_CAUSE:]  # The end of a traceback.
            self.remarks.append(Remark(f"node states come from sinfo: pyslurm failed ({cause})", "info"))
            return states
        if is_first:
            self.remarks.append(Remark("node states come from pyslurm", "quiet"))
        return states

    def _chooses_pyslurm(self) -> bool:
        if not (version := pyslurm_states.installed_version()):
            self.remarks.append(Remark("node states come from sinfo: pyslurm is not installed", "quiet"))
            return False
        if mismatch := pyslurm_states.mismatch(version):
            self.remarks.append(Remark(f"node states come from sinfo: {mismatch}", "info"))
            return False
        return True
