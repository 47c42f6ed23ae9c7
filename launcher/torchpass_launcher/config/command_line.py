"""Splits torchpass-run's command line into our flags, torchrun's options and the script. Needs no torch."""

import re
import shlex
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from torchpass_hpc.wire.messages import SnapshotEvery
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.errors import UsageError

# Our flags: the name of the value (None for a switch), and the help.
OUR_FLAGS = {
    "spares": ("N", "nodes held back; they are the last N in Slurm's order"),
    "spare-gpus": ("N", "GPUs held back on each node"),
    "transparent": (None, "insist on finding the script's training loops (default: if its source trains)"),
    "no-transparent": (None, "run the script as it is; only the library's loops protect it"),
    "snapshot-every": ("N", "steps between in-memory snapshots; 0 for none (default auto: by their cost)"),
    "state-dir": ("DIR", "the job's record, shared by all nodes (default .torchpass/<job id>)"),
    "resume": ("DIR", "go on from an earlier job's snapshot; auto: from this training's in --state-dir"),
    "chain": ("N", "before the time limit, store a snapshot and requeue, up to N times"),
    "site-config": ("FILE", "settings on top of /etc/torchpass/config.yaml"),
    "srun-args": ('"..."', "added to the launcher's own srun"),
    "accelerate-args": ('"..."', "the flags of `accelerate launch`, whose settings workers then get"),
    "slurm-tasks": (None, "give each worker the SLURM_* variables of a task of its own"),
    "version": (None, "print the release, and exit"),
}
# Their value is a list of words, quoted as for a shell.
_WORD_LISTS = ("srun-args", "accelerate-args")

# Every other option of torchrun takes exactly one value, which is how the script is found.
SWITCHES = ("help", "standalone", "module", "no-python", "run-path", "virtual-local-rank")
SHORT_SWITCHES = {"h": "help", "m": "module"}
_COUNTS = ("chain", "spares", "spare-gpus", "node-rank", "master-port")

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400}


# The options whose values are needed before torch is there.
EARLY_OPTIONS = (
    "nnodes",
    "nproc-per-node",
    "node-rank",
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-conf",
    "master-addr",
    "master-port",
    "local-addr",
    "start-method",
    "signals-to-handle",
)


class CommandLine(msgspec.Struct, frozen=True, kw_only=True):
    spares: int | None = None
    spare_gpus: int = 0
    transparent: bool = False
    """Whether the user insists. With neither this nor the next, the script's source decides."""
    no_transparent: bool = False
    snapshot_every: SnapshotEvery = "auto"
    state_dir: str | None = None
    resume: str | None = None
    chain: int = 0
    site_config: str | None = None
    srun_args: list[str] = []
    accelerate_args: list[str] | None = None
    slurm_tasks: bool = False

    nnodes: tuple[int, int] | None = None
    standalone: bool = False
    node_rank: int | None = None
    rdzv_backend: str = "static"
    rdzv_endpoint: str = ""
    rdzv_id: str | None = None
    rdzv_conf: str = ""
    master_addr: str | None = None
    master_port: int | None = None
    port_range: tuple[int, int] | None = None
    """No flag: the site's bounds on --master-port and on the port that is chosen without one."""
    local_addr: str | None = None
    signals_to_handle: str = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    help: bool = False
    version: bool = False

    # The fork server's interpreter is started on these, before torchrun's parser can run.
    nproc_per_node: str = "1"
    module: bool = False
    no_python: bool = False
    run_path: bool = False
    start_method: str = "spawn"

    options: list[str] = []
    script: str = ""
    script_args: list[str] = []

    @property
    def is_long_run(self) -> bool:
        """Whether a later run is to go on from this one, and not to repeat it once it has finished."""
        return bool(self.chain) or self.resume == "auto"


def parse(argv: Sequence[str], env: Mapping[str, str]) -> CommandLine:
    """`argv` is without the program's name. With --help or --version, nothing else is filled in."""
    words = deque(argv)
    given = _from_environment(env)
    options: list[str] = []
    word_lists: dict[str, list[str]] = {}
    while words and words[0].startswith("-") and words[0] != "-":
        word = words.popleft()
        if word == "--":
            break
        name = word.partition("=")[0].removeprefix("--").replace("_", "-")
        if name in _WORD_LISTS:
            word_lists.setdefault(name, []).extend(_split(name, _take_our_value(name, word, words)))
        elif name in OUR_FLAGS:
            given[name] = _take_our_value(name, word, words)
        else:
            options += _take_torchrun_option(word, words, given)
        if "help" in given or "version" in given:
            return CommandLine(help="help" in given, version="version" in given)
    if not words:
        last = f" ({shlex.join(options[-2:])} names none)" if options else ""
        raise UsageError(f"no script to run{last}. Use: torchpass-run [options] SCRIPT [arguments].")
    if "transparent" in given and "no-transparent" in given:
        raise UsageError("--transparent and --no-transparent contradict each other. Leave one out.")

    values = {name: _typed(name, text) for name, text in given.items()} | word_lists
    fields: dict[str, Any] = {name.replace("-", "_"): value for name, value in values.items()}
    fields.pop("virtual_local_rank", None)  # Only torchrun's own parser needs it.
    return CommandLine(**fields, options=options, script=words.popleft(), script_args=list(words))


def help_text() -> str:
    lines = [
        "usage: torchpass-run [options] [torchrun's options] SCRIPT [arguments]",
        "",
        "A stand-in for torchrun that moves a bad node's ranks to a spare while the job runs.",
        "",
        "options:",
        *(f"  --{name} {value or ''}".ljust(27) + text for name, (value, text) in OUR_FLAGS.items()),
        "",
    ]
    program = (
        "import sys; sys.argv[0] = 'torchrun'; "
        "from torch.distributed.run import get_args_parser; get_args_parser().print_help()"
    )
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if child.returncode:
        return "\n".join([*lines, "torchrun's options apply too. Listing them needs torch.", ""])
    return "\n".join([*lines, "torchrun's options apply too:", "", child.stdout])


def _from_environment(env: Mapping[str, str]) -> dict[str, str]:
    given = {"snapshot-every": every} if (every := env.get("TORCHPASS_SNAPSHOT_EVERY")) else {}
    for name in (*EARLY_OPTIONS, *SWITCHES):
        variable = "PET_" + name.upper().replace("-", "_")
        if variable not in env or name == "help":
            continue
        try:
            if name in EARLY_OPTIONS or int(env[variable]):
                given[name] = env[variable]
        except ValueError:
            raise UsageError(f"{variable} is {env[variable]!r}. Set it to 0 or 1.") from None
    return given


def _take_our_value(name: str, word: str, words: deque[str]) -> str:
    placeholder = OUR_FLAGS[name][0]
    _, equals, value = word.partition("=")
    if placeholder is None:
        if equals:
            raise UsageError(f"--{name} takes no value. Write it alone, or leave it out.")
        return ""
    dashes_allowed = name in _WORD_LISTS
    if not equals and words and (dashes_allowed or not words[0].startswith("--")):
        value = words.popleft()
    if not value and not dashes_allowed:
        raise UsageError(f"--{name} needs a value. Write --{name} {placeholder}.")
    return value


def _take_torchrun_option(word: str, words: deque[str], given: dict[str, str]) -> list[str]:
    """Notes the option in `given` if it is one that we need, and returns its words."""
    if word.startswith("--"):
        typed, equals, value = word.partition("=")
        name = _expand(typed)
        complete = bool(equals) or name in SWITCHES
    else:
        # Short switches may be bundled, and the last letter may have its value attached: -mr3.
        rest = word[1:].lstrip("".join(SHORT_SWITCHES))
        given.update({SHORT_SWITCHES[letter]: "" for letter in word[1 : len(word) - len(rest)]})
        name, value, complete = None, "", len(rest) != 1
    taken = [word]
    if not complete:
        if not words or (words[0].startswith("--") and " " not in words[0]):
            raise UsageError(f"{word} needs a value, or is not an option. See torchpass-run --help.")
        value = words.popleft()
        taken.append(value)
    if name:
        given[name] = value
    return taken


def _expand(typed: str) -> str | None:
    """The known option that `typed` abbreviates. torchrun's parser judges all others later."""
    prefix = typed.removeprefix("--").replace("_", "-")
    matches = [name for name in (*SWITCHES, *EARLY_OPTIONS) if name.startswith(prefix)]
    if len(matches) > 1:
        raise UsageError(f"{typed} could be --{' or --'.join(matches)}. Spell it out.")
    return matches[0] if matches else None


def _split(name: str, value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError as error:
        raise UsageError(f"--{name} {value!r}: {str(error).lower()}. Quote it as for a shell.") from None


def _typed(name: str, text: str) -> object:
    if name in _COUNTS:
        return _count(name, text, most=65535 if name == "master-port" else None)
    if name == "snapshot-every":
        if text != "auto" and not text.strip().isdecimal():
            raise UsageError(f"--{name} is {text!r}. Give auto, or a whole number, 0 or more.")
        return text if text == "auto" else int(text)
    if name == "nnodes":
        return _node_range(text)
    return True if name in (*SWITCHES, "transparent", "no-transparent", "slurm-tasks") else text


def _count(name: str, text: str, most: int | None) -> int:
    try:
        number = int(text)
    except ValueError:
        number = -1
    if number < 0 or (most is not None and number > most):
        bounds = "0 or more" if most is None else f"from 0 to {most}"
        raise UsageError(f"--{name} is {text!r}. Give a whole number, {bounds}.")
    return number


def _node_range(value: str) -> tuple[int, int]:
    low, colon, high = value.partition(":")
    try:
        least, most = int(low), int(high if colon else low)
    except ValueError:
        least = most = 0
    if not 0 < least <= most:
        raise UsageError(f"--nnodes is {value!r}. Give N or MIN:MAX, with 1 <= MIN <= MAX.")
    return least, most


def endpoint(command: CommandLine) -> tuple[str, int]:
    port = _DEFAULT_PORTS.get(command.rdzv_backend, 0)
    text = command.rdzv_endpoint.strip()
    if not text:
        return command.master_addr or "127.0.0.1", command.master_port or port
    host, colon, given = text.rpartition(":")
    if not colon or text.endswith("]"):
        return text.strip("[]"), port
    if not (host and given.isdecimal() and int(given) < 2**16):
        raise UsageError(f"--rdzv-endpoint is {text!r}. Give HOST or HOST:PORT.")
    return host.strip("[]"), int(given)


def static_master(command: CommandLine) -> tuple[str, int] | None:
    """The address and port that torchrun would give its workers, where the user has fixed them."""
    is_fixed = command.rdzv_endpoint or command.master_port is not None or command.master_addr
    return (
        endpoint(command)
        if is_fixed and command.rdzv_backend == "static" and not command.standalone
        else None
    )


def with_join_timeout(command: CommandLine, settings: Settings, locks: Mapping[str, str]) -> Settings:
    """--rdzv-conf is the one flag that overrides a setting. torchrun's backends have two names for it."""
    # A command line that is kept in a shell variable keeps its quotes, and torchrun lets them pass.
    unquoted = re.sub(r"""['"\\\s]""", "", command.rdzv_conf)
    pairs = dict(pair.partition("=")[::2] for pair in unquoted.split(","))
    if (text := pairs.get("join_timeout") or pairs.get("timeout")) is None:
        return settings
    if not text.strip().isdecimal():
        raise UsageError(f"--rdzv-conf has a timeout of {text!r}. Give whole seconds.")
    if (timeout := float(text)) in (0, settings.launch.join_timeout):
        return settings
    if lock := locks.get("launch.join_timeout"):
        raise UsageError(
            f"--rdzv-conf sets launch.join_timeout, which is locked by {lock}. Take the timeout out of it."
        )
    return replace(settings, launch=replace(settings.launch, join_timeout=timeout))
