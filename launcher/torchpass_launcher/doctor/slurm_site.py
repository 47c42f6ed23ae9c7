"""Slurm's version, and those of its settings that bear on a protected job."""

import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from torchpass_launcher.config.settings import Settings
from torchpass_launcher.doctor.findings import Finding, error, note, ok, warning
from torchpass_launcher.doctor.script.request import Request, number
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.node_states import StateFile
from torchpass_launcher.scheduler.spare_jobs import why_unreachable
from torchpass_launcher.wording import encodable

_COMMANDS = ("scontrol", "sinfo", "squeue", "srun", "sbatch", "scancel")
_OLDEST_TESTED = (22, 5)
_BATCH_HOST_MAY_GO_DOWN = (25, 11, 6)
_UNSET = ("", "(null)")

Fields = Mapping[str, str]


@dataclass(frozen=True)
class Site:
    config: Fields = field(default_factory=dict)
    partitions: Mapping[str, Fields] = field(default_factory=dict)
    has_plugin: bool = False
    has_stale_plugin: bool = False
    """It was built for another release of Slurm."""
    trouble: Finding | None = None
    """Why Slurm could not be asked."""


def read_site() -> Site:
    if missing := [name for name in _COMMANDS if not shutil.which(name)]:
        text = f"Slurm is not checked, since PATH has no {', '.join(missing)}"
        fix = "Run the doctor on a login node, outside any container. Outside Slurm, no drain is seen."
        return Site(trouble=warning("slurm", text, fix))
    try:
        config = commands.run(["scontrol", "show", "config"])
        is_hidden = re.search(r"^PrivateData *=.*\bpartitions\b", config, re.MULTILINE)
        partitions = (
            "" if is_hidden else commands.run(["scontrol", "--all", "--oneliner", "show", "partition"])
        )
        usage = commands.run(["sh", "-c", "sbatch --help 2>&1"])
    except SchedulerError as failure:
        return Site(trouble=error("slurm", str(failure), "Check that `sinfo` works here, or ask the admins."))
    site = parse_site(encodable(config), encodable(partitions), "--torchpass-spares" in usage)
    return replace(site, has_stale_plugin=bool(re.search(r"Incompatible Slurm plugin.*torchpass", usage)))


def parse_site(config: str, partitions: str, has_plugin: bool) -> Site:
    rows = (dict(re.findall(r"(\w+)=(\S*)", row)) for row in partitions.splitlines())
    return Site(
        dict(re.findall(r"^(\w+) *= *(.*)$", config, re.MULTILINE)),
        {row["PartitionName"]: row for row in rows if "PartitionName" in row},
        has_plugin,
    )


def partition_of(site: Site, request: Request | None, env: Fields) -> str | None:
    """The first that the script names, or this job's, or the default."""
    named = request.options.get("partition", "") if request else env.get("SLURM_JOB_PARTITION", "")
    default = next((name for name, row in site.partitions.items() if row.get("Default") == "YES"), None)
    return named.partition(",")[0] or default


def check_site(site: Site, settings: Settings, partition: str | None) -> Iterator[Finding]:
    if site.trouble:
        yield site.trouble
        return
    yield from _check_version(site.config, settings)
    yield from _check_config(site.config, settings)
    yield from _check_additions(site)
    yield from _check_state_file(settings)
    if settings.spares.partition and site.partitions:
        yield _check_queue(site, settings.spares.partition, site.partitions.get(partition or "", {}))


def check_fit(site: Site, request: Request, added: int, partition: str | None) -> Iterator[Finding]:
    """Whether Slurm would take the script's job."""
    if site.trouble:
        return
    if request.uses_plugin and not site.has_plugin:
        line = request.lines.get("torchpass-spares") or request.lines.get("torchpass")
        fix = "Count the spares in --nodes, add --no-kill, and give torchpass-run --spares."
        yield error("plugin", "this site's sbatch does not know --torchpass or --torchpass-spares", fix, line)
    yield from _check_segment(request, added)
    if not site.partitions:  # PrivateData hides them.
        return
    if partition and partition not in site.partitions:
        fix = f"Name one of {', '.join(site.partitions)}."
        yield error("partition", f"there is no partition {partition}", fix, request.lines.get("partition"))
    elif partition and request.nodes and "," not in request.options.get("partition", ""):
        limits = (number(site.partitions[partition].get(name, "")) for name in ("MaxNodes", "TotalNodes"))
        most, nodes = min(filter(None, limits), default=None), request.nodes + added
        if most and nodes > most:
            text = f"the job needs {nodes} nodes, spares included, and partition {partition} gives it {most}"
            yield error(
                "partition", text, "Ask for fewer, or in another partition.", request.lines.get("nodes")
            )


def _check_segment(request: Request, added: int) -> Iterator[Finding]:
    """Slurm takes a job that is no larger than its segment as it is."""
    segment, nodes = request.count("segment"), (request.count("nodes") or 0) + added
    if segment and nodes > segment and (more := -nodes % segment):
        text = f"the job needs {nodes} nodes, spares included, which --segment={segment} does not divide"
        fix = f"Give --torchpass-spares={added + more}."
        if not request.uses_plugin:
            fix = f"Give --nodes={nodes + more}, and add {more} to torchpass-run's --spares."
        yield error("segment", text, fix, request.lines.get("segment"))


def _check_version(config: Fields, settings: Settings) -> Iterator[Finding]:
    name = config.get("SLURM_VERSION", "")
    version = tuple(map(int, re.findall(r"\d+", name)[:3]))
    if version < _OLDEST_TESTED:
        text = f"Slurm {name or 'of an unknown version'} is older than 22.05, the oldest that is tested"
        yield warning("slurm", text, "Try a drain on a small job first, or upgrade.")
    else:
        yield ok("slurm", f"Slurm {name}")
    if version < _BATCH_HOST_MAY_GO_DOWN:
        text = "before 25.11.6, setting a job's live batch host DOWN fails the whole job"
        yield note("slurm", text, "Admins: drain such a node instead.")
    has_database = config.get("AccountingStorageType", "").endswith("slurmdbd")
    if version[:2] == (22, 5) and not has_database and settings.slurm.release_drained:
        text = "22.05 without slurmdbd lets a job hand back only one node"
        yield note("slurm", text, "Admins: run slurmdbd, or upgrade. Until then a job keeps the others.")


def _check_config(config: Fields, settings: Settings) -> Iterator[Finding]:
    for key in ("KillOnBadExit", "WaitTime"):
        if (found := config.get(key, "0").partition(" ")[0]) != "0":
            text = f"{key}={found} makes a user's own srun kill every task when one has failed"
            yield note(
                "slurm", text, "Start torchpass-run without srun, or give srun --no-kill -K0 --wait=0."
            )
    if config.get("JobRequeue") == "0":
        text = "JobRequeue=0 keeps a job that has no spare left from going back to the queue"
        yield note("slurm", text, "Submit with --requeue.")
    if config.get("PreemptMode", "OFF") != "OFF":
        text = (
            f"a preempted job has KillWait ({config.get('KillWait')}) and its GraceTime to write its snapshot"
        )
        yield note("slurm", text, "Admins: for large models, raise the partition's GraceTime.")
    if "oomkillstep" in config.get("TaskPluginParam", "").lower():
        text = "OOMKillStep makes a user's own srun end every task when one worker runs out of memory"
        yield note("slurm", text, "Start torchpass-run without srun, or give srun --oom-kill-step=0.")
    if "disable_job_shrink" in config.get("SchedulerParameters", "") and settings.slurm.release_drained:
        text = "disable_job_shrink makes a job keep its drained and lost nodes"
        yield warning("slurm", text, "Submit with --no-kill. Admins: take it out of SchedulerParameters.")
    if not settings.slurm.node_state_file:
        yield from _check_polling(config)


def _check_polling(config: Fields) -> Iterator[Finding]:
    fix = "Admins: run `torchpass site publish`, and set slurm.node_state_file."
    for hidden in config.get("PrivateData", "").split(","):
        if hidden in ("nodes", "partitions"):
            yield warning("slurm", f"PrivateData={hidden} hides drains from jobs", fix)
        elif hidden == "reservations":
            yield note("slurm", "PrivateData=reservations hides coming maintenance from jobs", fix)
    if "rl_enable" in config.get("SlurmctldParameters", ""):
        yield note("slurm", "rl_enable limits each user's requests, and each job's poll makes three", fix)


def _check_additions(site: Site) -> Iterator[Finding]:
    if site.has_stale_plugin:
        text = "the plugin was built for another release of Slurm, so every sbatch complains and skips it"
        yield warning("plugin", text, "Admins: run `make -C slurm install` again.")
    elif not site.has_plugin:
        text = "sbatch has no --torchpass-spares, which jobs can do without"
        yield note("plugin", text, "Admins: `make -C slurm install` builds the plugin for this Slurm.")
    elif "lua" not in site.config.get("CliFilterPlugins", ""):
        text = "sbatch has --torchpass-spares, but no filter is there to add the nodes"
        yield warning("plugin", text, "Admins: install cli_filter.lua, and set CliFilterPlugins=lua.")
    else:
        yield ok("plugin", "sbatch has --torchpass-spares")
    program = site.config.get("HealthCheckProgram", "")
    if program in _UNSET or site.config.get("HealthCheckInterval", "0").startswith("0"):
        text = "Slurm runs no health check, so a node that a job has left as sick goes to the next job"
        fix = "Admins: set HealthCheckProgram to torchpass's health-check, and HealthCheckInterval=300."
        yield note("health", text, fix)
    else:
        yield ok("health", f"Slurm's health check is {program}")


def _check_state_file(settings: Settings) -> Iterator[Finding]:
    if path := settings.slurm.node_state_file:
        try:
            StateFile(path, settings.slurm.node_state_max_age).read([])
        except SchedulerError as failure:
            text = f"every job polls Slurm itself, since {path} is of no use: {failure}"
            yield warning("slurm", text, "Admins: keep `torchpass site publish` running.")
        else:
            yield ok("slurm", f"the node states in {path} are fresh")


def _check_queue(site: Site, name: str, own: Fields) -> Finding:
    if not (spare := site.partitions.get(name)):
        return error("queue", f"spares.partition is {name}, which Slurm does not have", "Correct that key.")
    if obstacle := why_unreachable(site.config.get("SwitchType", "")):
        fix = "Hold spares in the job itself, with --spares."
        return warning("queue", f"jobs of several nodes get no spares from the queue: {obstacle}", fix)
    if spare.get("State") != "UP":
        fix = f"Admins: scontrol update partitionname={name} state=up"
        return warning("queue", f"partition {name} is {spare.get('State')}, so no spare job starts", fix)
    if "SUSPEND" in own.get("PreemptMode", ""):
        text = "Slurm does not suspend spare jobs together with their job"
        return warning("queue", text, "Admins: use another PreemptMode, or unset spares.partition.")
    tier, own_tier = (number(each.get("PriorityTier", "")) for each in (spare, own))
    if (
        "partition_prio" in site.config.get("PreemptType", "")
        and own_tier is not None
        and (tier or 0) > own_tier
    ):
        text = f"spare jobs in partition {name} can preempt training jobs in {own['PartitionName']}"
        return warning("queue", text, f"Admins: give partition {name} PriorityTier={own_tier}.")
    return ok("queue", f"spares come from partition {name}")
