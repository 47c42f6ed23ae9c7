"""Starts the fork server's interpreter, and undoes in it what that took."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping

from torchpass_hpc.wire import guard_library
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.reaping import JOB_SIGNALS, signals_blocked

STARTUP_DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
RUN_PATH_SCRIPT = os.path.join(STARTUP_DIRECTORY, "run_path.py")
RUNNER = ("-m", "torchpass_hpc.transparent")
"""Protects a script behind --no-python."""

# Holds the socket's number. Its padding is the room in which a worker shows its own variables.
HANDOVER_VARIABLE = "TORCHPASS_FORK_SERVER"
HANDOVER_SIZE = 8192
_LARGEST_HASH_SEED = 2**32 - 1


def launch(command: CommandLine, env: Mapping[str, str], theirs: socket.socket) -> subprocess.Popen[bytes]:
    server_env = with_startup_directory(env)
    server_env[HANDOVER_VARIABLE] = str(theirs.fileno()).ljust(HANDOVER_SIZE)
    if "TORCHPASS_SEED" in env and env.get("PYTHONHASHSEED", "") in ("", "random"):
        # Workers and their children inherit it, so a set of strings has one order in all of them.
        server_env["PYTHONHASHSEED"] = str(1 + int(env["TORCHPASS_SEED"]) % _LARGEST_HASH_SEED)
    if "TORCHPASS_SETUP_DIR" in env and (library := _loadable_guard()):
        server_env["LD_PRELOAD"] = ":".join([library, *filter(None, [env.get("LD_PRELOAD")])])
    guard_library.build("comms")  # A worker only loads it.
    # The mask is inherited, and protects the server until it can ignore these signals.
    with signals_blocked(JOB_SIGNALS):
        return subprocess.Popen(
            [sys.executable, "-u", *_program(command), *command.script_args],
            env=server_env,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # outlives a kill of the agent's process group, to clean up after it
        )


def with_startup_directory(env: Mapping[str, str]) -> dict[str, str]:
    """Makes an interpreter run our `sitecustomize`, which takes the directory out again."""
    paths = [STARTUP_DIRECTORY, *([env["PYTHONPATH"]] if "PYTHONPATH" in env else [])]
    if env.get("PYTHONPATH") == "":  # An empty entry would stand for the working directory.
        paths[1] = STARTUP_DIRECTORY
    return {**env, "PYTHONPATH": os.pathsep.join(paths)}


def arrive() -> socket.socket:
    """In the server: restores the environment that was asked for, and returns the socket to the agent."""
    for signum in JOB_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    descriptor = int(os.environ.pop(HANDOVER_VARIABLE))
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def _loadable_guard() -> str:
    """A name for the write guard's library in LD_PRELOAD, which takes spaces and colons for separators."""
    if not (library := guard_library.build()):
        return ""
    if " " in str(library) or ":" in str(library):
        return f"/proc/{os.getpid()}/fd/{os.open(library, os.O_RDONLY)}"
    return str(library)


def _program(command: CommandLine) -> list[str]:
    if command.run_path:
        return [RUN_PATH_SCRIPT, command.start_method, command.script]
    if command.no_python or command.script.startswith("-"):
        return ["-c", "", command.script]
    return ["-m", command.script] if command.module else [command.script]
