"""Works out from the command and the environment which way the job is started, and on which nodes."""

import os
import re
import secrets
import time
import uuid
from collections.abc import Mapping

from msgspec.structs import replace

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine, endpoint
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.registry import DEFAULT_PARENT
from torchpass_launcher.scheduler.allocation import Allocation, Step, asked_nodes, first_nodes
from torchpass_launcher.wording import count, printable


def lay_out(
    command: CommandLine, settings: Settings, allocation: Allocation | None, env: Mapping[str, str]
) -> Assignment:
    """This process is an agent if `node` is set or the scheduler is "hosts". Otherwise it starts them."""
    if allocation:
        command = as_submitted(command, allocation, env)
    least, most = command.nnodes or (1, 1)
    is_placed = bool(command.rdzv_endpoint or command.master_addr or command.master_port is not None)
    base = Assignment(
        job_id=allocation.job_id if allocation else f"local-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}",
        run_id=_run_id(command),
        state_dir="",
        run_key=secrets.token_hex(8),
        settings=settings,
        scheduler="slurm",
        slots=least,
        nodes=None,
        spare_gpus=command.spare_gpus,
        requeues=allocation.restart_count if allocation else 0,
        resume_dir=printable(os.path.abspath(command.resume)) if command.resume else "",
    )
    step = allocation.step if allocation else None
    if step and step.most_tasks_per_node > 1:
        raise UsageError(
            f"srun starts {step.most_tasks_per_node} launchers on one node, and each would start all of its "
            "workers. Use srun --ntasks-per-node=1, and --nproc-per-node for the workers."
        )
    if command.standalone or (not allocation and not is_placed and most == 1 and not command.node_rank):
        assignment = _on_this_machine(base, command)
    elif not allocation or _is_one_of_many_steps(command, allocation):
        assignment = _on_hosts(base, command, allocation)
    elif step:
        assignment = _in_users_step(base, command, allocation, step, env)
    else:
        command = _less_used_spares(command, allocation, env)
        slots = _slots(command, len(allocation.job_nodes), f"job {allocation.job_id}", "sbatch")
        assignment = replace(base, slots=slots, nodes=tuple(allocation.job_nodes))
    has_own_spares = assignment.scheduler == "local" and len(assignment.nodes or ()) > assignment.slots
    if has_own_spares and allocation and len(allocation.job_nodes) > 1:
        flag = "--standalone" if command.standalone else "port 0 in --rdzv-endpoint"
        raise UsageError(
            f"with {flag} a spare is only a process on this host, and job {allocation.job_id}'s other nodes "
            "stay unused. Leave it out, and the spares are nodes of their own."
        )
    if assignment.scheduler == "slurm":
        refuse_over_cap(assignment.slots, len(assignment.nodes or ()), settings)
        assignment = replace(assignment, watched=assignment.nodes or ())
    return replace(assignment, state_dir=_state_dir(command, assignment.job_id))


def _state_dir(command: CommandLine, job_id: str) -> str:
    path = os.path.abspath(command.state_dir or os.path.join(DEFAULT_PARENT, job_id))
    try:
        path.encode()  # It goes into messages between nodes.
    except UnicodeEncodeError:
        raise UsageError(
            f"the state directory {path!a} is not named in UTF-8. Give --state-dir one that is."
        ) from None
    return path


def _on_this_machine(base: Assignment, command: CommandLine) -> Assignment:
    least, most = command.nnodes or (1, 1)
    total = least + (most - least if command.spares is None else command.spares)
    return replace(base, scheduler="local", nodes=tuple(f"n{number + 1}" for number in range(total)))


def _on_hosts(base: Assignment, command: CommandLine, allocation: Allocation | None) -> Assignment:
    if command.rdzv_backend not in ("static", "c10d"):
        raise UsageError(
            f"--rdzv-backend {command.rdzv_backend} is not supported. "
            "Use c10d, with one of the job's hosts in --rdzv-endpoint."
        )
    host, port = endpoint(command)
    if not port and command.rdzv_endpoint.endswith(":0"):  # torchrun's way to say "this host alone".
        return _on_this_machine(base, command)
    name = re.sub(r"[^\w-]", "_", command.rdzv_id or "none")[:100]
    return replace(
        base,
        job_id=base.job_id if allocation else name if command.rdzv_id else f"port-{port}",
        run_key=f"{name}-{port}",
        scheduler="hosts",
        watched=tuple(allocation.job_nodes) if allocation else (),
        node=allocation.step.node if allocation and allocation.step else "",
        node_rank=(command.node_rank or 0) if command.rdzv_backend == "static" else None,
        endpoint=host,
    )


def _is_one_of_many_steps(command: CommandLine, allocation: Allocation) -> bool:
    """`srun -N1 -w NODE ... &` for each node: the steps know nothing of each other, like hosts."""
    step = allocation.step
    wanted = command.nnodes[0] if command.nnodes else 1
    return bool(step and len(step.nodes) == 1 and 1 < wanted <= len(allocation.job_nodes))


def _in_users_step(
    base: Assignment, command: CommandLine, allocation: Allocation, step: Step, env: Mapping[str, str]
) -> Assignment:
    is_whole_job = len(step.nodes) == len(allocation.job_nodes)
    owner, asker = (f"job {allocation.job_id}", "sbatch") if is_whole_job else ("this srun", "srun")
    # srun's port tells this step from one of another cluster that had the same numbers.
    port = env.get("SLURM_SRUN_COMM_PORT", 0)
    return replace(
        base,
        run_key=f"{allocation.job_id}.{allocation.restart_count}.{step.id}.{port}",
        slots=_slots(command, len(step.nodes), owner, asker),
        nodes=tuple(step.nodes),
        node=step.node,
    )


def _less_used_spares(command: CommandLine, allocation: Allocation, env: Mapping[str, str]) -> CommandLine:
    """Each node that an earlier run in this job handed back has cost a spare, not a training node."""
    released = len(first_nodes(env)) - len(allocation.job_nodes)
    return replace(command, spares=max(command.spares - released, 0)) if command.spares else command


def _slots(command: CommandLine, available: int, owner: str, asker: str) -> int:
    """How many of the nodes train. Either flag implies the other."""
    spares = command.spares
    if command.nnodes is None:
        if (spares or 0) < available:
            return available - (spares or 0)
        raise UsageError(
            f"--spares {spares} leaves no node to train, as {owner} has {available}. "
            f"Ask {asker} for --nodes={(spares or 0) + 1} or more, or use --spares {available - 1}."
        )
    slots = command.nnodes[0]
    needed = slots + (spares or 0)
    if needed == available or (spares is None and needed < available):
        return slots
    flags = f"--nnodes {slots} needs" if spares is None else f"--nnodes {slots} and --spares {spares} need"
    fitting = f"--spares {available - slots}" if slots <= available else f"--nnodes {available}"
    if slots > available and spares:
        fitting = f"--nnodes {available - spares}" if spares < available else f"{fitting} --spares 0"
    raise UsageError(
        f"{flags} {count(needed, 'node')}, and {owner} has {available}. "
        f"Ask {asker} for --nodes={needed}, or use {fitting}."
    )


def _run_id(command: CommandLine) -> str:
    """As torchrun names it."""
    is_alone = command.rdzv_backend == "static" and not command.rdzv_endpoint and command.master_port is None
    if command.standalone or (is_alone and (command.nnodes or (1, 1))[1] == 1):
        return str(uuid.uuid4())
    return command.rdzv_id or "none"


def as_submitted(command: CommandLine, allocation: Allocation, env: Mapping[str, str]) -> CommandLine:
    """Allows for the spares that the site's Slurm plugin has added.

    The command that trains on as many nodes as it would have, had the plugin added none.
    """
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
