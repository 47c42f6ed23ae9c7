"""A failure that leaves no snapshot to go on from, or no training to do."""

import json
import re

import pytest
import torch

from support.local_job import Launch, site_settings
from support.training import SCRIPTS

SCRIPT = SCRIPTS / "transparent" / "restarting.py"
UNPROTECTED = "--no-transparent"
long = pytest.mark.long


def lines(job, start):
    return [line for line in job.stdout.splitlines() if line.startswith(start)]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    directory = tmp_path_factory.mktemp("torchrun")
    job = Launch(directory, "torchrun", "--standalone", "--nproc-per-node=2", SCRIPT)
    try:
        job.wait()
    finally:
        job.kill()
    assert len(lines(job, "result")) == 1
    return lines(job, "result")


@pytest.fixture
def start(launch, tmp_path):
    def start(features, *options, cold_restart="auto"):
        env = {"TEST_FEATURES": features} | site_settings(tmp_path, recovery={"cold_restart": cold_restart})
        return launch(
            "torchpass-run", "--standalone", "--nnodes", 2, "--spares", 0, *options, SCRIPT, env=env
        )

    return start


def assert_files_are_the_first_runs(job, step):
    assert torch.load(job.directory / "out/last.pt")["step"] == step
    assert sorted(path.name for path in job.directory.glob("out/*")) == ["config.json", "last.pt", "log.0"]
    assert json.loads((job.directory / "out/config.json").read_text()) == {"has_checkpoint": False}


@pytest.mark.parametrize(
    ("features", "options", "why"),
    [
        ("", [UNPROTECTED], "has loaded no checkpoint that this job wrote"),
        pytest.param("clears", [UNPROTECTED], "has loaded no checkpoint that this job wrote", marks=long),
        pytest.param("cannot_resume", [UNPROTECTED], "it has failed in its set-up", marks=long),
        pytest.param("clears", ["--snapshot-every", 0], "has loaded no check", marks=long),
    ],
)
def test_a_script_that_would_start_over_is_stopped_with_its_files_untouched(start, features, options, why):
    job = start(f"{features} killed_at_25", *options)

    assert job.wait() == 1
    assert [event["kind"] for event in job.events("worker_fault")] == ["killed"]
    assert why in job.events("job_ended")[0]["reason"] and not job.events("recovery_finished")
    assert (len(lines(job, "set-up")), len(lines(job, "step 0"))) == (2, 2)
    assert ("not to my liking" in job.stderr) == (features == "cannot_resume")
    assert_files_are_the_first_runs(job, 19)


@pytest.mark.parametrize(
    "options", [[UNPROTECTED], pytest.param(["--snapshot-every", 0], marks=long)], ids=str
)
def test_a_script_whose_first_rank_loads_its_checkpoint_goes_on(start, expected, options):
    job = start("resumes killed_at_12 killed_at_22 killed_at_32", *options)

    assert job.wait() == 0
    recoveries = job.events("recovery_finished")
    assert [event["rung"] for event in recoveries] == ["cold_restart"] * 3
    assert all(f"from its checkpoint {job.directory}/out/last.pt" in each["reason"] for each in recoveries)
    assert [len(lines(job, text)) for text in ("set-up", "step 0", "step 30")] == [8, 2, 4]
    assert lines(job, "result") == expected
    assert json.loads((job.directory / "out/config.json").read_text()) == {"has_checkpoint": True}


@long
@pytest.mark.parametrize(
    ("options", "setting", "said"),
    [
        (["--max-restarts", 1], "auto", "--max-restarts allows (1 of 1)"),
        ([], "always", "cold_restart allows"),
    ],
)
def test_a_restart_that_the_user_allows_says_that_it_starts_again(start, expected, options, setting, said):
    job = start("killed_at_25", UNPROTECTED, *options, cold_restart=setting)

    assert job.wait() == 0
    (recovery,) = job.events("recovery_finished")
    assert recovery["rung"] == "cold_restart" and "starts again from its first line" in recovery["reason"]
    assert said in recovery["reason"]
    assert (len(lines(job, "step 0")), lines(job, "result")) == (4, expected)


@pytest.mark.parametrize(
    ("moment", "options", "status"),
    [
        ("exit", [UNPROTECTED, "--max-restarts", 3], 1),
        pytest.param("exit", [], 1, marks=long),
        pytest.param("end", [UNPROTECTED], 1, marks=long),
        pytest.param("end", [], 75, marks=long),
    ],
)
def test_a_crash_after_training_reruns_nothing(start, expected, moment, options, status):
    job = start(f"resumes killed_at_{moment}", *options)

    assert job.wait() == status
    assert re.search("killed by SIGKILL.*nothing runs again", job.events("job_ended")[0]["reason"])
    assert (len(lines(job, "set-up")), len(lines(job, "step 34")), lines(job, "result")) == (2, 2, expected)
    assert len(job.events("snapshot_stored")) == (status == 75)
    assert_files_are_the_first_runs(job, 29)
