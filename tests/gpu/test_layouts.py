"""The other layouts, with NCCL and gloo side by side in each group, and with a node that is lost."""

import pytest

from gpu.cases import LAYOUTS
from gpu.jobs import ON_GPU, VARIABLES, assert_ends_like, move
from support.agents import lose_while_held


@pytest.mark.long
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_kill_a_move_and_a_lost_node(train, reference, name):
    if not ON_GPU and name != "ddp_hook":
        pytest.skip("tests/local/test_layouts.py runs it on the CPU")
    _, features, nodes, nproc = LAYOUTS[name]
    variables = VARIABLES | {"TEST_WIDTH": "512" if ON_GPU else "32"}
    expected = reference(features, "layouts.py", nodes * nproc, **variables)
    env = variables | {"TEST_FAULTS": "1:3:forward:SIGKILL"}
    job = train(features, [4, 7], "layouts.py", nodes, nproc, env=env)
    move(job, "n1")
    lose_while_held(job, "n2")
    assert_ends_like(job, expected, ["live_swap"] * 3, strikes=1)
