"""After a deliberate change: `pytest tests/simulation --rewrite-scenarios`, then read the diff."""

from pathlib import Path

import pytest

from simulation.scenario import play

SCENARIOS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path, request):
    played = play(path.read_text())
    if request.config.getoption("--rewrite-scenarios", False):
        path.write_text(played)

    assert played == path.read_text()
