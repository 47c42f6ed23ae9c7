"""A job's Comment in Slurm, which it shares with its owner and with the site's tools."""

import json
import re

from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.jobs import own_rows

_OURS = re.compile(r"(?:^|; )torchpass: (?:spares=\S+ vacated=\S+|ended: .*)\Z")


def set_comment(job_id: str, selector: str, ours: str) -> None:
    """After the owner's own text. JSON gets nothing, not even a key: its reader may know all its keys."""
    before = _read(job_id)
    owners = _owners_part(before)
    after = owners if _is_json(owners) else "; ".join(filter(None, [owners, f"torchpass: {ours}"]))
    if after != before:
        commands.run(["scontrol", "update", f"jobid={selector}", f"comment={after}"])


def owners_comment(job_id: str) -> str:
    return _owners_part(_read(job_id))


def has_our_part(comment: str) -> bool:
    return bool(_OURS.search(comment))


def _read(job_id: str) -> str:
    return next((text for (text,) in own_rows(job_id, ["Comment"]) if text != "(null)"), "")


def _owners_part(comment: str) -> str:
    return comment if _is_json(comment) else _OURS.sub("", comment)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
