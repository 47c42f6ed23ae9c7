"""The arguments and environment, so that a job which resumes another can tell what it was given anew."""

import os
import re
import sys
import zlib
from collections.abc import Collection, Mapping

_OF_THE_SYSTEM = re.compile(r"SLURM|TORCH|PMI|SSH|XDG|TMUX|(OLDPWD|TMPDIR|_)$")
_SHORTEST_NAME = 3


class Inputs:
    """As they were when the process began. A snapshot holds only their lengths and checksums."""

    def __init__(self) -> None:
        self._texts = dict(os.environ)
        for before, word in zip(["", *sys.argv[1:]], sys.argv[1:], strict=False):
            name, is_joined, value = word.partition("=")
            self._texts[f"argument {name if is_joined else before}"] = value if is_joined else word
        self.summary = {name: _summary(text) for name, text in self._texts.items()}
        self._changed: list[tuple[str, tuple[int, int]]] = []
        self._earlier: Mapping[str, tuple[int, int]] = self.summary

    def compare_with(self, earlier: Mapping[str, tuple[int, int]]) -> None:
        self._earlier = earlier
        names = (name for name in self.summary.keys() & earlier.keys() if self.summary[name] != earlier[name])
        self._changed = [(self._texts[name], earlier[name]) for name in names if self._texts[name]]

    def may_lead_elsewhere(self, paths: Collection[str]) -> bool:
        """Whether an argument or a path differs, or a variable whose earlier value is part of those paths."""
        for name in {name for name, _ in self.summary.items() ^ self._earlier.items()}:
            text, earlier = self._texts.get(name, ""), self._earlier.get(name, (0, 0))
            is_path = text.startswith(("/", ".")) and ":" not in text and not _OF_THE_SYSTEM.match(name)
            is_scratch = self._texts.get("SLURM_JOB_ID", "\0") in text
            if name.startswith("argument ") or (is_path and not is_scratch):
                return True
            parts = (each[start : start + earlier[0]] for each in paths for start in range(len(each)))
            is_name = earlier[0] >= _SHORTEST_NAME and (
                name == "SLURM_JOB_ID" or not _OF_THE_SYSTEM.match(name)
            )
            if is_name and earlier in map(_summary, parts):
                return True
        return False

    def explain_difference(self, own: object, saved: object) -> bool:
        """Whether two texts or paths differ only in that each has its own job's value of one input."""
        if not self._changed or type(own) is not type(saved):
            return False
        if not (isinstance(own, str | os.PathLike) and isinstance(saved, str | os.PathLike)):
            return False
        ours, theirs = os.fsdecode(own), os.fsdecode(saved)
        for text, earlier in self._changed:
            before, is_there, after = ours.partition(text.rstrip("/") or text)
            if is_there and theirs.startswith(before) and theirs.endswith(after):
                between = theirs[len(before) : len(theirs) - len(after)]
                if earlier in (_summary(between), _summary(between + "/")):
                    return True
        return False


def _summary(text: str) -> tuple[int, int]:
    return len(text), zlib.crc32(os.fsencode(text))
