"""The fork server's life: import torch, read the options, serve, and clean up."""

import os
import sys
from contextlib import suppress

from torchpass_hpc.wire.packets import ChannelClosed, PacketChannel
from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver import launch, messages
from torchpass_launcher.forkserver.preload import Preload
from torchpass_launcher.forkserver.process_title import ProcessTitle
from torchpass_launcher.reaping import become_subreaper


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
