"""Slurm as the job's scheduler: which nodes it wants emptied, handing them back, and ending the job."""

import os
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from torchpass_hpc.wire import rehearsal
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.console import announcement
from torchpass_launcher.protocol.scheduler import JobFacts, NodeFlag, Remark, Scheduler, SchedulerError
from torchpass_launcher.reaping import signals_blocked
from torchpass_launcher.scheduler import commands, dead_nodes, options, output_files
from torchpass_launcher.scheduler.allocation import asked_nodes
from torchpass_launcher.scheduler.comment import set_comment
from torchpass_launcher.scheduler.jobs import read_batch_script, read_facts, read_job, read_submit_line
from torchpass_launcher.scheduler.node_states import NEVER, Maintenance, StateFile, StateSources

# The first match wins. A reboot stands before a drain because `scontrol reboot ASAP` sets both.
_KIND_OF_STATE: dict[str, Literal["down", "fail", "reboot", "drain"]] = {
    "down": "down",
    "fail": "fail",
    "reboot_issued": "reboot",
    "reboot_requested": "reboot",
    "drain": "drain",
}
# Once a requeued job has left its nodes, Slurm holds it for two minutes unless its start time is still in
# the future. So `now` would not do: this many seconds must outlast the job's exit and the epilog.
_RESTART_DELAY = 15
_TIME_TO_EXIT = 15
_TIME_TO_REQUEUE = 30
_BATCH_HOST_STAYS = (
    "it is the job's batch host, which Slurm never releases. "
    "Setting it DOWN fails the whole job on Slurm before 25.11.6"
)


class Slurm(Scheduler):
    """The `Scheduler` of a Slurm job. Each call blocks on Slurm's commands, so it belongs on a thread.

    `maintenance_lead` is how many seconds before a maintenance reservation its nodes are flagged.
    """

    def __init__(self, job_id: str, maintenance_lead: float, state_file: StateFile | None = None) -> None:
        self._job_id = job_id
        self._maintenance_lead = maintenance_lead
        self._sources = StateSources(state_file)
        self._batch_host = ""
        self._requeue_by: float | None = None

    def poll(self, nodes: Sequence[str]) -> dict[str, NodeFlag]:
        """Runs two commands, or none if the site publishes states, and one more when maintenance is near."""
        if not nodes:
            return {}
        flags: dict[str, NodeFlag] = {}
        under_maintenance: set[str] = set()
        states = self._sources.read(nodes)
        for node, state in states.nodes.items():
            if kind := next((kind for name, kind in _KIND_OF_STATE.items() if name in state.words), None):
                can_wait = kind == "reboot" and {"drain", "reboot_issued"}.isdisjoint(state.words)
                flags[node] = NodeFlag(kind, state.reason, can_wait)
            elif "maintenance" in state.words:
                under_maintenance.add(node)
        for node, flag in self._maintenance_flags(set(nodes), under_maintenance, states.maintenance).items():
            flags[node] = replace(flags.get(node, flag), starts_in=flag.starts_in)
        if routine := {node for node, flag in flags.items() if flag.kind in ("reboot", "maintenance")}:
            host = self._batch_host = self._batch_host or read_job(self._job_id).batch_host
            if host in routine:
                flags[host] = replace(flags[host], is_on_batch_host=True)
        return {node: flags[node] for node in nodes if node in flags}

    def take_remarks(self) -> list[Remark]:
        remarks, self._sources.remarks = self._sources.remarks, []
        return remarks

    def show_idle_nodes(self, spares: Sequence[str], vacated: Sequence[str], queued: Sequence[str]) -> None:
        """For admins, after the owner's own comment. Nodes that the job no longer holds are left out."""
        job = read_job(self._job_id)
        held = {*job.nodes, *queued}
        spare_list, vacated_list = (
            ",".join(node for node in nodes if node in held) or "none" for nodes in (spares, vacated)
        )
        set_comment(self._job_id, job.selector, f"spares={spare_list} vacated={vacated_list}")

    def unreleasable(self, nodes: Sequence[str]) -> dict[str, str]:
        batch_host = read_job(self._job_id).batch_host
        return {batch_host: _BATCH_HOST_STAYS} if batch_host in nodes else {}

    def held(self, nodes: Sequence[str]) -> list[str]:
        """Once Slurm has requeued a job, a change of its node list would pin its next run to those nodes."""
        if self.facts().stage != "running":
            return []
        return sorted(set(nodes).intersection(read_job(self._job_id).nodes))

    def release(self, nodes: Sequence[str]) -> dict[str, str]:
        if not nodes:
            return {}
        job = read_job(self._job_id)
        leaving = set(nodes).intersection(job.nodes) - {job.batch_host}
        refusal = "scontrol reported success, but the job still holds the node"
        if leaving:
            try:
                _shrink(job.selector, [node for node in job.nodes if node not in leaving])
            except SchedulerError as error:
                refusal = str(error)
            # An update may take effect although its answer was lost, so the node list decides.
            job = read_job(self._job_id)
        held = set(job.nodes)
        return {node: refusal if node in leaving else _BATCH_HOST_STAYS for node in nodes if node in held}

    def facts(self) -> JobFacts:
        return read_facts(self._job_id, os.environ)

    def obstacle_to_requeue(self, lost: Sequence[str]) -> str:
        """Slurm would hold the requeued job until it has found the node dead in any case."""
        with suppress(SchedulerError):
            if not (held := lost and self.held(lost)):
                return ""
            if self._requeue_by is None:
                patience = dead_nodes.time_to_notice(read_job(self._job_id).selector)
                if (time_left := self.facts().seconds_left) is not None:
                    patience = min(patience, time_left - _TIME_TO_REQUEUE)
                self._requeue_by = time.monotonic() + patience
            dead = time.monotonic() < self._requeue_by and dead_nodes.first_dead(held)
            if dead and dead in self.release(held):
                return f"this release of Slurm must first find {dead} dead, or the next run would get no GPUs"
        return ""

    def requeue(self) -> None:
        """Slurm sends SIGTERM at once. If the caller dies of it, the job only waits longer to start."""
        if self.facts().stage == "cancelled":  # Slurm would revive it.
            raise SchedulerError("it has been cancelled")
        selector = read_job(self._job_id).selector
        files, restart = [], output_files.restart_count(os.environ) + 1
        with suppress(SchedulerError):  # The copy in the state directory is then put beside the output.
            files = output_files.emptied_by_requeue(self._job_id, os.environ)
        with signals_blocked([signal.SIGTERM]):
            commands.run(["scontrol", "requeue", selector])
            next_files = output_files.redirect_next_run(selector, files, restart)
            with suppress(SchedulerError):
                commands.run(["scontrol", "update", f"jobid={selector}", f"starttime=now+{_RESTART_DELAY}"])
            output_files.keep(files, next_files, restart)

    def cancel(self) -> None:
        selector = read_job(self._job_id).selector
        with signals_blocked([signal.SIGTERM]):
            commands.run(["scancel", selector])

    def lacks_no_kill(self) -> bool | None:
        """Slurm does not report it, so this goes by the script, the variables and the command line."""
        if asked_nodes(os.environ):
            return False
        if self.facts().batch_host is None:
            return None
        selector = read_job(self._job_id).selector
        if not (script := read_batch_script(selector)):
            return None
        return not options.asks_for_no_kill(script, os.environ, read_submit_line(selector))

    def _maintenance_flags(
        self, nodes: set[str], under_maintenance: set[str], reservations: list[Maintenance]
    ) -> dict[str, NodeFlag]:
        now = time.time()
        near = [
            reservation
            for reservation in reservations
            if reservation.start <= now + self._maintenance_lead and reservation.nodes & nodes
        ]
        # With PrivateData=reservations none is listed, and a node's state is the only sign.
        # Slurm gives that state to the nodes of a floating reservation too.
        floating = [reservation for reservation in reservations if reservation.start == NEVER]
        unexplained = under_maintenance.difference(*(each.nodes for each in (*near, *floating)))
        flags = dict.fromkeys(unexplained, NodeFlag("maintenance", "a maintenance reservation is active"))
        if not near:
            return flags
        job = read_job(self._job_id)
        self._batch_host = job.batch_host
        for reservation in sorted(near, key=lambda reservation: reservation.start):
            if reservation.name not in job.reservations and reservation.start < job.end_time:
                start = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(reservation.start))
                left = reservation.start - now
                flag = NodeFlag("maintenance", f"reservation {reservation.name} from {start}", left > 0, left)
                flags = dict.fromkeys(reservation.nodes, flag) | flags
        return flags


def _shrink(selector: str, keep: list[str]) -> None:
    try:
        # scontrol drops slurm_job_*_resize scripts into its working directory.
        with tempfile.TemporaryDirectory(prefix="torchpass-") as scratch:
            commands.run(
                ["scontrol", "update", f"jobid={selector}", f"nodelist={','.join(keep)}"], cwd=scratch
            )
    except OSError as error:
        raise SchedulerError(f"no temporary directory to run scontrol in: {error}") from None


def cancel_unless_exited(job_id: str) -> None:
    """For a process about to exit. Some filesystems hold it for ever, and Slurm would wait for it."""
    with suppress(SchedulerError, OSError):
        script = f'sleep {_TIME_TO_EXIT} && kill -0 "$0" && exec scancel "$1"'
        commands.start_detached(["/bin/sh", "-c", script, str(os.getpid()), read_job(job_id).selector])


def leave_reason(job_id: str, env: Mapping[str, str], reason: str, in_comment: bool) -> None:
    """Why the job ends, for when neither srun nor the state directory can pass that on."""
    if in_comment:
        with suppress(SchedulerError):
            set_comment(job_id, read_job(job_id).selector, f"ended: {reason}")
    with suppress(SchedulerError, OSError):
        for file in output_files.read_files(job_id, env)[1:]:
            output_files.append_line(file, announcement(reason, "error"))


def choose_scheduler(assignment: Assignment) -> Scheduler:
    # A rehearsal's faults must not cost the allocation a node.
    if not assignment.watched or rehearsal.VARIABLE in os.environ:
        return Scheduler()
    site = assignment.settings.slurm
    file = StateFile(site.node_state_file, site.node_state_max_age) if site.node_state_file else None
    return Slurm(assignment.job_id, site.maintenance_lead, file)
