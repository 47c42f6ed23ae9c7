"""From verify's command line to that of its jobs."""

import pytest

from torchpass_launcher.errors import UsageError
from torchpass_launcher.verify.command import run
from torchpass_launcher.verify.job import prepare, take_flags

THREE_NODES = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "SLURMD_NODENAME": "n1"}


def test_flags_after_the_scripts_name_are_its_own():
    words = ["--json", "--nnodes", "2", "--steps=5", "-m", "train", "--steps", "9", "--json"]
    assert take_flags(words, {"steps": True, "json": False}) == (
        {"json": "", "steps": "5"},
        ["--nnodes", "2", "-m", "train", "--steps", "9", "--json"],
    )


def test_a_batch_scripts_line_neither_resumes_nor_requeues_nor_alerts(tmp_path):
    (config := tmp_path / "site.yaml").write_text("monitoring: {hook: [page]}\nheartbeat: {timeout: 7}")
    flags = ["--resume", "auto", "--chain=3", "--state-dir", "state", "--site-config", str(config)]
    job = prepare([*flags, "--", "train.py", "--resume", "x"], {})
    assert job.options == ["--max-restarts=0", "--standalone", "--spares=1"]
    assert job.script == ["train.py", "--resume", "x"]
    assert (job.settings["monitoring"]["hook"], job.settings["heartbeat"]["timeout"]) == (None, 7)
    assert job.environment["WANDB_MODE"] == "offline"


@pytest.mark.parametrize(("flags", "nodes"), [([], 2), (["--spares", "2"], 1), (["--nnodes", "2"], 2)])
def test_in_an_allocation_it_uses_the_nodes_and_holds_one_back(flags, nodes):
    job = prepare([*flags, "train.py"], THREE_NODES)
    assert (job.nodes, job.place.is_on_nodes) == (nodes, True)


def test_an_allocation_without_a_spare_is_refused():
    with pytest.raises(UsageError, match="verify needs a spare"):
        prepare(["--nnodes", "3", "train.py"], THREE_NODES)


@pytest.mark.parametrize("words", [[], ["--steps"], ["--steps", "3", "t.py"], ["--steps", "x", "t.py"]])
def test_bad_usage(words):
    with pytest.raises(UsageError):
        run(words)
