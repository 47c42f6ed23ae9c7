"""A replacement has touched its heap before the job pauses for it."""


def test_a_replacements_first_step_needs_no_fresh_memory(train, reference):
    job = train("", holds=[3], script="hungry.py", nodes=2)
    assert job.migrate("n2").returncode == 0
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    assert job.results.takeovers() == {0: [], 1: [4]}
    job.results.assert_identical_to(reference("", "hungry.py", 2))
    fresh = [note["fresh"] for note in job.results.notes(1, "memory")]
    assert fresh[0] > 48e6
    assert fresh[4] < 16e6
