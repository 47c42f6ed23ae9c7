"""What the scripts in tests/scripts leave behind, and the checks that every move test makes on it."""

import json
import os
from pathlib import Path

from torchpass_launcher.statedir.event_log import read_events

SCRIPTS = Path(__file__).resolve().parents[1] / "scripts"
SNAPSHOT_EVERY = {"TORCHPASS_SNAPSHOT_EVERY": os.environ.get("TEST_SNAPSHOT_EVERY", "1")}
"""Most tests say at which step a recovery must go on, and with `auto` that depends on the machine's speed."""


class Results:
    def __init__(self, directory):
        self.directory = Path(directory)

    def environment(self, features="", holds=()):
        return {
            "TEST_OUT": str(self.directory),
            "TORCHPASS_UNGUARDED": ":".join(str(self.directory / f"nccl{rank}.jsonl") for rank in range(4)),
            "TEST_FEATURES": features,
            "TEST_HOLDS": " ".join(map(str, holds)),
        }

    @property
    def ranks(self):
        return sorted(int(path.stem.removeprefix("rank")) for path in self.directory.glob("rank*.jsonl"))

    def notes(self, rank, kind):
        whole_lines = (self.directory / f"rank{rank}.jsonl").read_text().split("\n")[:-1]
        return [note for note in map(json.loads, whole_lines) if note["kind"] == kind]

    def outcome(self):
        """Every loss in order, so that a step run twice shows, and all that was noted at the end."""
        return {
            rank: [{**note, "who": None} for kind in ("step", "final") for note in self.notes(rank, kind)]
            for rank in self.ranks
        }

    def processes(self, rank):
        """Each process that has trained this rank, with its first step."""
        first_steps = {}
        for note in self.notes(rank, "step"):
            first_steps.setdefault((note["who"]["host"], note["who"]["pid"]), note["step"])
        return first_steps

    def takeovers(self):
        """For each rank, the steps at which a new process took over."""
        return {rank: list(self.processes(rank).values())[1:] for rank in self.ranks}

    def is_held(self, number, world_size):
        return len(list(self.directory.glob(f"held{number}.*"))) == world_size

    def let_go(self, number):
        (self.directory / f"go{number}").touch()

    def assert_identical_to(self, reference):
        __tracebackhide__ = True
        expected = reference.outcome()
        assert expected and all(notes[-1]["kind"] == "final" for notes in expected.values())
        assert self.outcome() == expected

    def assert_identical_but_for_repeats(self, reference, most_repeats):
        """Any step that a rank finished twice must have given the same loss both times."""
        __tracebackhide__ = True
        found = {rank: [json.dumps(note) for note in notes] for rank, notes in self.outcome().items()}
        expected = {rank: [json.dumps(note) for note in notes] for rank, notes in reference.outcome().items()}
        assert expected and {rank: list(dict.fromkeys(notes)) for rank, notes in found.items()} == expected
        for rank in expected:
            assert len(self.notes(rank, "step")) - len(reference.notes(rank, "step")) <= most_repeats

    def strikes(self):
        return len(list(self.directory.glob("struck*")))


def events(state_dir, name=None):
    return [event for event in read_events(Path(state_dir)) if name in (None, event["event"])]
