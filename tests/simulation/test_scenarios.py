"""After a deliberate change: `pytest tests/simulation --rewrite-scenarios`, then read the diff."""

from pathlib import Path

import pytest

from simulation.scenario import play
from torchpass_launcher.coordinator import fetching, workers

SCENARIOS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path, request):
    played = play(path.read_text())
    if request.config.getoption("--rewrite-scenarios", False):
        path.write_text(played)

    assert played == path.read_text()


def test_a_state_that_tcp_would_bring_long_after_the_setup_waits_for_the_fabric(monkeypatch):
    monkeypatch.setattr(fetching, "_TCP_RATE", 10.0)

    assert "by the fabric" in play((SCENARIOS[0].parent / "state_comes_during_the_setup.txt").read_text())


def test_a_spare_that_keeps_its_copies_through_a_cold_restart_is_caught(monkeypatch):
    monkeypatch.setattr(workers, "_empty_spares", lambda attempt: ())

    with pytest.raises(AssertionError, match="voided timeline"):
        play((SCENARIOS[0].parent / "spare_misses_a_cold_restart.txt").read_text())
