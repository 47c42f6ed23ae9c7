"""Recognises a script, and compares a launch that is starting with earlier ones.

The environment is never the same twice, since batch scripts put ports, hosts and dates there.
"""

import ast
import hashlib
import ipaddress
import os
import re
import socket
import sys
import time
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.statedir import status_file
from torchpass_launcher.statedir.launch_dir import Identity, Traits
from torchpass_launcher.wording import encodable

_WITH_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_OF_THE_ALLOCATION = re.compile(
    r"(?!SLURM_ARRAY_TASK_ID)(SLURMD?|SRUN|SBATCH|PMIX?|OMPI|TORCHPASS|TORCHELASTIC|PET|SSH|XDG|DBUS|GLOO|UCX)_.*"
    r"|(CUDA|ROCR|HIP|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|KRB5CCNAME"
    r"|((NODE|GROUP|MACHINE|LOCAL)_)?RANK|OLDPWD|SHLVL|_"
)
_OF_THE_ATTEMPT = re.compile(
    r"(\b|_)(PORT|ADDR|ADDRESS|IP|HOST|HOSTNAME|HOSTFILE|NODE|NODELIST|ENDPOINT|RDZV|IFNAME|PID"
    r"|RESTARTS?|RESTARTED|REQUEUE[DS]?|RESUMED?|ATTEMPTS?|(RE)?TRY|RETRIES|DEADLINE|TIMESTAMP"
    r"|TMP|TMPDIR|PORTS|HOSTS)(\b|_)",
    re.IGNORECASE,
)
_OF_A_SERIES = re.compile("SEED|FOLD|SPLIT|TRIAL|TASK|INDEX", re.IGNORECASE)
"""Such a variable may count from 0 like the restarts, and be another launch's for all that."""
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y%m%d", "%Y_%m_%d", "%Y/%m/%d", "%Y.%m.%d", "%y%m%d", "%m%d", "%m-%d", "%m/%d"),
    *("%b %e", "%b %d", "%b%d", "%d %b", "%d-%m", "%d.%m.", "%d/%m"),
)
_TIME_OF_DAY = r"(?:[-_T. ]?\d\d(?:[-_:.h]?\d\d){0,2})?"
_AS_A_VARIABLE = re.compile(rb"""(?:["'$]|\$\{|env:)(\w+)""")
"""In quotes, or as a shell or a configuration file names one."""
_DAY = 86400
_LARGEST_FILE = 1 << 20
_MOST_FILES = 200


def _idle_since(state_dir: Path) -> float:
    """When a launch last ran. An older file may be its output, and says nothing."""
    with suppress(OSError):
        return (state_dir / status_file.FILE_NAME).stat().st_mtime
    return 0.0


def identify(script: str, is_module: bool) -> Identity:
    """Checksums by which a script is recognised, without importing it."""
    name = encodable(script if is_module else Path(script).name)
    if (source := read_script(script, is_module)) is None:
        return Identity(name, "")
    return Identity(name, hashlib.sha256(source).hexdigest(), code=_code_checksum(source))


def command_checksum(command: CommandLine) -> str:
    return _checksum((command.script, command.script_args, os.getcwd()))


def read_script(script: str, is_module: bool) -> bytes | None:
    """Not through importlib, which would import the packages above a module."""
    stems = (Path(root, *script.split(".")) for root in (".", *sys.path))
    modules = (file for stem in stems for file in (stem / "__main__.py", Path(f"{stem}.py")))
    for file in modules if is_module else [Path(script)]:
        with suppress(OSError):
            if file.is_file():
                return file.read_bytes()
    return None


def _code_checksum(source: bytes) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The workers will print them.
            tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, _WITH_DOCSTRING) and ast.get_docstring(node) is not None:
                del node.body[0]
        return hashlib.sha256(ascii(ast.dump(tree)).encode()).hexdigest()
    except (SyntaxError, ValueError, RecursionError):
        return ""


class Comparison:
    """Compares a launch that is starting with earlier ones."""

    def __init__(self, assignment: Assignment, command: CommandLine) -> None:
        env, requeues, idle_since = os.environ, assignment.requeues, _idle_since(Path(assignment.state_dir))
        arguments = command.script_args
        text = (read_script(command.script, command.module) or b"").decode(errors="replace")
        self._words = set(re.findall(r"\w+", " ".join([text, *arguments])))
        values = {"the script": _checksum(text), "--nproc-per-node": _checksum(command.nproc_per_node)}
        masked, current = {}, _current_facts(assignment.watched or assignment.nodes or ())
        for name, value in env.items():
            if not _OF_THE_ALLOCATION.fullmatch(name):
                values[key := f"${ascii(name)[1:-1]}"] = _checksum(value)
                rest = current.sub(_mask, value)
                if not _OF_A_SERIES.search(name):
                    rest = re.sub(rf"(?<!\d)(?<!\d\.){requeues}(?!\.?\d)", "", rest)
                if rest != value:
                    masked[key] = _checksum(rest)
        hints = {
            "options": _checksum(command.options),
            "output": _checksum(os.path.realpath("/proc/self/fd/1")),
            "GPUs": _checksum(env.get("CUDA_VISIBLE_DEVICES")),
        }
        self._old_files: set[str] = set()
        named = [word.rpartition("=")[2] for word in arguments] + re.findall(
            r"[\"']([\w./-]+\.\w+)[\"']", text
        )
        for name in list(dict.fromkeys(named))[:_MOST_FILES]:
            with suppress(OSError, ValueError):
                if (file := Path(name)).is_file() and (status := file.stat()).st_size <= _LARGEST_FILE:
                    values[key := f"the file {name!a}"] = _checksum(file.read_bytes())
                    self._old_files |= {key} if status.st_mtime < idle_since else set()
        self.traits = Traits(command_checksum(command), values, masked, hints)

    def add_texts(self, texts: Iterable[bytes]) -> None:
        """What the user's modules and configuration files name counts as named by the script."""
        self._words.update(word.decode() for text in texts for word in _AS_A_VARIABLE.findall(text))

    def edited_files(self, other: Traits, texts: Iterable[bytes]) -> list[str]:
        """Those that the other launch has read as its configuration, with `texts`, and that differ now."""
        read, own = set(map(_checksum, texts)), self.traits.values
        files = (key for key, value in other.values.items() if key.startswith("the file") and value in read)
        return [key for key in files if own.get(key, other.values[key]) != other.values[key]]

    def distance(self, other: Traits) -> tuple[bool, int, int]:
        hints = len(self.traits.hints.items() - other.hints.items())
        is_other = other.command != self.traits.command
        return is_other, len(self.differences(other)), len(self._changes(other)) + hints

    def differences(self, other: Traits) -> list[str]:
        """Those that a new allocation does not explain."""
        return [
            key
            for key in self._changes(other)
            if not (key.startswith("$") and _OF_THE_ATTEMPT.search(key))
            and _masked(self.traits, key) != _masked(other, key)
        ]

    def leaves_doubt(self, other: Traits) -> bool:
        """Whether anything differs that is unexplained, or that the script names."""
        named = (key for key in self._changes(other) if key[1:] in self._words)
        return bool(self.differences(other)) or any(not key.startswith("$MASTER_") for key in named)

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


def _masked(traits: Traits, key: str) -> str:
    """Slurm's restart count is not set in the first run."""
    return traits.masked.get(key) or traits.values.get(key) or _checksum("")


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
