"""Which snapshot a survivor heads for when it has to leave the frames of its step loop."""

from types import SimpleNamespace
from unittest.mock import Mock

from torchpass_hpc.comms.replay import CollectiveLog
from torchpass_hpc.loop.frames import Route
from torchpass_hpc.loop.history import History
from torchpass_hpc.transparent.reentry import Place, Reentry


def test_it_heads_for_the_full_snapshot_and_donates_nothing():
    worker = Mock(replacement=None, **{"aborter.uses_nccl": False, "protection.obstacle": ""})
    history, resume_points, run = History(worker), SimpleNamespace(goal=None), object()
    reentry = Reentry(worker, history, resume_points)
    reentry.note_outermost(run)
    positions = [SimpleNamespace(resume_points=[Mock(log=CollectiveLog())]) for _ in range(2)]
    for loop, is_small in enumerate((False, True)):
        history.note((loop, 3), is_small, Route((run,), ()), Place(positions[loop], [0]))

    assert reentry.plan()
    reentry.begin()

    assert resume_points.goal is positions[0]
    assert [each.boundary for each in history.records] == [(0, 3)]
    worker.small.give_up.assert_called_once_with("")
