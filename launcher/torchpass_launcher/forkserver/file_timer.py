"""torchrun's watchdog, which kills a worker whose `torch.distributed.elastic.timer.expires` runs out."""

import os
import tempfile
import uuid
from contextlib import suppress

from torch.distributed.elastic.timer.file_based_local_timer import FileTimerServer

from torchpass_launcher.forkserver.children import start_helper, wait_until_killed

ENABLING_VARIABLE = "TORCHELASTIC_ENABLE_FILE_TIMER"
PATH_VARIABLE = "TORCHELASTIC_TIMER_FILE"


class FileTimer:
    def __init__(self, env: dict[str, str], run_id: str) -> None:
        self.path = env.get(PATH_VARIABLE) or f"{tempfile.gettempdir()}/watchdog_timer_{uuid.uuid4()}"
        watchdog = FileTimerServer(self.path, run_id, max_interval=0.1)

        def watch() -> None:
            watchdog.start()
            wait_until_killed()

        # A client fails on a pipe with no reader, so the child has one from its first moment.
        reader = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            self.pid = start_helper(watch)
        finally:
            os.close(reader)

    def remove_pipe(self) -> None:
        with suppress(OSError):
            os.remove(self.path)
