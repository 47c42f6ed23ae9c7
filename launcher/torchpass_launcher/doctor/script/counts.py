"""Whether a script's nodes, tasks and GPUs fit. The launcher's own rules judge the nodes."""

from collections.abc import Iterator

from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.doctor.findings import Finding, error, note, ok, refusal, warning
from torchpass_launcher.doctor.script.launches import Launch
from torchpass_launcher.doctor.script.request import Request, number
from torchpass_launcher.doctor.script.shell import UNKNOWN
from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.layout import lay_out
from torchpass_launcher.scheduler.allocation import Allocation, Step
from torchpass_launcher.wording import count

_JOB = "?"
_SIZES = ("nodes", "ntasks", "ntasks-per-node")


def check_request(request: Request) -> Iterator[Finding]:
    nodes, tasks, gpus = request.nodes, request.count("ntasks"), request.total_gpus
    if not nodes:
        text = "the script does not say how many nodes it needs, so its counts are not checked"
        yield note("counts", text, "Add #SBATCH --nodes=N, or name sbatch's options in --sbatch-args.")
        return
    if len(set(request.options.get("nodes", "").split("-"))) > 1:
        text = f"with --nodes={request.options['nodes']}, the counts are checked for {nodes} only"
        level = error if request.uses_plugin else warning
        yield level("counts", text, "Ask for one number of nodes.", request.lines["nodes"])
    if tasks and tasks < nodes:
        text = f"--ntasks={tasks} makes sbatch lower --nodes={nodes} to {tasks}"
        yield error("counts", text, "Use --ntasks-per-node=1 instead.", request.lines["ntasks"])
    if gpus and gpus % nodes:
        text = f"{nodes} nodes cannot share --gpus={gpus} evenly, and a spare needs as many as the others"
        yield error("counts", text, "Use --gpus-per-node instead.", request.lines["gpus"])


def check_gpus(
    request: Request, launch: Launch, command: CommandLine, unknown: set[str]
) -> Iterator[Finding]:
    gpus, held = request.gpus_per_node, command.spare_gpus
    workers = None if "nproc_per_node" in unknown else number(command.nproc_per_node)
    if not gpus or "spare_gpus" in unknown or (workers or 1) + held <= gpus:
        return
    flags = f"--nproc-per-node {workers or 1}" + (f" and --spare-gpus {held} need" if held else " needs")
    needed = (workers or 1) + held
    fewer = f"--nproc-per-node {gpus - held}" if held < gpus else "fewer --spare-gpus"
    # Without spare GPUs the launcher lets workers share one, which NCCL does not.
    yield (error if held else warning)(
        "counts",
        f"{flags} {needed} GPUs, and a node gets {gpus}",
        f"Ask for --gpus-per-node={needed}, or use {fewer}.",
        launch.line,
    )


def check_nodes(
    request: Request, added: int, launch: Launch, command: CommandLine, unknown: set[str], settings: Settings
) -> Iterator[Finding]:
    if not request.nodes:
        return
    total = request.nodes + added
    srun = launch.srun or {}
    hides_flags = "script" in unknown and not (command.nnodes or command.spares is not None)
    hides_size = UNKNOWN in "".join([*srun, *(srun.get(name, "") for name in _SIZES)])
    if hides_flags or hides_size or unknown & {"nnodes", "spares"}:
        text = "the counts depend on what only the running script knows, so they are not checked"
        yield note("counts", text, "Export those variables before you run the doctor.", launch.line)
        return
    nodes = [f"n{index}" for index in range(total)]
    step = None if launch.srun is None else _step(launch, nodes)
    if step and len(step.nodes) > total:
        text = f"srun asks for {len(step.nodes)} nodes, and the job has {total}"
        yield error("counts", text, "Take --nodes off the srun line.", launch.line)
        return
    env = {"SLURM_JOB_NODELIST": ",".join(nodes), **request.variables(added)}
    try:
        assignment = lay_out(command, settings, Allocation(_JOB, 0, nodes, step), env)
    except UsageError as refused:
        yield refusal("counts", UsageError(str(refused).replace(f"job {_JOB}", "the job")), launch.line)
        return
    if assignment.scheduler == "local" and total == 1:
        yield ok("counts", "training on this one node, with --standalone", launch.line)
    elif assignment.scheduler == "local":
        text = f"with --standalone, or port 0, each launcher trains alone, and the job has {total} nodes"
        yield warning("counts", text, "Leave the rendezvous flags out.", launch.line)
    elif assignment.scheduler == "slurm" and step and len(step.nodes) < total:
        text = f"srun starts a launcher on {len(step.nodes)} of {total} nodes, and only those can be spares"
        fix = "Give srun --ntasks-per-node=1, and no --nodes or --ntasks."
        yield warning("counts", text, fix, launch.line)
    else:
        yield _judge_spares(assignment.slots, total - assignment.slots, settings, launch.line)


def is_one_node_step(launch: Launch) -> bool:
    """Such an srun ends with its own node alone."""
    return launch.srun is not None and launch.srun.get("nodes") == "1"


def _step(launch: Launch, nodes: list[str]) -> Step:
    """srun inherits the job's tasks, and uses no more nodes than it has tasks."""
    srun = launch.srun or {}
    size, tasks, per_node = (number(srun.get(name, "").partition("-")[0]) for name in _SIZES)
    size = size or len(nodes)
    tasks = (
        tasks or (per_node and per_node * size) or number(launch.variables.get("SLURM_NTASKS", "")) or size
    )
    used = [f"n{index}" for index in range(min(size, tasks))]
    return Step("0", used, used[0], tasks, -(-tasks // len(used)))


def _judge_spares(slots: int, spares: int, settings: Settings, line: int) -> Finding:
    training = f"training on {count(slots, 'node')}"
    if spares:
        return ok("counts", f"{training}, with {count(spares, 'spare')}", line)
    if settings.spares.partition and settings.spares.max != 0:
        return ok("counts", f"{training}, with spares from partition {settings.spares.partition}", line)
    return warning(
        "counts",
        f"{training} leaves no spare: a drained node stays in use, and a lost one means a requeue",
        f"Ask for --nodes={slots + 1}, and use --nnodes {slots} --spares 1. `torchpass plan` says how many.",
        line,
    )
