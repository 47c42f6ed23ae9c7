"""Judges a run of tests/scripts/replicated.py."""


def recoveries(job):
    assert job.wait() == 0
    events = job.events("recovery_finished")
    return [(event["rung"], event["step"], event["steps_redone"], event["donors"]) for event in events]


def assert_exact(job, reference, features, most_repeats):
    expected = reference(features, "replicated.py", job.world_size)
    job.results.assert_identical_but_for_repeats(expected, most_repeats)
    for name in (f"{kind}{rank}.txt" for kind in ("log", "latest") for rank in range(job.world_size)):
        assert (job.directory / name).read_text() == (expected.directory / name).read_text()
