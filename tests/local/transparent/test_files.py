"""The job's files after real faults. tests/unit/library/guard has the write guard's cases one by one."""

import pytest

from support.training import SCRIPTS

ENV = {"PYTHONPATH": str(SCRIPTS)}
SCRIPT = "transparent/node_disk.py"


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
