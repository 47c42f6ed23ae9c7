"""Compares two output trees, but for the names and times that come from a clock."""

import os
import pickle
import sqlite3
from contextlib import closing

from soak.results import Finding
from support.tracked import tracked

_TRACKERS = {"wandb", "mlruns"}


def compare(ours, theirs):
    found, wanted = contents(ours), contents(theirs)
    differing = [name for name in sorted(found.keys() | wanted.keys()) if found.get(name) != wanted.get(name)]
    if differing:
        return Finding(False, f"the output trees differ in {', '.join(differing)}")
    return Finding(bool(wanted), f"the output trees are identical: {len(wanted)} entries")


def contents(tree):
    entries = {f"the runs of {name}": runs for name, runs in tracked(tree).items() if runs}
    for path in tree.rglob("*"):
        name = path.relative_to(tree)
        if name.parts[0] not in _TRACKERS and not name.name.startswith("events.out.tfevents."):
            entries[str(name)] = _content(path)
    return entries


def _content(path):
    if path.is_symlink():
        return f"a link to {os.readlink(path)}"
    if path.is_dir():
        return "a folder"
    if path.suffix == ".db":
        with closing(sqlite3.connect(path)) as database:
            return [*database.execute("pragma integrity_check"), *database.iterdump()]
    if path.suffix == ".lines":  # Several ranks append to it, in no fixed order.
        return sorted(path.read_text().splitlines())
    if path.name == ".metadata":  # It holds a random id.
        return sorted(map(repr, pickle.loads(path.read_bytes()).storage_data.items()))
    return path.read_bytes()
