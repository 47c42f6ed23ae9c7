"""The site's say in a job's spares: those that its Slurm plugin has added, and its cap."""

from collections.abc import Mapping

from msgspec.structs import replace

from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.errors import UsageError
from torchpass_launcher.scheduler.allocation import Allocation, asked_nodes, first_nodes
from torchpass_launcher.wording import count


def as_submitted(command: CommandLine, allocation: Allocation, env: Mapping[str, str]) -> CommandLine:
    """The command that trains on as many nodes as it would have, had the plugin added none."""
    asked, total = asked_nodes(env), len(first_nodes(env))
    if asked is None or asked == total:
        return command
    if command.nnodes and command.nnodes[0] == total:  # --nnodes $SLURM_NNODES
        command = replace(command, nnodes=(asked, asked))
    if command.nnodes and command.nnodes[0] > asked and not command.standalone:
        raise UsageError(
            f"--nnodes {command.nnodes[0]} counts spares: job {allocation.job_id} asked for "
            f"{count(asked, 'node')}, and was given the rest on top. "
            "Compute it from $SLURM_TORCHPASS_NODES."
        )
    step = allocation.step
    if command.standalone or (step and len(step.nodes) < len(allocation.job_nodes)):
        return command
    if command.nnodes:
        fits = command.nnodes[0] + (command.spares or 0) in (asked, total)
        return replace(command, spares=None) if fits else command
    if command.spares:
        raise UsageError(
            f"job {allocation.job_id} asked for {count(asked, 'node')} and was given spares on top, so "
            f"--spares {command.spares} could mean those or more. Say with --nnodes how many nodes train."
        )
    return replace(command, nnodes=(asked, asked), spares=None)


def refuse_over_cap(slots: int, available: int, settings: Settings) -> None:
    cap = settings.spares.max
    if cap is not None and available - slots > cap:
        raise UsageError(
            f"training on {slots} of {available} nodes holds {count(available - slots, 'spare')}, and this "
            f"site allows {cap} (spares.max). Ask for --nodes={slots + cap}, and use --spares {cap}."
        )
