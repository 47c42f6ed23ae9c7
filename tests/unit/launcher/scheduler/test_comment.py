"""What a job adds to its Comment, and which Comments it leaves alone."""

import pytest
from msgspec.structs import replace

from support.formed_job import job_with
from torchpass_launcher.agent.leader.scheduler_link import idle_nodes
from torchpass_launcher.protocol.scheduler import NodeFlag, SpareJob
from torchpass_launcher.scheduler import comment, slurm

OURS = "torchpass: spares=n3 vacated=none"


@pytest.fixture
def updates(mocker):
    """Starts from a Comment, and returns what scontrol is then told to set."""

    def after(before, spares=("n3",), vacated=(), queued=()):
        mocker.patch.object(comment, "own_rows", return_value=[[before]])
        mocker.patch.object(slurm, "read_job").return_value.nodes = ["n1", "n2", "n3"]
        run = mocker.patch.object(comment.commands, "run")
        slurm.Slurm("811", 0).show_idle_nodes(spares, vacated, queued)
        return [call.args[0][-1].removeprefix("comment=") for call in run.call_args_list]

    return after


@pytest.mark.parametrize(
    "held",
    ['{"project":"x"}', ' {\n "a": [1]\r\n}\n', "[1, 2]", '"x"', "7", '{"a": "; torchpass: ended: x"}'],
)
def test_json_is_left_as_it_is(updates, held):
    assert updates(held) == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("(null)", OURS),
        ("[sweep 7]", f"[sweep 7]; {OURS}"),
        ("sweep; torchpass: spares=none vacated=n1", f"sweep; {OURS}"),
        (f'{{"project":"x"}}; {OURS}', '{"project":"x"}'),
    ],
)
def test_our_part_follows_text_and_is_taken_off_json(updates, before, after):
    assert updates(before) == [after]


def test_spares_from_the_queue_are_listed_by_their_hosts(updates):
    job = job_with(spares=4)
    job.nodes["n3"].is_gone = True
    for name, host in (("n4", "n3"), ("n5", "n8"), ("n6", "n9")):
        job.nodes[name].hello = replace(job.nodes[name].hello, spare_job=SpareJob("900", host))
    job.nodes["n6"].flag = NodeFlag("drain")
    call = idle_nodes(job, ["n1", "n2", "n3"], {})
    assert updates("", call.spares, call.vacated, call.queued) == ["torchpass: spares=n3,n8 vacated=none"]
