"""Snapshots on request, --resume auto, going back to an earlier snapshot, and taking the weights from one."""

import json
import runpy
import signal

import pytest
import torch

from support.local_job import site_settings
from support.training import SCRIPTS

SCRIPT = SCRIPTS / "transparent" / "long_run.py"
STEPS = 200


@pytest.fixture
def start(launch, tmp_path):
    def start(*flags, layout="ddp", name="launcher"):
        env = {"TEST_STEP_SECONDS": "0.5", "TORCHPASS_SNAPSHOT_EVERY": "auto", "OMP_NUM_THREADS": "1"}
        env |= site_settings(tmp_path, snapshots={"keep": 2})
        options = ["--standalone", "--nproc-per-node", 4 if layout == "2d" else 2, "--transparent"]
        options += ["--state-dir", ".torchpass/run", *flags]
        return launch("torchpass-run", *options, SCRIPT, layout, STEPS, env=env, name=name)

    return start


@pytest.fixture
def expected(launch, tmp_path):
    """The logs of a run under torchrun."""
    (directory := tmp_path / "reference").mkdir()
    (directory / "hurry").touch()
    job = launch("torchrun", "--standalone", "--nproc-per-node", 2, SCRIPT, "ddp", STEPS, directory=directory)
    assert job.wait() == 0
    return logs(job)


def logs(job):
    return {path.name: path.read_text().splitlines() for path in job.directory.glob("losses*.log")}


def train_a_little(job):
    before = len(logs(job).get("losses0.log", ()))
    job.wait_for(lambda: len(logs(job).get("losses0.log", ())) > before + 1, "two more steps")


def store(job):
    train_a_little(job)
    done = job.torchpass("snapshot", job.state_dir)
    assert done.returncode == 0, done.stderr
    return done.stdout


def listed(job):
    return json.loads(job.torchpass("snapshot", job.state_dir, "--list", "--json").stdout)


def test_one_command_line_starts_goes_on_and_then_does_nothing(start, expected, tmp_path):
    first = start("--resume", "auto")
    train_a_little(first)
    refused = first.torchpass("snapshot", first.state_dir, "--requeue")
    assert refused.returncode == 1 and "the job trains on: only a batch job" in refused.stderr
    twin = start("--resume", "auto", name="twin")
    assert twin.wait() == 2 and "is still running this training" in twin.stderr
    train_a_little(first)
    first.process.send_signal(signal.SIGTERM)
    assert first.wait() == 1

    (tmp_path / "hurry").touch()
    second = start("--resume", "auto", name="second")
    assert second.wait() == 0
    third = start("--resume", "auto", name="third")
    assert third.wait() == 0

    asked, at_signal = (event["step"] for event in third.events("snapshot_stored"))
    assert asked < at_signal and [event["step"] for event in third.events("resumed")] == [at_signal]
    assert "this training has finished" in third.stderr and not third.stdout
    assert logs(third) == expected and listed(third) == []


@pytest.mark.long
def test_going_back_to_an_earlier_snapshot_takes_the_files_back_too(start, expected, tmp_path):
    first = start()
    answers = [store(first) for _ in range(3)]
    first.process.send_signal(signal.SIGINT)
    first.wait()
    earlier, latest = listed(first)
    assert earlier["folder"] in answers[1] and latest["folder"] in answers[2]
    second = start("--resume", "auto", name="second")
    second.wait_for(lambda: second.events("resumed"), "the second job to resume")
    train_a_little(second)
    second.process.send_signal(signal.SIGINT)
    second.wait()

    (tmp_path / "hurry").touch()
    third = start("--resume", earlier["folder"], name="third")
    assert third.wait() == 0

    assert [event["step"] for event in third.events("resumed")] == [latest["step"], earlier["step"]]
    assert logs(third) == expected
    assert listed(third) == [earlier, latest]


@pytest.mark.long
@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "2d"])
def test_the_weights_of_a_snapshot_load_into_the_bare_model(start, layout, tmp_path):
    job = start(layout=layout)
    store(job)
    job.process.send_signal(signal.SIGINT)
    job.wait()
    (snapshot,) = listed(job)

    done = job.torchpass("weights", snapshot["folder"], "weights.pt")
    if layout == "ddp":  # Only then has the script a second model.
        assert done.returncode == 2 and "self.model" in done.stderr and "self.teacher" in done.stderr
        done = job.torchpass("weights", job.state_dir, "weights.pt", "--model", "self.model")

    assert done.returncode == 0, done.stderr
    script = runpy.run_path(str(SCRIPT))
    (net := script["Net"]()).load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    step, _, digest = logs(job)["losses0.log"][snapshot["step"] - 1].split()
    assert (int(step), digest) == (snapshot["step"], script["digest"](net.state_dict()))
