"""Recording a collective waits for it, so the set-up of a script without the library is not recorded."""

import pytest
import torch

from torchpass_hpc.comms import intercept, replay
from torchpass_hpc.setup import process
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.setup.sources import Sources
from torchpass_hpc.worker import collective_replay


@pytest.mark.parametrize(
    ("text", "is_dormant", "is_recorded"),
    [("import torch", True, False), ("import torchpass_hpc", True, True), ("import torch", False, True)],
)
def test_only_a_script_that_may_be_protected_is_recorded(mocker, tmp_path, text, is_dormant, is_recorded):
    (script := tmp_path / "train.py").write_text(text)
    (sources := Sources(Journal("", "0"))).load(str(script))
    mocker.patch.object(process, "sources", return_value=sources)
    mocker.patch.object(collective_replay, "Groups")
    mocker.patch.object(replay, "_signature")
    push = mocker.spy(intercept, "push")
    connection, work = mocker.Mock(is_dormant=is_dormant, **{"welcome.record_limit": 1000}), mocker.Mock()

    setup = collective_replay.CollectiveReplay(connection, mocker.Mock(obstacle=""), None, mocker.Mock())
    returned = push.call_args.args[0](
        intercept.Call("allreduce_", {"tensors": [torch.ones(1)]}, lambda: work)
    )
    recorded = setup.end()

    assert returned is work
    assert work.wait.called == bool(recorded.entries) == is_recorded
    assert ("imports torchpass_hpc" in recorded.gap) != is_recorded
