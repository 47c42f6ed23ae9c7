"""A spare job's options, from what a real Slurm with slurmdbd said of two jobs."""

import json

import pytest

from support.paths import RECORDINGS
from torchpass_launcher.scheduler.spare_jobs import shape_options

JOBS = json.loads((RECORDINGS / "slurm_descriptions.json").read_text())["descriptions"]


@pytest.mark.parametrize(
    ("job", "account", "qos"), [("default", "general", "standard"), ("chosen", "vision", "urgent")]
)
def test_a_spare_gets_the_jobs_account_and_qos_whatever_its_name_and_comment_say(job, account, qos):
    one_node = ["--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--mem=0", "--gres=gpu:2"]
    assert shape_options(JOBS[job]) == [*one_node, f"--account={account}", f"--qos={qos}"]
