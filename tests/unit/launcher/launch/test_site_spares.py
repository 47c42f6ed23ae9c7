"""How many nodes train in a job to which the site's plugin has added spares."""

import json

import pytest

from support.paths import RECORDINGS
from torchpass_launcher.config import command_line
from torchpass_launcher.config.settings import Settings, SparesSettings
from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.layout import lay_out
from torchpass_launcher.scheduler.allocation import Allocation, Step

RECORDED = json.loads((RECORDINGS / "slurm_environments.json").read_text())
NODES = ["n1", "n2", "n3", "n4", "n5"]
ENV = RECORDED["environments"]["batch"] | {"SLURM_JOB_NODELIST": "n[1-5]", "SLURM_TORCHPASS_NODES": "3"}


def slots(flags, held=NODES, step=None, cap=None, env=ENV):
    allocation = Allocation("7", 0, held, step and Step("0", step, step[0], len(step), 1))
    command = command_line.parse([*flags.split(), "train.py"], {})
    return lay_out(command, Settings(spares=SparesSettings(max=cap)), allocation, env).slots


@pytest.mark.parametrize("step", [None, NODES], ids=["alone", "users_srun"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", 3),
        ("--spares 0", 3),
        ("--nnodes 5", 3),
        ("--nnodes 5 --spares 2", 3),
        ("--nnodes 3", 3),
        ("--nnodes 2:5", 2),
        ("--nnodes 2 --spares 1", 2),
    ],
)
def test_the_script_trains_on_the_nodes_that_it_asked_for(flags, expected, step):
    assert slots(flags, step=step) == expected


def test_a_release_costs_a_spare_and_a_narrower_step_keeps_its_size():
    assert slots("--nnodes 5", held=NODES[:4]) == slots("", held=NODES[:4]) == 3
    assert slots("", step=NODES[:2]) == 2
    assert slots("--nnodes 5 --rdzv-endpoint n1:29500", step=["n2"]) == 3


def test_counts_that_may_include_the_added_nodes_are_refused():
    with pytest.raises(UsageError, match="--nnodes 4 counts spares"):
        slots("--nnodes 4")
    with pytest.raises(UsageError, match="Say with --nnodes"):
        slots("--spares 2")


def test_the_cap_counts_every_node_that_does_not_train():
    without_plugin = ENV | {"SLURM_TORCHPASS_NODES": ""}
    assert slots("--spares 2", cap=2, env=without_plugin) == 3
    for flags, step in [("--spares 3", None), ("--nnodes 2", NODES), ("--nnodes 2:5", None)]:
        with pytest.raises(UsageError, match="holds 3 spares, and this site allows 2"):
            slots(flags, step=step, cap=2, env=without_plugin)
