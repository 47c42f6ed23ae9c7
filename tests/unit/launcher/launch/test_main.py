"""The launcher hears how the job ended from the coordinator, or reads it in the state directory."""

import asyncio

from msgspec.structs import replace

from torchpass_launcher.config import command_line
from torchpass_launcher.launch.main import Launcher
from torchpass_launcher.protocol.messages import Outcome
from torchpass_launcher.statedir.run_dir import RunDir
from unit.launcher.agent.leader.test_scheduler_link import ASSIGNMENT


def test_an_outcome_that_arrives_while_the_state_directory_has_none_is_kept(tmp_path, mocker):
    assignment = replace(ASSIGNMENT, state_dir=str(tmp_path))
    launcher = Launcher(assignment, command_line.parse(["train.py"], {}), [])
    connection = mocker.Mock()
    mocker.patch.object(
        RunDir, "wait_for_end", side_effect=lambda _: launcher._take(Outcome(0, ""), connection, connection)
    )
    launcher._was_coordinated = True

    asyncio.run(launcher._wait_for_children())

    assert launcher._conclude() == 0
