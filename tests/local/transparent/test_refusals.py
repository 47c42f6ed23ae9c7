"""What transparent mode cannot carry is named in the first steps, and the script trains all the same."""

import re
import shutil

import pytest

from support.training import SCRIPTS

ENV = {"PYTHONPATH": str(SCRIPTS)}
SCRIPT = "transparent/refused.py"
long = pytest.mark.long


def line_of(text):
    lines = (SCRIPTS / SCRIPT).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


@pytest.mark.parametrize(
    ("feature", "reason", "line"),
    [
        ("generator", r"`stream` \(\S+ line {}\) is a live generator .*; make it a function", "stream = "),
        pytest.param("native", r"`checksum` \(\S+ line {}\) is a _hashlib.HASH", "checksum = ", marks=long),
        pytest.param("queue", r"`inbox` \(\S+ line {}\) is a queue.Queue", "inbox = ", marks=long),
        pytest.param("history", r"`carried_over` \(\S+ line {}\) takes its autograd", "extra, ", marks=long),
        pytest.param("earlier_epoch", r"`model` \(\S+ line {}\) is a Distrib", "toy.network()", marks=long),
        pytest.param("comprehension", r"trains at \S+ line {}, but not in a loop", ".step()", marks=long),
        pytest.param("sweep", r"line {} runs several training loops", "scores = ", marks=long),
    ],
)
def test_it_is_named_and_falls_back_on_a_cold_restart(train, reference, feature, reason, line):
    faults = {"TEST_FAULTS": "1:8:optimizer:SIGKILL"}
    options = ["--max-restarts", 1]
    job = train(feature, [5], SCRIPT, nodes=2, options=options, env=ENV | faults)
    done = job.migrate("n1")

    assert done.returncode == 1 and re.search(reason.format(line_of(line)), done.stderr)
    assert job.wait() == 0
    assert re.search(reason.format(line_of(line)), job.events("unprotected")[0]["reason"])
    assert not job.events("move_finished")
    assert not job.events("protected") or feature in ("earlier_epoch", "sweep")  # Its first loop is.
    assert [event["rung"] for event in job.events("recovery_finished")] == ["cold_restart"]
    job.results.assert_identical_but_for_repeats(reference(feature, SCRIPT, 2, **ENV), 9)


def test_a_cache_of_augmented_samples_ends_the_protection_before_any_move(train, reference):
    script, env = "transparent/cached_samples.py", ENV | {"CACHES_DRAWS": "1"}
    job = train("", [], script, nodes=2, env=env)

    assert job.wait() == 0
    assert "keep `dataset.cache`" in job.events("unprotected")[0]["reason"]
    job.results.assert_identical_to(reference("", script, 2, **env))


@long
def test_a_replacement_that_would_run_edited_code_for_want_of_the_stored_text_is_turned_down(
    train, reference, tmp_path
):
    script = shutil.copytree(SCRIPTS / "transparent", tmp_path / "code") / "while_true.py"
    job = train("", [3, 8], script, nodes=2, env=ENV)
    job.wait_until_held()
    script.write_text("# A comment changes nothing.\n" + script.read_text())
    assert job.migrate("n1").returncode == 0
    job.wait_until_held()
    (texts,) = job.state_dir.glob("**/v1/texts")
    shutil.rmtree(texts)
    script.write_text(script.read_text().replace(".square()", ".abs()"))
    done = job.migrate("n2")

    assert done.returncode == 1 and "while_true.py has been edited since the job began" in done.stderr
    assert job.wait() == 0
    job.results.assert_identical_to(reference("", "transparent/while_true.py", 2, **ENV))


@long
def test_a_replacement_whose_state_differs_from_the_leavers_cancels_the_move(train, reference):
    job = train("urandom", [5], SCRIPT, nodes=2, env=ENV)
    done = job.migrate("n1")

    assert done.returncode == 1 and re.search(r"`table` .* is large, .* it is different here", done.stderr)
    assert job.wait() == 0
    assert job.events("move_cancelled") and job.results.takeovers() == {0: [], 1: []}
    job.results.assert_identical_to(reference("urandom", SCRIPT, 2, **ENV))
