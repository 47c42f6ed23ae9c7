"""All that the doctor says of one batch script, and what that script means for the other checks."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.doctor.findings import Finding, error, note, ok, refusal, warning
from torchpass_launcher.doctor.script import request
from torchpass_launcher.doctor.script.request import Request, number
from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.batch.corrections import correct
from torchpass_launcher.launch.batch.counts import Flow, Trace, split_arguments
from torchpass_launcher.launch.batch.launches import ACCELERATE, OURS, Launch, find_launches
from torchpass_launcher.launch.batch.places import Size, counts_with_spares
from torchpass_launcher.launch.batch.shell import Command, read_commands
from torchpass_launcher.launch.batch.values import UNKNOWN, Variables
from torchpass_launcher.launch.layout import lay_out
from torchpass_launcher.report.registry import DEFAULT_PARENT
from torchpass_launcher.scheduler import options
from torchpass_launcher.scheduler.allocation import Allocation, Step
from torchpass_launcher.scheduler.options import endings_of
from torchpass_launcher.wording import count

_OWN_SRUN = {"no-kill": "", "kill-on-bad-exit": "0", "wait": "0"}
_OF_SRUN = ("SLURM_NO_KILL", "SLURM_KILL_BAD_EXIT", "SLURM_WAIT")
_OF_NCCL = ("NCCL_", "GLOO_", "TORCH_DIST")
_SRUN_FIX = "Write `srun --no-kill -K0 --wait=0`, or take srun away: torchpass-run starts its own."

_CLEANING = re.compile(
    r"\b(env (?:-i?|--ignore-environment))(?!\S)"
    r"|(?:apptainer|singularity) (?:exec|run) (?:-\S+ (?:[^-\s]\S* )??)*?"
    r"(--cleanenv|--containall|--compat|-[eC])(?!\S)"
)

_JOB = "?"
_SIZES = ("nodes", "ntasks", "ntasks-per-node")


class Script:
    """As it would run if it were submitted from the working directory, with `env`."""

    def __init__(
        self, path: str, env: Mapping[str, str], sbatch_args: Sequence[str] = (), raw: str | None = None
    ) -> None:
        self.path, self._given = path, (env, sbatch_args)
        self.raw = request.read_script(path) if raw is None else raw
        self.text = request.tidied(self.raw)
        self.request = Request(self.text, env, sbatch_args)
        self._env = {name: text for name, text in env.items() if not name.startswith("SLURM")}
        self._env |= {name: env[name] for name in _OF_SRUN if name in env}
        self._env["SLURM_SUBMIT_DIR"] = os.getcwd()
        self._env["PWD"] = os.path.abspath(self.request.options.get("chdir", ""))
        self._first = next((each for each in self.launches(0) if each.program == OURS), None)

    def with_text(self, text: str) -> "Script":
        return Script(self.path, *self._given, text)

    @property
    def state_dir(self) -> str | None:
        """The first launch's, or its parent if only the last name is not known. None if more is not."""
        one, other = (each or DEFAULT_PARENT for each in self._guesses("state_dir"))
        if one != other:
            one, other = (os.path.dirname(each.rstrip("/")) for each in (one, other))
        return self._resolve(one) if one and one == other else None

    @property
    def site_config(self) -> str | None:
        one, other = self._guesses("site_config")
        return self._resolve(one) if one and one == other else None

    @property
    def exports(self) -> dict[str, str]:
        """Those that bear on the checks of a host."""
        variables = self._first.variables if self._first else {}
        wanted = (*_OF_NCCL, "TORCHPASS_CONFIG")
        return {
            name: text for name, text in variables.items() if name.startswith(wanted) and UNKNOWN not in text
        }

    def added_spares(self, settings: Settings) -> int:
        """By the site's plugin."""
        if not self.request.uses_plugin:
            return 0
        asked, site = self.request.count("torchpass-spares"), settings.spares
        return (
            asked if asked is not None else site.default if site.max is None else min(site.default, site.max)
        )

    def check(self, settings: Settings, config: Mapping[str, str]) -> list[Finding]:
        added = self.added_spares(settings)
        findings = [
            *request.check_form(self.raw),
            *check_job(self.request, config),
            *check_request(self.request),
        ]
        launches = self.launches(added)
        for launch in launches:
            findings += self._check_launch(launch, added, settings, config)
        if not launches:
            fix = (
                f"Start the training with {OURS}. If another file does, its flags and its srun are unchecked."
            )
            findings.append(warning("launch", f"no line of the script calls {OURS}", fix))
        return sorted(without_contradictions(findings), key=lambda finding: finding.line or 0)

    def _guesses(self, field: str) -> list[str]:
        with suppress(UsageError):
            if self._first:
                return [getattr(each, field) or "" for each in self._first.guesses()]
        return ["", ""]

    def _resolve(self, path: str) -> str | None:
        directory = (self._first.variables if self._first else self._env)["PWD"]
        resolved = os.path.join(directory, os.path.expanduser(path))
        return None if UNKNOWN in resolved else resolved

    def variables(self, added: int) -> Variables:
        """As the script starts. The plugin leaves its nodes out of the counts."""
        return self._env | self.request.variables(0 if self.request.uses_plugin else added)

    def commands(self, added: int) -> list[Command]:
        try:
            return list(read_commands(self.text, self.variables(added)))
        except RecursionError:
            raise UsageError(f"{self.path} is nested too deeply to read. Check it with bash -n.") from None

    def launches(self, added: int) -> list[Launch]:
        return list(find_launches(self.commands(added)))

    def size(self, added: int, spares: int, launches: Sequence[Launch]) -> Size | None:
        """None if the job's is not known, or has no room for those spares."""
        if not self.request.nodes or not 0 < spares < (total := self.request.nodes + added):
            return None
        given = (split_arguments(each.arguments)[0].get("nproc-per-node", "") for each in launches)
        found = counts_with_spares(self.request.variables(added), total, spares, number(next(given, "")))
        return Size(total, spares, found, is_hidden=added > 0)

    def _check_counts(self, launch: Launch, added: int, spares: int) -> Iterator[Finding]:
        def pick(flows: list[Flow]) -> list[Flow]:
            return [flow for flow in flows if flow.launch.line == launch.line]

        if size := self.size(added, spares, [launch]):
            for each in correct({"": self.text}, self.variables(added), size, pick):
                fix = f"Write line {each.line}{f' of {each.path}' if each.path else ''} as: {each.corrected}"
                line = each.line if each.corrected and not each.path else launch.line
                yield error("counts", each.problem, fix if each.corrected else f"{each.advice}.", line)

    def _counts_nnodes(self, launch: Launch, command: CommandLine) -> bool:
        """Whether it says `--nnodes $SLURM_NNODES --spares N`, which the launcher takes for all the rest."""
        size = self.size(0, command.spares or 0, [launch])
        if not size or self.request.uses_plugin or command.nnodes != (size.nodes, size.nodes):
            return False
        flows = Trace({"": self.text}, self.variables(0), size).flows()
        return any(flow.nnodes for flow in flows if flow.launch.line == launch.line)

    def _check_launch(
        self, launch: Launch, added: int, settings: Settings, config: Mapping[str, str]
    ) -> Iterator[Finding]:
        if launch.program != OURS:
            level = warning if self._first else error
            fix = f"Write {OURS} instead. `torchpass doctor {self.path} --fix` prints the change."
            yield level("launch", f"{launch.program} does not protect the job", fix, launch.line)
        if launch.program == ACCELERATE:
            return
        if launch.srun is not None and self.request.nodes != 1 and not is_one_node_step(launch):
            yield from check_srun(launch, launch.srun, config)
        try:
            command, unknown = launch.parse()
        except UsageError as refused:
            yield refusal("launch", refused, launch.line)
            return
        if launch.srun is None and "srun_args" not in unknown:
            given = options.parse(command.srun_args, options.SRUN)[0]
            yield from check_srun(launch, _OWN_SRUN | given, config)
        if launch.program == OURS:
            yield from check_wrapper([*launch.before, *command.srun_args], launch.line)
        if self._counts_nnodes(launch, command):
            command = replace(command, nnodes=None)
        layout, spares = check_nodes(self.request, added, launch, command, unknown, settings)
        yield from layout
        yield from self._check_counts(launch, added, spares)
        yield from check_gpus(self.request, launch, command, unknown)
        if command.no_transparent and not ("script" in unknown or command.module or command.no_python):
            yield from _check_library(launch, command)


def without_contradictions(findings: Sequence[Finding]) -> list[Finding]:
    """What is in order by itself does not hold for a job that is refused, or dies with a node."""
    has_error = any(finding.level == "error" for finding in findings)
    return [finding for finding in findings if not (has_error and finding.level == "ok")]


def check_wrapper(words: Sequence[str], line: int) -> Iterator[Finding]:
    if match := _CLEANING.search(" ".join(words)):
        text = f"`{match[1] or match[2]}` hides the job's variables from torchpass-run on each node"
        yield error("launch", text, "Take it out, and unset single variables instead.", line)


def _check_library(launch: Launch, command: CommandLine) -> Iterator[Finding]:
    """A script that is not found here may be in a container."""
    path = Path(launch.variables["PWD"], command.script)
    with suppress(OSError):
        if path.is_file() and b"torchpass_hpc" not in path.read_bytes():
            text = f"{command.script} does not import torchpass_hpc, and is unprotected unless its modules do"
            yield note(
                "library", text, "Add the library's lines to it, or leave --no-transparent out.", launch.line
            )


def check_job(request: Request, config: Mapping[str, str]) -> Iterator[Finding]:
    """Whether Slurm would let the job outlive a node.

    `config` is Slurm's, and empty if that cannot be read.
    """
    if request.has_no_kill:
        yield ok("no-kill", "the job outlives a node", request.lines.get("no-kill"))
    elif request.nodes != 1:
        text = "without --no-kill, Slurm ends the whole job if the batch host dies, or a node is set DOWN"
        yield error("no-kill", text, "Add #SBATCH --no-kill above the first command.")
    site_default = "no" if config.get("JobRequeue") == "0" else "yes"
    if request.options.get("requeue", site_default) == "no":
        text = "the job cannot be requeued, so with no spare left it exits with 75"
        fix = "Use #SBATCH --requeue, or submit it again with the --resume flag that it prints."
        yield note("requeue", text, fix, request.lines.get("requeue"))
        return
    if not request.appends(config):
        fix = "Add #SBATCH --open-mode=append."
        yield warning(
            "requeue", "a requeue would split the job's output", fix, request.lines.get("open-mode")
        )


def check_srun(launch: Launch, given: Mapping[str, str], config: Mapping[str, str]) -> Iterator[Finding]:
    """`given` are the options of the srun that starts the agents."""
    has_no_kill, (kills, kills_by), (wait, wait_by) = endings_of(given, launch.variables, config)
    hazards = []
    if not has_no_kill:
        hazards.append("srun has no --no-kill, so it kills every task when a node dies")
    if kills not in ("0", UNKNOWN):
        hazards.append(f"by {kills_by}, srun kills every task when one fails")
    if wait not in ("0", UNKNOWN):
        hazards.append(f"by {wait_by}, srun kills every task {wait} s after one has ended")
    if (hazards and UNKNOWN in given) or UNKNOWN in (kills, wait):
        text = "srun's options depend on what only the running script knows"
        yield warning("srun", text, "Check that they include --no-kill -K0 --wait=0.", launch.line)
    elif hazards:
        fix = "Take that option out of --srun-args." if launch.srun is None else _SRUN_FIX
        yield from (error("srun", hazard, fix, launch.line) for hazard in hazards)
    elif launch.srun is not None:
        yield ok("srun", "srun outlives a node", launch.line)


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
) -> tuple[list[Finding], int]:
    """The launcher's own rules judge them. Also returns the number of spares, where that is known."""
    if not request.nodes:
        return [], 0
    total = request.nodes + added
    srun = launch.srun or {}
    hides_flags = "script" in unknown and not (command.nnodes or command.spares is not None)
    hides_size = UNKNOWN in "".join([*srun, *(srun.get(name, "") for name in _SIZES)])
    if hides_flags or hides_size or unknown & {"nnodes", "spares"}:
        text = "the counts depend on what only the running script knows, so they are not checked"
        fix = "Export those variables before you run the doctor."
        return [note("counts", text, fix, launch.line)], 0 if "spares" in unknown else command.spares or 0
    nodes = [f"n{index}" for index in range(total)]
    step = None if launch.srun is None else _step(launch, nodes[: request.nodes])
    if step and len(step.nodes) > total:
        text = f"srun asks for {len(step.nodes)} nodes, and the job has {total}"
        return [error("counts", text, "Take --nodes off the srun line.", launch.line)], 0
    if step and len(step.nodes) == request.nodes and "nodelist" not in srun:  # The plugin adds its nodes.
        step = dataclasses.replace(step, nodes=nodes)
    env = {"SLURM_JOB_NODELIST": ",".join(nodes), **request.variables(added)}
    try:
        assignment = lay_out(command, settings, Allocation(_JOB, 0, nodes, step), env)
    except UsageError as refused:
        return [refusal("counts", UsageError(str(refused).replace(f"job {_JOB}", "the job")), launch.line)], 0
    if assignment.scheduler == "local" and total == 1:
        return [ok("counts", "training on this one node, with --standalone", launch.line)], 0
    if assignment.scheduler == "local":
        text = f"with --standalone, or port 0, each launcher trains alone, and the job has {total} nodes"
        return [warning("counts", text, "Leave the rendezvous flags out.", launch.line)], 0
    if assignment.scheduler == "slurm" and step and len(step.nodes) < total:
        text = f"srun starts a launcher on {len(step.nodes)} of {total} nodes, and only those can be spares"
        fix = "Give srun --ntasks-per-node=1, and no --nodes or --ntasks."
        return [warning("counts", text, fix, launch.line)], 0
    spares = total - assignment.slots
    return [_judge_spares(assignment.slots, spares, settings, launch.line)], spares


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
