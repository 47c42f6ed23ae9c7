"""The parallel layouts again, in a script that has none of the library's lines."""

import pytest

from support.agents import lose_while_held
from support.training import SCRIPTS

FURTHER = ["fsdp1", "fsdp1 original", "tensor", "pipeline interleaved", "zero", "static_graph unused hook"]
WITHOUT_THE_LIBRARY = {
    "import torchpass_hpc as tp": "",
    "tp.register(": "dict(",
    "tp.steps(range(STEPS))": "range(STEPS)",
    "with tp.step():": "if True:",
}


@pytest.mark.long
@pytest.mark.parametrize("features", ["pipeline", *FURTHER])
def test_a_kill_a_move_and_a_lost_node(train, reference, tmp_path, features):
    source = (SCRIPTS / "layouts.py").read_text()
    for line, plain in WITHOUT_THE_LIBRARY.items():
        source = source.replace(line, plain)
    script = tmp_path / "plain_layouts.py"
    script.write_text(source)

    env = {"PYTHONPATH": str(SCRIPTS), "TEST_FAULTS": "0:3:forward:SIGKILL"}
    job = train(features, [4, 7], script, nodes=2, options=["--transparent"], env=env)
    assert job.migrate("n1").returncode == 0
    lose_while_held(job, "n2")

    assert job.wait() == 0
    assert job.results.strikes() == 1 and not job.events("unprotected")
    rungs = [event["rung"] for event in (*job.events("move_finished"), *job.events("recovery_finished"))]
    assert rungs == ["warm_restart" if "fsdp1" in features else "live_swap"] * 3
    job.results.assert_identical_but_for_repeats(reference(features, "layouts.py", 2), 2)
