"""A set-up may name a log or a folder after its pid, its host or a secret, so a replacement makes a second.

At the takeover that one becomes a link to the job's, which serves the script whichever name it holds.
"""

import os
import re
import shutil
import socket
import stat
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from torchpass_hpc.wire import leftovers

_LEAST_RANDOM_LETTERS = 4


def own_words() -> list[str]:
    host = socket.gethostname()
    return [host, host.partition(".")[0], str(os.getpid())]


def pair(made: Iterable[str], originals: Iterable[str], their_words: list[str]) -> dict[str, str]:
    """Of what only this set-up has made, with what only the original's has. Only where there is no doubt."""
    words, theirs = own_words(), {each: _masked(each, their_words) for each in originals}
    pairs = [
        (path, original)
        for path in made
        for original, name in theirs.items()
        if os.path.dirname(original) == os.path.dirname(path)
        and _are_alike(_masked(path, words), name)
        and _kind(path) == _kind(original) != 0
    ]
    uses = Counter(each for both in pairs for each in both)
    return {path: original for path, original in pairs if uses[path] == uses[original] == 1}


def link(pairs: dict[str, str], setup_folder: str) -> None:
    for path, original in pairs.items():
        with suppress(OSError):
            leftovers.note(setup_folder, path)
        with suppress(OSError):
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
            os.symlink(os.path.basename(original), path)


def _are_alike(name: str, other: str) -> bool:
    """Names that differ only in a number may be those of two shards."""
    found = [a + b for a, b in zip(name, other, strict=False) if a != b]
    is_random = len(found) >= _LEAST_RANDOM_LETTERS and not "".join(found).isdecimal()
    return name == other or (len(name) == len(other) and is_random)


def _masked(path: str, words: list[str]) -> str:
    either = "|".join(map(re.escape, words))
    return re.sub(rf"(?<![0-9])({either})(?![0-9])", "*", os.path.basename(path))


def _kind(path: str) -> int:
    """0 for what is neither a file nor a folder, and for a temporary one, which stays each process's own."""
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        is_temporary = not mode & 0o077 and re.search("[a-z0-9_]{8}", os.path.basename(path))
        return stat.S_IFMT(mode) if (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not is_temporary else 0
    return 0
