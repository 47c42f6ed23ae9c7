import pytest

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.settings import Settings


@pytest.fixture
def lone_node(tmp_path):
    """The assignment and the command of a local job's only agent."""
    (script := tmp_path / "train.py").touch()
    assignment = Assignment(
        job_id="7",
        run_id="none",
        state_dir=str(tmp_path),
        run_key="run",
        settings=Settings(),
        scheduler="local",
        slots=1,
        nodes=("n1",),
    )
    return assignment, CommandLine(script=str(script))
