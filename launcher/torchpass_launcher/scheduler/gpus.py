"""The GPUs that a job holds, and the options that give a step all of them."""

import re
from collections.abc import Mapping
from contextlib import suppress

from torchpass_launcher.assignment import HeldGpus
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.allocation import first_nodes, read_variable
from torchpass_launcher.scheduler.hostlist import expand, expand_counts
from torchpass_launcher.scheduler.shares import shares_in

_HELD = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=\(|,|$)")
_REQUEST = re.compile(r"^ +TresPer\w+=\S*\bgpu\b", re.MULTILINE)
_PER_TASK = re.compile(r"(?:^|,)gres[/:]gpu(?::(?!\d+(?:,|$))([^,:=]+))?(?:[:=](\d+))?(?=,|$)")


def read_held(job_id: str, env: Mapping[str, str]) -> HeldGpus:
    """Empty for a job without GPUs, and if Slurm cannot be asked."""
    if env.keys() & {"SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"}:
        with suppress(SchedulerError):
            # One task of an array has the array's id, and is then shown with all the others.
            shown = commands.run(["scontrol", "--details", "show", "job", job_id])
            for job in re.split(r"^(?=JobId=)", shown, flags=re.MULTILINE):
                if job.startswith(f"JobId={job_id} "):
                    held = {each.hostlist: sum(map(int, _HELD.findall(each.gres))) for each in shares_in(job)}
                    return HeldGpus(held, bool(_REQUEST.search(job)))
    return HeldGpus()


def scale_total(total: str, nodes: int, of: int) -> str:
    """A value of SLURM_GPUS for another number of nodes. One that they do not share evenly stays."""
    return re.sub(
        r"\b\d+(?=,|$)", lambda gpus: gpus[0] if int(gpus[0]) % of else str(int(gpus[0]) // of * nodes), total
    )


def step_options(env: Mapping[str, str], nodes: list[str], held: HeldGpus) -> list[str]:
    """A step inherits the job's GPU request, which is wrong if that counts tasks or departed nodes."""
    at_first = first_nodes(env)
    if requests := _per_task(env):
        tasks = read_variable(env, "SLURM_TASKS_PER_NODE", expand_counts)
        tasks_on = dict(zip(at_first, tasks, strict=False))
        total_tasks = sum(tasks_on.get(node, min(tasks)) for node in nodes)
        totals = [f"{model}{count * total_tasks}" for model, count in requests]
    elif "SLURM_GPUS" in env and nodes != at_first:
        requests = read_variable(env, "SLURM_GPUS", _requests)
        totals = [f"{model}{count * len(nodes) // len(at_first)}" for model, count in requests]
    elif not held.were_asked_for and all(counts := [*map(_by_node(held).get, nodes)]):
        totals = [str(sum(filter(None, counts)))]
    else:
        return []
    return [f"--gpus={','.join(totals)}"]


def shortfall(held: HeldGpus, node: str, env: Mapping[str, str]) -> str:
    """Words for a step that has fewer of the node's GPUs than the job holds there; otherwise empty."""
    # A site can turn CUDA's variable off.
    given, visible = env.get("SLURM_GPUS_ON_NODE", ""), env.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        seen = int(given) if given.isdecimal() else 0
    else:
        seen = len([name for name in visible.split(",") if name.strip()])
    if seen >= (count := _by_node(held).get(node, 0)):
        return ""
    return (
        f"only {seen} of the {count} GPUs that the job holds on a node can be seen there. "
        f"Give --gpus-per-node={count} to sbatch and to any srun, and let a container pass the GPUs on"
    )


def _by_node(held: HeldGpus) -> dict[str, int]:
    return {node: count for hostlist, count in held.by_hostlist.items() for node in expand(hostlist)}


def _per_task(env: Mapping[str, str]) -> list[tuple[str, int]]:
    """From 23.11 on, sbatch sets only the second variable, as in `cpu=4,gres/gpu:h100=2`."""
    if "SLURM_GPUS_PER_TASK" in env:
        return read_variable(env, "SLURM_GPUS_PER_TASK", _requests)
    found = _PER_TASK.findall(env.get("SLURM_TRES_PER_TASK", ""))
    return [(model and f"{model}:", int(count or 1)) for model, count in found]


def _requests(text: str) -> list[tuple[str, int]]:
    """`h100:2` is [("h100:", 2)], and `2` is [("", 2)]."""
    parts = (request.rpartition(":") for request in text.split(","))
    return [(model + colon, int(count)) for model, colon, count in parts]
