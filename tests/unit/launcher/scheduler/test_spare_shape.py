"""A spare job's options, from what a real Slurm with slurmdbd said of two jobs."""

import json

import pytest

from support.paths import RECORDINGS
from torchpass_launcher.config.settings import SparesSettings
from torchpass_launcher.scheduler.spare_jobs import shape_options, site_options, why_unreachable

JOBS = json.loads((RECORDINGS / "slurm_descriptions.json").read_text())["descriptions"]


@pytest.mark.parametrize(
    ("job", "account", "qos"), [("default", "general", "standard"), ("chosen", "vision", "urgent")]
)
def test_a_spare_gets_the_jobs_account_and_qos_whatever_its_name_and_comment_say(job, account, qos):
    one_node = ["--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--mem=0", "--gres=gpu:2"]
    assert shape_options(JOBS[job]) == [*one_node, f"--account={account}", f"--qos={qos}"]


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("OverSubscribe=NO", ["--exclusive"]),
        ("OverSubscribe=USER", ["--exclusive=user"]),
        ("OverSubscribe=YES", []),
        ("OverSubscribe=NO Exclusive=NO", []),
        ("OverSubscribe=NO Exclusive=NODE", ["--exclusive"]),
        ("OverSubscribe=NO Exclusive=MCS", ["--exclusive=mcs"]),
    ],
)
def test_a_spare_shares_its_node_as_the_job_does(shown, expected):
    options = shape_options(JOBS["default"].replace("OverSubscribe=OK", shown))
    assert [option for option in options if "exclusive" in option] == expected


def test_a_field_that_only_the_comment_has_is_not_copied():
    assert shape_options(JOBS["chosen"].replace("Account=comment", "WCKey=x")) == shape_options(
        JOBS["chosen"]
    )


def test_the_sites_named_settings_win_over_its_options():
    spares = SparesSettings(partition="spare", qos="pool", options="--qos=x '--comment=a b'")
    assert site_options(spares) == ["--qos=x", "--comment=a b", "--partition=spare", "--qos=pool"]


def test_only_a_fabric_that_keeps_jobs_apart_rules_out_the_queue():
    assert "Slingshot" in why_unreachable("switch/hpe_slingshot")
    assert "IMEX" in why_unreachable("switch/nvidia_imex")
    assert why_unreachable("switch/none") == why_unreachable("(null)") == ""
