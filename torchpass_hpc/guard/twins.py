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
        beside = (each for each in unpaired if os.path.dirname(each) == os.path.dirname(path))
        if alike := [
            each for each in beside if _are_alike(name, unpaired[each]) and kind == _kind(each) != 0
        ]:
            pairs[path] = min(alike, key=lambda each: len(_differences(name, unpaired[each])))
            del unpaired[pairs[path]]
    return pairs


def link(pairs: dict[str, str], setup_folder: str) -> None:
    for path, original in pairs.items():
        with suppress(OSError):
            leftovers.note(setup_folder, path)
        with suppress(OSError):
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
            os.symlink(os.path.basename(original), path)


def _differences(name: str, other: str) -> list[str]:
    return [a + b for a, b in zip(name, other, strict=False) if a != b]


def _are_alike(name: str, other: str) -> bool:
    """Names that differ only in a number may be those of two shards."""
    found = _differences(name, other)
    is_random = len(found) >= _LEAST_RANDOM_LETTERS and not "".join(found).isdecimal()
    return name == other or (len(name) == len(other) and is_random)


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
