"""Whether Slurm would let the job, and its step, outlive a node."""

from collections.abc import Iterator, Mapping

from torchpass_launcher.doctor.findings import Finding, error, note, ok, warning
from torchpass_launcher.doctor.script.launches import Launch
from torchpass_launcher.doctor.script.request import Request
from torchpass_launcher.doctor.script.shell import UNKNOWN
from torchpass_launcher.scheduler.srun_endings import endings_of

_SRUN_FIX = "Write `srun --no-kill -K0 --wait=0`, or take srun away: torchpass-run starts its own."


def check_job(request: Request, config: Mapping[str, str]) -> Iterator[Finding]:
    """`config` is Slurm's, and empty if that cannot be read."""
    if request.has_no_kill:
        yield ok("no-kill", "the job outlives a node", request.lines.get("no-kill"))
    elif request.nodes != 1:
        text = "without --no-kill, Slurm ends the whole job when a node dies"
        yield error("no-kill", text, "Add #SBATCH --no-kill above the first command.")
    site_default = "no" if config.get("JobRequeue") == "0" else "yes"
    if request.options.get("requeue", site_default) == "no":
        text = "the job cannot be requeued, so with no spare left it exits with 75"
        fix = "Use #SBATCH --requeue, or submit it again with the --resume flag that it prints."
        yield note("requeue", text, fix, request.lines.get("requeue"))
        return
    site_mode = "append" if config.get("JobFileAppend") == "1" else "truncate"
    if not request.options.get("open-mode", site_mode).lower().startswith("a"):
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
