"""Steers tests/scripts/puppet.py and stepper.py."""

import json
from pathlib import Path

from support.training import SCRIPTS

PUPPET = SCRIPTS / "puppet.py"
STEPPER = SCRIPTS / "stepper.py"
NOT_PROTECTED = "torchpass: warning: not protected: the script has not come to a training loop"


class Puppets:
    def __init__(self, directory, world_size):
        self.directory = Path(directory)
        self.directory.mkdir(exist_ok=True)
        self.ranks = range(world_size)
        self.env = dict.fromkeys(("TEST_OUT", "TORCHPASS_UNGUARDED"), str(self.directory))

    def order(self, code="", ranks=None, restart=0):
        """With no code they exit with status 0."""
        for rank in self.ranks if ranks is None else ranks:
            draft = self.directory / "draft"
            draft.write_text(code)
            draft.rename(self.directory / f"orders{rank}.{restart}")
        return self

    def notes(self, rank, kind):
        path = self.directory / f"rank{rank}.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [note for note in map(json.loads, whole_lines) if note["kind"] == kind]

    def all_notes(self, kind):
        return [self.notes(rank, kind) for rank in self.ranks]

    def all_have(self, kind, count=1):
        return all(len(notes) >= count for notes in self.all_notes(kind))

    def signals(self):
        return [[note["name"] for note in notes] for notes in self.all_notes("signal")]

    def variable(self, name):
        """For each rank, its value in each process that has held the rank."""
        return [[note["env"].get(name) for note in notes] for notes in self.all_notes("start")]


def our_lines(output):
    return [line for line in output.splitlines() if line.startswith("torchpass:")]
