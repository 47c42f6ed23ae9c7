"""FP8 scales come back in a replacement, and go back in a survivor."""

import pytest


@pytest.mark.long
def test_a_killed_rank_and_its_survivor_get_the_snapshots_scales(train, reference):
    job = train(
        script="float8.py", nodes=2, options=["--snapshot-every", "4"], env={"TEST_FAULTS": "1:6:end:SIGKILL"}
    )
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("recovery_finished")] == ["live_swap"]
    assert job.results.takeovers() == {0: [], 1: [4]}
    job.results.assert_identical_but_for_repeats(reference("", "float8.py", 2), 3)
