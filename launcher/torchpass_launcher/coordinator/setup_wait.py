"""How long to wait for a replacement's set-up, which may be waiting for a rank that is past its own."""

from collections.abc import Collection

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.procedure import Attempt, AttemptFailed, Procedure

_FOR_A_COLD_INTERPRETER = 20.0
_TIMES_THE_ORIGINAL = 3
_TIMES_WHILE_TRAINING = 3
"""Waiting then costs nothing, and a spare's caches may be cold."""


class SetupOverdue(AttemptFailed):
    """A set-up beside running peers takes far longer than the one that all ranks ran together."""


def patience(job: Job) -> float:
    """While training stands still."""
    return _FOR_A_COLD_INTERPRETER + _TIMES_THE_ORIGINAL * job.setup.seconds


def wait_until_prepared(attempt: Attempt, nodes: Collection[Node], is_training: bool) -> Procedure[None]:
    job = attempt.job
    limit, began = patience(job) * (_TIMES_WHILE_TRAINING if is_training else 1), job.now
    timeout = job.settings.move.prepare_timeout
    try:
        yield from attempt.gather(nodes, m.Prepared, min(limit, timeout), "finish the set-up")
    except AttemptFailed as error:
        if type(error) is not AttemptFailed or limit >= timeout or job.now <= began + limit:
            raise
        late = wording.names(node.name for node in nodes if node.prepared_in != attempt.number)
        raise SetupOverdue(
            f"the set-up on {late} is not done after {limit:.0f} s, and took {job.setup.seconds:.1f} s "
            "with all ranks in it, so it may be waiting for another rank",
            restart_would_help=True,
        ) from None


def remember(job: Job, overdue: SetupOverdue, limit: float, restart_seconds: float) -> None:
    """If the same nodes were quick once all ranks took part, the node was not the cause."""
    if restart_seconds < limit:
        job.setup.not_alone = f"earlier, {overdue}"
        job.renew_claim(job.next_claim(job.host))
