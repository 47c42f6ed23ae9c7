"""The result file of `make test-gpu`. docs/gpus.md describes its format."""

import json
from datetime import date

VERSION = 1
PASSED, FAILED, UNFINISHED, NOT_RUN = "passed", "failed", "unfinished", "not run"


def read(path):
    result = json.loads(path.read_text())
    if result.get("version") != VERSION:
        raise ValueError(f"{path} has format version {result.get('version')}, and only {VERSION} is read")
    return result


class ResultFile:
    """It is written at each change, so a run that is cut off leaves what it has found.

    A run adds to the file of an earlier one, if the machine and torchpass's source are the same. A case that
    then runs again keeps a count of its failures.
    """

    def __init__(self, path, setting, commit):
        self._path = path
        earlier = read(path) if path.exists() else {}
        self.cases = earlier["cases"] if earlier.items() >= setting.items() else {}
        self._head = {"version": VERSION, "date": date.today().isoformat(), "commit": commit, **setting}

    def enter(self, name, outcome, **details):
        earlier = self.cases.get(name, {})
        if outcome == NOT_RUN and earlier.get("outcome") in (PASSED, FAILED):
            return
        failures = earlier.get("earlier_failures", 0) + (earlier.get("outcome") == FAILED)
        self.cases[name] = {"outcome": outcome, **details} | (
            {"earlier_failures": failures} if failures else {}
        )
        draft = self._path.with_suffix(".partial")
        draft.write_text(json.dumps(self._head | {"cases": self.cases}, indent=1) + "\n")
        draft.replace(self._path)
