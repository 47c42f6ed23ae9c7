"""A set-up may name a log or a folder after its pid, its host or a secret, so a replacement makes a second.

At the takeover that one becomes a link to the job's, which serves the script whichever name it holds. It must
be known to be a repeat: the names differ only in each process's own words, or the job's has all its bytes.
"""

import base64
import functools
import itertools
import os
import re
import shutil
import socket
import stat
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from types import ModuleType

from torchpass_hpc.wire import leftovers

_HEX = re.compile("[0-9a-f]{6,}")
_BLOCK = 1 << 20

_secrets: deque[bytes] = deque(maxlen=256)


def own_names() -> dict[str, str]:
    return {"pid": str(os.getpid()), "host": socket.gethostname().partition(".")[0]}


def follow_secrets(module: ModuleType) -> None:
    stock = module.token_bytes

    @functools.wraps(stock)
    def token_bytes(nbytes: int | None = None) -> bytes:
        _secrets.append(token := stock(nbytes))
        return bytes(token)

    vars(module)["token_bytes"] = token_bytes


def own_words(paths: Iterable[str]) -> list[str]:
    """A secret counts only if it is part of one of those paths, so that no other is stored."""
    text, drawn = "\0".join(paths), [each for each in tuple(_secrets) if len(each) > 2]
    forms = (form for each in drawn for form in (each.hex(), base64.urlsafe_b64encode(each).decode()))
    return [*own_names().values(), *(word for each in forms if (word := each.rstrip("=")) in text)]


def pair(made: Collection[str], originals: Collection[str], their_words: list[str]) -> dict[str, str]:
    """Of what only this set-up has made, with what only the original's has. Only where there is no doubt."""
    words = own_words(made)
    ours = [(each, _masked(each, words)) for each in made]
    theirs = [(each, _masked(each, their_words)) for each in originals]
    pairs = [(a[0], b[0]) for a in ours for b in theirs if _are_same_but_for_words(a, b)]
    taken = {each for both in pairs for each in both}
    rest = itertools.product(set(made) - taken, set(originals) - taken)
    pairs += (both for both in rest if _may_be_random(*both) and _is_contained(*both))
    pairs = [(path, original) for path, original in pairs if _kind(path) == _kind(original) != 0]
    uses = Counter(each for both in pairs for each in both)
    return {path: original for path, original in pairs if uses[path] == uses[original] == 1}


def link(pairs: dict[str, str], setup_folder: str, was_made: Callable[[str], bool]) -> None:
    """`was_made` tells whether an original's set-up has made that path."""
    for path, original in pairs.items():
        # If the folders differ too, the rank that has made the second one links it.
        beside = os.path.join(os.path.dirname(original), os.path.basename(path))
        if beside == original:
            continue
        with suppress(OSError):
            leftovers.note(setup_folder, beside)
        with suppress(OSError):
            for each in filter(os.path.lexists, (path, beside)):
                _give_way(each, original, was_made)
            os.symlink(os.path.basename(original), beside)


def _give_way(path: str, original: str, was_made: Callable[[str], bool]) -> None:
    """Others may have put files into a folder. Those move to the job's, unless that has had them already."""
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    for name in os.listdir(path):
        own, jobs = os.path.join(path, name), os.path.join(original, name)
        if was_made(jobs) or _is_contained(own, jobs) or (os.path.isdir(own) and os.path.isdir(jobs)):
            _give_way(own, jobs, was_made)
        else:
            shutil.move(own, f"{jobs}.{os.getpid()}" if os.path.lexists(jobs) else jobs)
    os.rmdir(path)


def _are_same_but_for_words(own: tuple[str, str], other: tuple[str, str]) -> bool:
    """Each is a path, also masked. A folder that both share may hold one process's word by chance."""
    parts = [each.split("/") for each in (*own, *other)]
    return len(parts[0]) == len(parts[2]) and all(a == c or b == d for a, b, c, d in zip(*parts, strict=True))


def _may_be_random(path: str, other: str) -> bool:
    """As from `os.urandom(8).hex()`. Names that differ only in a number may be those of two shards."""
    masked = {(os.path.dirname(each), _HEX.sub("\0", os.path.basename(each))) for each in (path, other)}
    differences = "".join(a + b for a, b in zip(path, other, strict=False) if a != b)
    return len(masked) == 1 and len(path) == len(other) and not differences.isdecimal()


def _is_contained(path: str, original: str) -> bool:
    """Whether each file there is the beginning of the original's."""
    with suppress(OSError):
        if stat.S_ISDIR(mode := os.lstat(path).st_mode):
            return all(_is_contained(f"{path}/{each}", f"{original}/{each}") for each in os.listdir(path))
        if stat.S_ISREG(mode) and os.path.isfile(original):
            with open(path, "rb") as own, open(original, "rb") as jobs:
                return all(each == jobs.read(len(each)) for each in iter(lambda: own.read(_BLOCK), b""))
    return False


def _masked(path: str, words: list[str]) -> str:
    either = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return re.sub(rf"(?<![0-9])({either})(?![0-9])", "\0", path)


def _kind(path: str) -> int:
    """0 for what is neither a file nor a folder, and for a temporary one, which stays each process's own."""
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        is_temporary = not mode & 0o077 and re.search("[a-z0-9_]{8}", os.path.basename(path))
        return stat.S_IFMT(mode) if (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not is_temporary else 0
    return 0
