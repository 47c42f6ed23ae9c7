"""The job's files after real faults. tests/unit/library/guard has the write guard's cases one by one."""

import os
import re
import shlex
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from support.agents import kill_agents, lose_while_held
from support.disks import Disk
from support.guarded import output_of
from support.training import SCRIPTS

ENV = {"PYTHONPATH": str(SCRIPTS)}
SCRIPT = "transparent/node_disk.py"
EFFECTS = "transparent/side_effects.py"


@pytest.mark.long
def test_a_set_up_that_wants_a_new_folder_and_data_on_its_node_is_moved_and_replayed(train, reference):
    options = ["--transparent", "--snapshot-every", 10]
    job = train(
        "", [3], SCRIPT, nodes=1, nproc=2, options=options, env=ENV | {"TEST_FAULTS": "1:16:end:SIGKILL"}
    )
    done = job.migrate("n1")
    assert done.returncode == 0, done.stderr

    assert job.wait() == 0 and job.results.strikes() == 1
    (move,), (recovery,) = job.events("move_finished"), job.events("recovery_finished")
    assert (move["rung"], recovery["rung"]) == ("live_swap", "live_swap") and recovery["steps_redone"] > 5
    assert len(list(job.directory.glob("disk*/data.pt"))) == 2
    expected = reference("", SCRIPT, 2, **ENV)
    job.results.assert_identical_but_for_repeats(expected, 7)
    assert (job.directory / "out/log").read_text() == (expected.directory / "out/log").read_text()


@pytest.fixture
def start(train):
    def start(features="", holds=(), faults="", options=()):
        env = ENV | {"TEST_FAULTS": faults}
        return train(features, holds, EFFECTS, nodes=2, options=["--transparent", *options], env=env)

    return start


def assert_recovered(job, expected):
    assert job.wait() == 0
    (recovery,) = job.events("recovery_finished")
    assert recovery["rung"] == "live_swap"
    job.results.assert_identical_but_for_repeats(expected, 4)
    assert output_of(job) == output_of(expected)


@pytest.mark.long
def test_writes_through_mappings_are_made_once_and_made_up_names_leave_no_second_folder(start, reference):
    job = start("mappings names", faults="1:10:end:SIGKILL", options=["--snapshot-every", 4])
    assert_recovered(job, reference("mappings names", EFFECTS, 2, **ENV))
    assert job.results.strikes() == 1 and job.events("recovery_finished")[0]["steps_redone"] >= 3
    assert not list(job.state_dir.glob("launches/*/setup/leftovers"))


@pytest.mark.long
def test_lines_that_a_lost_node_had_not_sent_are_written_again(start, reference):
    job = start(holds=[5])
    job.wait_until_held()
    os.truncate(job.directory / "out/1/log", len("header\nstep 0\nstep 1\nst"))
    lose_while_held(job, "n2")
    assert_recovered(job, reference("", EFFECTS, 2, **ENV))


@pytest.mark.long
def test_a_line_appears_once_though_the_state_directory_is_full(start, reference, tmp_path):
    with Disk(tmp_path / "disk") as disk:
        job = start(holds=[2], faults="1:7:end:SIGKILL", options=["--state-dir", disk.path])
        job.wait_until_held()
        for segment in disk.path.glob("launches/*/setup/v1/changes/*/*"):
            segment.unlink()  # Its last block has room for more.
        disk.fill()
        job.let_go()
        assert job.wait() == 0 and job.results.strikes() == 1
    assert "cannot be noted in the state directory (No space" in job.stderr
    assert job.stderr.count("recovered by a live swap") == 1
    job.results.assert_identical_but_for_repeats(expected := reference("", EFFECTS, 2, **ENV), 1)
    assert output_of(job) == output_of(expected)


@pytest.mark.long
def test_the_job_stops_where_a_row_would_be_inserted_twice(start):
    job = start("rows", holds=[5], faults="1:5:end:SIGKILL")
    job.wait_until_held()
    with closing(sqlite3.connect(path := job.directory / "out/1/db", isolation_level=None)) as database:
        database.execute("insert into steps values ('other')")
        job.let_go()
        assert job.wait() == 75 and job.results.strikes() == 1
        assert [row for (row,) in database.execute("select * from steps")] == [*range(6), "other"]
    assert f"the changes to {path} cannot be undone" in job.stderr.splitlines()[-1]
    assert [event["step"] for event in job.events("snapshot_stored")] == [5]
    logs = "".join(each.read_text() for each in job.state_dir.glob("n?.log"))
    cut = re.findall(r"not repeated are kept in (\S+/1/log.cut)", logs)
    assert [Path(each).read_text() for each in cut] == ["step 5\n"]
    assert not job.events("recovery_finished")


@pytest.mark.long
def test_the_job_stops_if_a_node_is_lost_whose_changes_could_not_be_noted(start, tmp_path):
    with Disk(tmp_path / "disk") as disk:
        job = start("rows", holds=[5], options=["--state-dir", disk.path])
        job.wait_until_held()
        disk.fill()
        kill_agents(job, "n2")
        job.let_go()
        assert job.wait() == 1
    assert "as the state directory has failed" in job.stderr.splitlines()[-1]
    assert "n2 is lost" in job.stderr and "recovered" not in job.stderr


@pytest.mark.long
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_resumed_job_repeats_steps_that_have_rotated_checkpoints(train, reference, is_edited):
    def start(holds=(), earlier=None):
        flag = earlier and re.search(r"run torchpass-run again with (--resume \S+)", earlier.stderr)[1]
        options = ["--transparent", "--snapshot-every", 10, *shlex.split(flag or "")]
        env = ENV | {"TORCHPASS_LEAVE": "HOLDS"}
        return train("checkpoints rows", holds, EFFECTS, nodes=2, spares=0, options=options, env=env)

    lose_while_held(job := start(holds=[9]), "n2")
    assert job.wait() == 75 and [event["step"] for event in job.events("snapshot_stored")] == [6]
    if is_edited:
        time.sleep(1.1)  # An edit within a second of the job's last write counts as its own.
        (count := job.directory / "out/0/count").write_text("0")
        job = start(earlier=job)
        assert job.wait() == 75 and f"{count} cannot be undone, as it has been changed" in job.stderr
        assert count.read_text() == "0"
    job = start(earlier=job)
    assert job.wait() == 0 and job.events("resumed")[-1]["step"] == 6
    if not is_edited:
        found, expected = (
            [each for each in output_of(run) if not each[0].endswith("db")]
            for run in (job, reference("checkpoints rows", EFFECTS, 2, **ENV))
        )
        assert found == expected
    with closing(sqlite3.connect(job.directory / "out/0/db")) as database:
        rows = [row for (row,) in database.execute("select * from steps")]
    assert rows == list(range(len(rows))) and len(rows) > 10


FAILS_FOR_GOOD = """
import os, signal, torch
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
for step in range(30):
    if step == 25 or os.path.exists("failing"):
        os.makedirs("failing", exist_ok=True)
        os.kill(os.getpid(), signal.SIGKILL)
    weight.sum().backward()
    optimizer.step()
    if step % 10 == 9:
        torch.save(step, f"{step}.pt")
"""


def test_a_job_that_stops_during_its_replay_still_has_its_checkpoints(launch, tmp_path):
    (tmp_path / "train.py").write_text(FAILS_FOR_GOOD)
    job = launch("torchpass-run", "--standalone", "--snapshot-every", 100, "train.py")

    assert job.wait() != 0
    assert job.events("recovery_finished")[0]["step"] < 9 and "put back 2 files" in job.stderr
    assert sorted(each.name for each in tmp_path.glob("*.pt")) == ["19.pt", "9.pt"]


def test_a_script_that_starts_over_finds_the_checkpoints_that_a_recovery_had_removed(launch, tmp_path):
    resume = """
import glob, os
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    print("found", *sorted(glob.glob("*.pt")))
    raise SystemExit
"""
    fails = FAILS_FOR_GOOD.replace("step == 25 or ", "step == 25 or step == 2 and ").replace(
        'exists("failing"):', 'exists("failing"):\n        assert step == 25'
    )
    (tmp_path / "train.py").write_text(resume + fails)
    job = launch("torchpass-run", "--standalone", "--snapshot-every", 100, "--max-restarts", 1, "train.py")

    assert job.wait() == 0
    assert job.events("recovery_finished")[0]["step"] < 9
    assert [each["rung"] for each in job.events("restart")] == ["cold_restart"]
    assert "found 19.pt 9.pt" in job.stdout


KILLED_IN_SAVE = """
import os, signal, torch
class Dies:
    def __reduce__(self):
        if step == 20 and not os.path.exists("struck"):
            os.mkdir("struck")
            os.kill(os.getpid(), signal.SIGKILL)
        return int, ()
weight, start = torch.zeros(1, requires_grad=True), 0
optimizer = torch.optim.SGD([weight], 1.0)
if os.path.exists("last.pt"):
    weight.data, start, _ = torch.load("last.pt", weights_only=False)
for step in range(start, 30):
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.step()
    if step % 10 == 0:
        torch.save((weight.data, step + 1, Dies()), "last.pt")
print("result", weight.item(), torch.load("last.pt", weights_only=False)[1])
"""


def test_a_checkpoint_that_a_killed_worker_has_torn_does_not_reach_the_resume_code(launch, tmp_path):
    (tmp_path / "train.py").write_text(KILLED_IN_SAVE)
    job = launch("torchpass-run", "--standalone", "--snapshot-every", 3, "train.py")

    assert job.wait() == 0 and (tmp_path / "struck").exists()
    assert [each["rung"] for each in job.events("recovery_finished")] == ["warm_restart"]  # No rank survives.
    assert "result -30.0 21" in job.stdout
