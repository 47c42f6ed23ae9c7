"""What tells the launches of a batch script apart, so that each is recognised after a requeue.

The script, its arguments and the working directory must be the same. The environment cannot be, since
batch scripts put ports, hosts and dates there. So a launch is compared with all earlier ones, and continues
the nearest, unless they differ in something that the script may depend on.
"""

import hashlib
import ipaddress
import os
import re
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

_OF_THE_ALLOCATION = re.compile(
    r"(SLURMD?|SRUN|SBATCH|PMIX?|OMPI|TORCHPASS|TORCHELASTIC|PET|SSH|XDG|DBUS|GLOO|UCX)_.*"
    r"|(CUDA|ROCR|HIP|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|KRB5CCNAME"
    r"|((NODE|GROUP|MACHINE|LOCAL)_)?RANK|OLDPWD|SHLVL|_"
)
_OF_THE_ATTEMPT = re.compile(
    r"(\b|_)(PORT|ADDR|ADDRESS|IP|HOST|HOSTNAME|HOSTFILE|NODE|NODELIST|ENDPOINT|RDZV|IFNAME|PID"
    r"|RESTART|REQUEUE|ATTEMPT|RETRY|RETRIES|DEADLINE|TIMESTAMP|TMP|TMPDIR)S?(\b|_)",
    re.IGNORECASE,
)
_DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%Y_%m_%d", "%Y/%m/%d", "%Y.%m.%d", "%y%m%d", "%m%d", "%m-%d", "%b %e")
_DATE_FORMATS += ("%b %d", "%b%d", "%d %b", "%m/%d", "%d-%m", "%d.%m.", "%d/%m")
_TIME_OF_DAY = r"(?:[-_T. ]?\d\d(?:[-_:.h]?\d\d){0,2})?"
_DAY = 86400
_LARGEST_FILE = 1 << 20
_MOST_FILES = 200


class Traits(msgspec.Struct, frozen=True):
    """A launch as the batch script has set it up. Values are checksums, since variables hold secrets."""

    command: str
    """The script's path, its arguments and the working directory."""
    values: dict[str, str]
    """Of each variable, as `$NAME`, and of each small file that the script or its arguments name."""
    masked: dict[str, str] = {}
    """The variables that hold a current host name, address or date, with those left out."""


class Comparison:
    """Compares a launch that is starting with earlier ones."""

    def __init__(
        self,
        script: str,
        arguments: Sequence[str],
        source: bytes,
        env: Mapping[str, str],
        hosts: Collection[str],
        idle_since: float,
    ) -> None:
        """`idle_since` is when a launch last ran. An older file may be its output, and says nothing."""
        text = source.decode(errors="replace")
        self._words = set(re.findall(r"\w+", " ".join([text, *arguments])))
        values, masked = {"the script": _checksum(text)}, {}
        current = _current_facts(hosts)
        for name, value in env.items():
            if not _OF_THE_ALLOCATION.fullmatch(name):
                values[key := f"${name!a}".replace("'", "")] = _checksum(value)
                if (rest := current.sub(_mask, value)) != value:
                    masked[key] = _checksum(rest)
        self._old_files: set[str] = set()
        named = [word.rpartition("=")[2] for word in arguments] + re.findall(
            r"[\"']([\w./-]+\.\w+)[\"']", text
        )
        for name in list(dict.fromkeys(named))[:_MOST_FILES]:
            with suppress(OSError, ValueError):
                if (file := Path(name)).is_file() and (status := file.stat()).st_size <= _LARGEST_FILE:
                    values[key := f"the file {name!a}"] = _checksum(file.read_bytes())
                    self._old_files |= {key} if status.st_mtime < idle_since else set()
        self.traits = Traits(_checksum((script, [*arguments], os.getcwd())), values, masked)

    def distance(self, other: Traits) -> tuple[bool, int, int]:
        return other.command != self.traits.command, len(self.differences(other)), len(self._changes(other))

    def differences(self, other: Traits) -> list[str]:
        """Those that a new allocation does not explain."""
        masked = self.traits.masked
        return [
            key
            for key in self._changes(other)
            if not (key.startswith("$") and _OF_THE_ATTEMPT.search(key))
            and not (key in masked and masked[key] == other.masked.get(key))
        ]

    def objections(self, other: Traits, siblings: Collection[Traits], is_in_turn: bool) -> list[str]:
        """The differences that make this another launch: the script names them, or launches differ in them.

        `is_in_turn` says that as many launches have come before this one as had before the other.
        """
        return [
            key
            for key in self.differences(other)
            if (key.startswith("$") and key[1:] in self._words)
            or (not is_in_turn and any(each.values.get(key) != other.values.get(key) for each in siblings))
        ]

    def _changes(self, other: Traits) -> list[str]:
        own = self.traits.values
        # A file that only the other had may have been deleted by it.
        keys = {*own, *(key for key in other.values if key.startswith("$"))} - self._old_files
        return sorted(key for key in keys if own.get(key) != other.values.get(key))


def _current_facts(hosts: Collection[str]) -> re.Pattern[str]:
    now = time.time()
    moments = [clock(now - age) for clock in (time.localtime, time.gmtime) for age in (0, _DAY)]
    dates = "|".join(re.escape(time.strftime(form, each)) for form in _DATE_FORMATS for each in moments)
    names = "|".join(map(re.escape, {*hosts, socket.gethostname()}))
    return re.compile(
        r"(?P<seconds>(?<![\d.])\d{10})(?:\.?\d+)?"
        r"|(?P<address>\d+\.\d+\.\d+\.\d+)(?::\d+)?"
        rf"|(?:[A-Z][a-z][a-z],? )?(?<![\d.])(?:{dates})(?!\d{{7}}){_TIME_OF_DAY}(?:[ \d:+-]|[A-Z]{{2,4}}\b)*"
        r"|\b\d\d:\d\d:\d\d\b"
        rf"|(?<![a-zA-Z0-9])(?:{names}|localhost)(?![a-zA-Z0-9])(?:\.[a-z][\w-]*)*(?::\d+)?"
        r"|\btmp\.\w{10}\b"  # From mktemp.
    )


def _mask(match: re.Match[str]) -> str:
    if match["seconds"] and abs(int(match["seconds"]) - time.time()) > 30 * _DAY:
        return match[0]
    try:
        ipaddress.ip_address(match["address"] or "::")
    except ValueError:
        return match[0]
    return "\0"


def _checksum(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else ascii(value).encode()).hexdigest()[:16]
