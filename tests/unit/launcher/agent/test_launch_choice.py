"""Each call of torchpass-run in a batch script gets its own folder and snapshot back after a requeue."""

import asyncio
import os
import secrets
import stat
import time
from pathlib import Path
from unittest import mock

import pytest

from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_launcher.agent import launch_choice, step_notes
from torchpass_launcher.agent.snapshots.disk import DiskSnapshots
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir.run_dir import RunDir


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import os\nprint(os.environ['LR'], os.environ['OUT'], open('rate.txt'))\n")


class Call:
    """One call of torchpass-run, as far as the state directory sees it."""

    def __init__(self, requeues=0, job="7", state="state", resume=None, arguments=(), chain=0, **env):
        run = RunDir(Path(state).absolute(), secrets.token_hex(4))
        run.create()
        self.command = CommandLine(script="train.py", script_args=list(arguments), resume=resume, chain=chain)
        self.given = Assignment(
            job_id=job,
            run_id="none",
            state_dir=str(run.state_dir),
            run_key=run.key,
            settings=Settings(),
            scheduler="slurm",
            slots=1,
            nodes=(f"n{requeues + 1}",),
            requeues=requeues,
        )
        with mock.patch.dict(os.environ, env):
            self.assignment = launch_choice.join(self.given, self.command)
        self.variables = self.assignment.worker_variables()
        memory = mock.Mock(warm_ups={}, **{"lacking.return_value": {}})
        memory.find.side_effect = lambda _: SharedBuffer(shared_memory.create(), 0)
        self.storage = DiskSnapshots(self.assignment, self.command, memory, lambda _: None)

    def store(self, step, is_wanted=False):
        folder = self._obey(p.OpenFolder(1, 0)).path
        parts = self._obey(p.Write(1, folder, (0, step), (0,))).parts
        mark = m.SnapshotId((0, step), step, step)
        assert self._obey(p.Publish(1, folder, mark, parts, is_wanted)) == p.Published(1)
        return self

    def load(self):
        """The step, None, or the refusal."""
        reply = self._obey(p.Load(1, p.Slot(0, 0, 1, 1, 1)))
        return reply.reason if isinstance(reply, m.Refused) else reply.mark and reply.mark.step

    def train(self, first, last, *circumstances):
        notes = step_notes.StepNotes(self.assignment)
        notes.note(first, is_absolute=True)
        notes.note(last, is_absolute=True)
        notes.circumstances = frozenset(circumstances)
        notes.write()
        return self

    def _obey(self, order):
        return asyncio.run(self.storage.obey(order))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"LR": "0.001"}, {"LR": "0.1"}),
        ({"READ_BY_A_LIBRARY": "a"}, {"READ_BY_A_LIBRARY": "b"}),
        ({"arguments": ["a"]}, {"arguments": ["b"]}),
        ({"MASTER_PORT": "1"}, {"MASTER_PORT": "2"}),
        ({}, {}),
    ],
)
def test_a_launch_that_runs_again_leaves_the_next_ones_snapshot_alone(first, second):
    Call(**first).storage.finish()
    interrupted = Call(**second).store(20)

    for requeues in (1, 2):
        again = Call(requeues, **first)
        assert again.load() is None
        again.store(5).storage.finish()
        continued = Call(requeues, **second)
        assert continued.load() == 20
        assert continued.variables == interrupted.variables != again.variables


@pytest.mark.parametrize("name", ["LR", "READ_BY_A_LIBRARY", "SEED"])
def test_launches_may_be_skipped_or_run_side_by_side_in_any_order(name):
    Call(**{name: "0"}).storage.finish()
    calls = [Call(**{name: "1"}), Call(**{name: "2"})]
    for call, step in zip(calls, (10, 20), strict=True):
        call.store(step)

    later = [Call(1, **{name: value}) for value in "231"]
    assert [call.load() for call in later] == [20, None, 10]


def test_launches_that_differ_only_in_a_file_that_the_batch_script_writes_are_told_apart():
    for rate, step in (("1", 10), ("2", 20)):
        Path("rate.txt").write_text(rate)
        Call().store(step)

    assert Call(1).load() == 20


def test_a_variable_that_the_script_names_makes_another_launch(capsys):
    Call(LR="0.1").store(20)

    assert Call(1, LR="0.2").load() is None
    assert "differs in $LR" in capsys.readouterr().err
    assert Call(1, LR="0.1").load() == 20


def test_a_requeue_with_other_arguments_says_that_it_starts_afresh(capsys):
    Call(arguments=["--out", "monday"]).store(20)

    assert Call(1, arguments=["--out", "tuesday"]).load() is None
    assert "starts afresh, since its arguments" in capsys.readouterr().err
    assert Call(2, arguments=["--out", "monday"]).load() == 20
    assert Call(2, arguments=["--out", "next"]).load() is None and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "is_named"),
    [("os.getenv('DECAY')", True), ("decay: ${oc.env:DECAY,0}", True), ("DECAY = 0.1", False)],
)
def test_so_does_one_that_another_of_the_users_files_names(capsys, text, is_named):
    journal = Journal(Call(DECAY="0.1").store(20).variables["TORCHPASS_SETUP_DIR"], "0")
    journal.start_writing()
    journal.add_text("helper", text.encode())

    assert Call(1, DECAY="0.2").load() == (None if is_named else 20)
    assert ("differs in $DECAY" in capsys.readouterr().err) == is_named


def test_a_new_launch_does_not_get_the_set_up_of_a_finished_one():
    finished = Call(READ_BY_A_LIBRARY="a")
    (finished.assignment.launch_dir.setup / "source").touch()
    finished.assignment.launch_dir.mark("set-up")
    finished.storage.finish()

    folder = Call(1, READ_BY_A_LIBRARY="b").assignment.launch_dir
    assert not folder.has("set-up") and not list(folder.setup.iterdir())


@pytest.mark.parametrize(
    "value",
    [
        lambda run: f"n{run + 1}:2950{run}",
        lambda run: f"tcp://10.0.0.{run + 4}:12{run}34",
        lambda run: f"try-{run}",
        lambda run: f"try-{run or ''}",
        lambda run: str(time.time_ns() + run),
        lambda run: time.strftime("runs/%Y%m%d_%H%M%S", time.localtime(time.time() - 100 + 50 * run)),
        lambda run: time.strftime("%F %T", time.localtime(time.time() - 100 + 50 * run)),
        lambda run: time.strftime("%a %b %e %T UTC %Y", time.gmtime(time.time() - 100 + 50 * run)),
    ],
)
def test_what_changes_at_each_requeue_costs_no_snapshot(value):
    def call(run):
        others = {"MASTER_PORT": f"{run}9", "SLURM_NODELIST": f"x{run}", "TOKEN": secrets.token_hex()}
        return Call(run, OUT=value(run), **others)

    call(0).store(20)
    assert call(1).load() == 20


def test_array_tasks_that_share_a_state_directory_keep_their_own():
    for task in (1, 2):
        Call(job=f"7{task}", SLURM_ARRAY_TASK_ID=str(task)).store(task)

    assert [Call(1, f"7{task}", SLURM_ARRAY_TASK_ID=str(task)).load() for task in (2, 1)] == [2, 1]
    assert Call(0, "9", "later", "state", SLURM_ARRAY_TASK_ID="1").load() == 1


def test_an_edit_costs_a_new_job_the_snapshot_but_not_the_requeued_one():
    Call().store(20)
    Path("train.py").write_text("print('edited')")

    assert Call(1).load() == 20
    assert "another version of the script" in Call(0, "8", "later", "state").load()


def test_all_nodes_get_one_private_folder_and_seed_and_a_resumed_job_gets_a_copy():
    first = Call().store(20)
    setup = Path(first.variables["TORCHPASS_SETUP_DIR"])
    (setup / "source").write_text("text")
    assert stat.S_IMODE(setup.stat().st_mode) == 0o700
    assert launch_choice.join(first.given, first.command) == first.assignment

    later = Call(0, "8", "later", "state").variables
    assert later["TORCHPASS_SEED"] == first.variables["TORCHPASS_SEED"]
    copy = Path(later["TORCHPASS_SETUP_DIR"], "source")
    assert copy.is_relative_to(Path("later").absolute()) and copy.read_text() == "text"


def test_a_sweep_that_is_resumed_gives_the_snapshot_only_to_its_launch():
    Call(LR="1").storage.finish()
    Call(LR="2").store(20)

    assert "has finished" in Call(0, "8", "later", "state", LR="1").load()
    assert Call(0, "8", "later", "state", LR="2").load() == 20


@pytest.mark.parametrize(("state", "resume"), [("state", "state"), ("later", "state"), ("state", None)])
def test_a_snapshot_that_a_later_job_has_passed_is_refused_with_both_steps(state, resume):
    Call().store(20).train(0, 25)
    Call(0, "8", state, resume).train(20, 31)

    refusal = Call(0, "9", state, "state").load()
    assert "is of step 20, and job 8 has since reached step 31" in refusal
    Path(refusal.rpartition(" ")[2]).unlink()
    assert Call(0, "10", state, "state").load() == 20


@pytest.mark.parametrize("resume", ["state", None])
def test_a_later_job_in_the_same_state_directory_replaces_the_snapshot(resume):
    Call().store(20)
    Call(0, "8", "state", resume).train(20, 30).store(30)

    assert [path.name for path in Path("state").glob("snapshot*.json")] == ["snapshot.json"]
    assert Call(0, "9", "state", "state").load() == 30


def test_a_snapshot_that_would_undo_each_runs_work_is_passed_over_for_good():
    Call().train(0, 20).store(20)
    for requeues in (1, 2):
        assert Call(requeues).train(20, 40).load() == 20

    assert "has twice trained on from step 20" in Call(3).train(40, 60).load()
    assert "has passed over the snapshot of step 20" in Call(4).load()


@pytest.mark.parametrize(
    ("runs", "is_passed_over"),
    [
        ([["left its loop"]], True),
        ([[], []], True),
        ([[]], False),
        ([["lost its nodes", "left its loop"], ["lost its nodes"]], False),
    ],
)
def test_a_snapshot_that_makes_the_script_requeue_itself_at_once_is_passed_over(runs, is_passed_over):
    Call().train(0, 20).store(20)
    for requeues, circumstances in enumerate(runs, 1):
        Call(requeues).train(19 + requeues, 20 + requeues, "resumed", *circumstances).store(20 + requeues)

    loaded = Call(len(runs) + 1).load()
    assert "requeued as soon as it had resumed" in loaded if is_passed_over else loaded == 20 + len(runs)


@pytest.mark.parametrize(("last_stored", "is_stalled"), [(20, True), (21, False)])
def test_a_job_that_keeps_beginning_at_one_step_is_stopped(last_stored, is_stalled):
    Call().train(0, 20).store(20)
    for requeues, step in enumerate((20, 20, 20, last_stored), 1):
        call = Call(requeues)
        assert not step_notes.why_stalled(call.assignment)
        call.train(20, 21).store(step)

    assert ("has begun at step 20 4 times" in step_notes.why_stalled(Call(5).assignment)) == is_stalled
