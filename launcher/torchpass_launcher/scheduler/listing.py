"""All users' jobs, as far as Slurm shows them to the caller."""

import time
from dataclasses import dataclass
from pathlib import Path

from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.jobs import read_hostlist

_COLUMNS = ["JobID", "UserID", "Account", "Partition", "NodeList", "BatchHost", "Name", "Comment", "WorkDir"]


@dataclass(frozen=True)
class ListedJob:
    id: str
    uid: int
    account: str
    partition: str
    nodes: list[str]
    batch_host: str
    name: str
    comment: str
    work_dir: Path


def list_jobs(*filters: str) -> list[ListedJob]:
    """`filters` are squeue's options. Raises SchedulerError if Slurm cannot be asked."""
    rows = commands.table(["squeue", *filters], _COLUMNS, is_of_others=True)
    cleaned = (["" if cell == "(null)" else cell for cell in row] for row in rows)
    return [
        ListedJob(
            job, int(uid), account, partition, read_hostlist(nodes), host, name, comment, Path(directory)
        )
        for job, uid, account, partition, nodes, host, name, comment, directory in cleaned
    ]


def accounted_directories(since: float, until: float, uid: int | None) -> set[tuple[int, Path]]:
    """Who ran jobs where. Empty if the cluster keeps no accounts."""
    start, end = (
        time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(max(0.0, min(each, time.time()))))
        for each in (since, until)
    )
    sacct = ["sacct", "--allusers" if uid is None else f"--uid={uid}", "--allocations", "--noheader"]
    try:
        output = commands.run(
            [*sacct, "--parsable2", f"--starttime={start}", f"--endtime={end}", "--format=UID,WorkDir"]
        )
    except SchedulerError as error:
        if "accounting storage is disabled" in str(error):
            return set()
        raise
    rows = (line.partition("|") for line in set(output.split("\n")))
    return {(int(user), Path(path)) for user, _, path in rows if user.isdecimal() and len(user) < 11 and path}
