"""A set-up may name a log or a folder after its pid, its host or a secret, so a replacement makes a second.

At the takeover that one becomes a link to the job's, which serves the script whichever name it holds.
"""

import os
import re
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress

from torchpass_hpc.wire import leftovers

_LEAST_RANDOM_LETTERS = 4


def own_words() -> list[str]:
    host = socket.gethostname()
    return [host, host.partition(".")[0], str(os.getpid())]


def pair(made: Iterable[str], originals: Iterable[str], their_words: list[str]) -> dict[str, str]:
    """Of what only this set-up has made, with what only the original's has."""
    pairs, words = {}, own_words()
    unpaired = {each: _masked(each, their_words) for each in originals}
    for path in made:
        kind, name = _kind(path), _masked(path, words)
        distances = {
            other: sum(a != b for a, b in zip(name, theirs, strict=True))
            for other, theirs in unpaired.items()
            if len(theirs) == len(name) and os.path.dirname(other) == os.path.dirname(path)
        }
        alike = [each for each, count in distances.items() if not 0 < count < _LEAST_RANDOM_LETTERS]
        if alike := [each for each in alike if kind and _kind(each) == kind]:
            pairs[path] = min(alike, key=distances.__getitem__)
            del unpaired[pairs[path]]
    return pairs


def link(pairs: dict[str, str], setup_folder: str) -> None:
    for path, original in pairs.items():
        with suppress(OSError):
            leftovers.note(setup_folder, path)
        with suppress(OSError):
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
            os.symlink(os.path.basename(original), path)


def _masked(path: str, words: list[str]) -> str:
    either = "|".join(map(re.escape, words))
    return re.sub(rf"(?<![0-9])({either})(?![0-9])", "*", os.path.basename(path))


def _kind(path: str) -> int:
    """0 for what is neither a file nor a folder, and for a temporary one, which stays each process's own."""
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        is_temporary = not mode & 0o077 and path.startswith(f"{os.path.realpath(tempfile.gettempdir())}/")
        return stat.S_IFMT(mode) if (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not is_temporary else 0
    return 0
