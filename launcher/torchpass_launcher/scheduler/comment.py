"""The job's Comment, which shows admins the nodes that it holds without training on them."""

import re
from collections.abc import Sequence

from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.jobs import own_rows, read_job

_OURS = re.compile(r"(?:^|; )torchpass: (?:spares=\S+ vacated=\S+|ended: .*)\Z")


def show_idle_nodes(job_id: str, spares: Sequence[str], vacated: Sequence[str]) -> None:
    """After the owner's own comment. Nodes that the job no longer holds are left out."""
    job = read_job(job_id)
    spare_list, vacated_list = (
        ",".join(node for node in nodes if node in job.nodes) or "none" for nodes in (spares, vacated)
    )
    _show(job_id, job.selector, f"spares={spare_list} vacated={vacated_list}")


def show_ending(job_id: str, reason: str) -> None:
    _show(job_id, read_job(job_id).selector, f"ended: {reason}")


def _show(job_id: str, selector: str, ours: str) -> None:
    before = next((text for (text,) in own_rows(job_id, ["Comment"]) if text != "(null)"), "")
    parts = [_OURS.sub("", before), f"torchpass: {ours}"]
    if (after := "; ".join(filter(None, parts))) != before:
        commands.run(["scontrol", "update", f"jobid={selector}", f"comment={after}"])
