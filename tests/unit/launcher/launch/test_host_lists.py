"""Exported lists of hosts lose their spares, and keep their format."""

import json

import pytest

from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.batch.host_lists import refuse_in_arguments, without_spares

NODES = ["n1", "n2", "n10", "n11"]
ENV = {"SLURM_JOB_NODELIST": "n[1-2,10-11]"}


@pytest.mark.parametrize("spares", [1, 2])
@pytest.mark.parametrize(
    "written",
    [
        "\n".join,
        ":".join,
        json.dumps,
        lambda nodes: f"-H {','.join(nodes)} -x A",
        lambda nodes: "".join(f"{each}-ib slots=8 " for each in nodes),
        lambda nodes: ",".join(f"{each},{each}" for each in nodes),
    ],
)
def test_a_list_is_what_it_would_be_without_the_spares(written, spares):
    env = ENV | {"HOSTS": written(NODES)}
    assert without_spares(env, ["HOSTS"], spares) == {"HOSTS": written(NODES[:-spares])}


@pytest.mark.parametrize("text", ["n2 n11 n1 n10", "10.0.0.1,10.0.0.2,10.0.0.3,10.0.0.4"])
def test_a_list_whose_spares_cannot_be_cut_off_is_refused(text):
    with pytest.raises(UsageError, match=r"HOSTS is exported .* head -n -1"):
        without_spares(ENV | {"HOSTS": text}, ["HOSTS"], 1)


def test_slurms_list_is_shortened_in_a_copy_and_refused_as_an_argument():
    nodes = ENV["SLURM_JOB_NODELIST"]
    assert without_spares(ENV | {"COPY": nodes}, [], 1) == {"COPY": "n[1-2,10]"}
    refuse_in_arguments(ENV, ["--rdzv-id", nodes, "train.py"])
    with pytest.raises(UsageError, match="one of the training's arguments"):
        refuse_in_arguments(ENV, ["--spares", "1", "train.py", f"--nodes={nodes}"])
