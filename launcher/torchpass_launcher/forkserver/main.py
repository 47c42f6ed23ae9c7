"""The fork server's life: import torch, read the options, serve, and clean up."""

import ctypes
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from torchpass_hpc.wire.packets import ChannelClosed, PacketChannel
from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver import launch, messages
from torchpass_launcher.forkserver.preload import Preload
from torchpass_launcher.reaping import become_subreaper

ARG_START_FIELD = 48  # of /proc/PID/stat; see proc(5)


class ProcessTitle:
    """What `ps` and /proc show of a process, which after a fork would still be the server's.

    Overwrites the strings that the kernel put on the stack. Python works from its own copies.
    """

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


def serve(startup_modules: frozenset[str]) -> None:
    """Returns only in a forked worker, which is then ready for the interpreter to run the script."""
    title = ProcessTitle(launch.HANDOVER_VARIABLE)
    title.show_command(["torchpass-fork-server"])
    channel: PacketChannel[messages.ToServer] = PacketChannel(launch.arrive(), messages.ToServer)
    become_subreaper()
    with suppress(ChannelClosed):
        request, _ = channel.receive()
        assert isinstance(request, messages.Configure)
        try:
            preload = Preload(startup_modules)
            preload.import_torch(request.nproc_per_node)

            from torchpass_launcher.forkserver.job import read_job
            from torchpass_launcher.forkserver.server import Server

            job = read_job(request, sys.orig_argv[len(sys.orig_argv) - request.argument_count :])
            server = Server(channel, job, preload)
        except UsageError as error:
            channel.send(messages.Reply(request.number, error=messages.one_line(str(error))))
        else:
            worker = server.run(request)
            title.show_command(worker.command)
            title.show_variables(worker.variables)
            worker.become(preload)
            return
    os._exit(0)
