"""What `ps` and /proc show of a process, which after a fork would still be the server's."""

import ctypes
import os
from collections.abc import Iterable, Mapping, Sequence

ARG_START_FIELD = 48  # of /proc/PID/stat; see proc(5)


class ProcessTitle:
    """Overwrites the strings that the kernel put on the stack. Python works from its own copies."""

    def __init__(self, spare_variable: str) -> None:
        """`spare_variable` is the last in the environment, and gives up its room to `show_variables`."""
        with open("/proc/self/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
        start, end = map(int, fields[ARG_START_FIELD - 3 : ARG_START_FIELD - 1])
        self._command_room = (start, end - start)

        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        prefix = len(spare_variable) + 1
        value = getenv(spare_variable.encode())
        self._variable_room = (value - prefix, prefix + len(os.environ[spare_variable]) + 1)

    def show_command(self, command: Sequence[str]) -> None:
        _overwrite(*self._command_room, command)

    def show_variables(self, variables: Mapping[str, str]) -> None:
        _overwrite(*self._variable_room, (f"{name}={value}" for name, value in variables.items()))


def _overwrite(address: int, size: int, strings: Iterable[str]) -> None:
    if address and size:  # some sandboxes report no addresses
        data = b"\0".join(map(os.fsencode, strings))[: size - 1]
        ctypes.memmove(address, data.ljust(size, b"\0"), size)
