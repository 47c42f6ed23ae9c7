"""Where the tests find the project's other files."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RECORDINGS = ROOT / "tests/unit/recorded"
