"""What --resume auto and --chain find in a state directory, and which snapshots stay there."""

import errno
import os
from pathlib import Path

import pytest

from torchpass_hpc.setup.journal import Journal
from torchpass_launcher.errors import UsageError
from torchpass_launcher.statedir import snapshot_writing, stored_snapshot
from unit.launcher.agent.test_launch_choice import Call, script  # noqa: F401


def auto(job, requeues=0, **options):
    return Call(requeues, job, resume="auto", **options)


def kept():
    return {each.step: each.folder for each in stored_snapshot.kept(Path("state"))}


def note_text(call, text):
    journal = Journal(call.variables["TORCHPASS_SETUP_DIR"], "0")
    journal.start_writing()
    journal.add_text("config", text.encode())
    return call


def test_a_training_starts_goes_on_and_is_then_left_alone():
    first = auto("7", SHELL_NOISE="a")
    assert first.load() is None
    first.store(20)

    second = auto("8", SHELL_NOISE="b")
    assert (second.load(), second.assignment.seed) == (20, first.assignment.seed)
    assert auto("8", requeues=1).load() == 20
    second.storage.finish()

    assert not second.assignment.is_finished
    assert all(auto(job, SHELL_NOISE=job).assignment.is_finished for job in ("9", "9", "10"))


def test_a_job_that_stored_nothing_hands_on_the_earlier_snapshot_with_its_own_notes():
    auto("7").store(20).train(0, 20)
    (auto("8").train(20, 31, "resumed").assignment.launch_dir.setup / "notes").touch()

    third = auto("9")
    assert third.load() == 20 and (third.assignment.launch_dir.setup / "notes").exists()


def test_a_training_that_was_started_over_does_not_get_the_older_snapshot():
    auto("7").store(20)
    Call(0, "8").assignment.launch_dir.mark("setup/trained")

    assert auto("9").load() is None


@pytest.mark.parametrize(
    ("options", "edited", "named"),
    [
        ({"arguments": ["--lr=2"]}, None, "the script's arguments"),
        ({"LR": "2"}, None, r"\$LR"),
        ({}, "train.py", "the script's code"),
        ({}, "rate.txt", "the file 'rate.txt'"),
    ],
)
@pytest.mark.parametrize("has_finished", [False, True])
def test_another_training_gets_neither_the_snapshot_nor_the_ending(options, edited, named, has_finished):
    Path("rate.txt").write_text("1")
    first = note_text(auto("7").store(20), "1")
    if edited:
        Path(edited).write_text("2")

    if has_finished:
        first.storage.finish()
        other = auto("8", **options)
        assert other.load() is None and not other.assignment.is_finished
    else:
        with pytest.raises(UsageError, match=f"of job 7, from which this launch differs in {named}"):
            auto("8", **options)
        assert list(kept()) == [20]


@pytest.mark.parametrize("name", ["LR", "READ_BY_A_LIBRARY"])
def test_a_sweep_goes_on_where_it_was(name):
    auto("7", **{name: "1"}).storage.finish()
    second = auto("7", **{name: "2"})
    assert not second.assignment.is_finished
    second.store(20)

    later = [auto("8", **{name: value}) for value in "123"]
    assert [(each.assignment.is_finished, each.load()) for each in later] == [
        (True, None),
        (False, 20),
        (False, None),
    ]


def test_a_chain_skips_its_finished_launches_and_counts_its_own_requeues():
    Call(chain=5, LR="1").storage.finish()
    folder = Call(chain=5, LR="2").store(20).assignment.launch_dir
    for mark in ("chain.0", "requeued.1", "planned.2", "chain.3"):
        folder.mark(mark)

    first, second = Call(4, chain=5, LR="1"), Call(4, chain=5, LR="2")
    assert first.assignment.is_finished and second.load() == 20
    assert (second.assignment.chained, second.assignment.planned_requeues) == (2, 3)
    assert not Call(0, "8", chain=5, LR="1").assignment.is_finished


def test_a_chain_whose_arguments_change_at_each_run_does_not_start_over():
    Call(chain=5, arguments=["--out=run-0900"]).store(20)

    with pytest.raises(UsageError, match="differs in the script's arguments"):
        Call(1, chain=5, arguments=["--out=run-1300"])


def test_the_last_three_stay_over_several_jobs_and_only_wanted_ones_after_the_end():
    auto("7").store(10).store(20)
    auto("8").store(30, is_wanted=True)
    last = auto("9").store(40)
    assert list(kept()) == [20, 30, 40] and len(os.listdir("state/snapshots")) == 3

    last.storage.finish()
    assert list(kept()) == [30] and len(os.listdir("state/snapshots")) == 1


@pytest.mark.parametrize("shortage", ["free space", "quota"])
@pytest.mark.parametrize(("goes_back", "left"), [(False, [20, 30, 40]), (True, [10, 30, 40])])
def test_an_earlier_jobs_older_snapshots_make_room(mocker, shortage, goes_back, left):
    note_text(auto("7"), "").store(10).store(20).store(30)
    later = Call(0, "8", resume=kept()[10] if goes_back else "auto")
    copy = snapshot_writing.copy_with_checksum

    def copy_within_quota(*arguments):
        if len(kept()) > 2:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return copy(*arguments)

    if shortage == "quota":
        mocker.patch.object(snapshot_writing, "copy_with_checksum", copy_within_quota)
    else:
        mocker.patch(
            "shutil.disk_usage", lambda _: mocker.Mock(total=1, free=-1 if len(kept()) > 2 else 2**40)
        )
    later.store(40)

    assert list(kept()) == left


def test_a_filesystem_that_reports_no_size_keeps_its_snapshots(mocker):
    mocker.patch("shutil.disk_usage", return_value=mocker.Mock(total=0, free=0))
    auto("7").store(10).store(20).store(30)

    assert list(kept()) == [10, 20, 30]


def test_after_going_back_auto_follows_the_new_way_and_the_old_one_is_refused():
    note_text(auto("7"), "").store(10).store(20).train(0, 20)
    note_text(auto("8"), "").train(20, 35, "resumed").store(30)

    assert Call(0, "9", resume=kept()[10]).train(10, 12, "resumed").load() == 10
    assert auto("10").load() == 10
    assert "job 9 has since gone back to step 10" in Call(0, "11", resume=kept()[20]).load()


def test_a_snapshot_that_has_been_deleted_is_refused_by_name():
    call = Call().store(10)
    folder = kept()[10]
    call.store(20).store(30).store(40)

    with pytest.raises(UsageError, match=r"snapshots\.keep"):
        Call(0, "8", resume=folder)
