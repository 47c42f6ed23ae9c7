"""The launcher hears how the job ended from the coordinator, or reads it in the state directory."""

import asyncio
import os
import signal

import pytest
from msgspec.structs import replace

from support.training import events
from torchpass_launcher.config import command_line
from torchpass_launcher.coordinator.events import Requeued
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


@pytest.mark.parametrize("has_next_run_begun", [False, True])
@pytest.mark.parametrize(
    ("answer", "status", "ended_by"), [(Requeued(), 75, "requeue"), (Requeued("refused"), 1, "signal")]
)
def test_it_records_a_requeue_for_a_killed_coordinator_but_never_in_the_next_run(
    tmp_path, mocker, answer, status, ended_by, has_next_run_begun
):
    assignment = replace(ASSIGNMENT, state_dir=str(tmp_path))
    launcher = Launcher(assignment, command_line.parse(["train.py"], {}), [])
    assignment.run_dir.create()
    os.utime(assignment.run_dir.path / "secret", (0, 0))
    if has_next_run_begun:
        RunDir(tmp_path, "next").create()

    launcher._on_signal(signal.SIGTERM)
    launcher._answer(mocker.Mock(), answer)

    assert launcher._conclude() == status
    endings = [event["ended_by"] for event in events(tmp_path, "job_ended")]
    assert endings == ([] if has_next_run_begun else [ended_by])
