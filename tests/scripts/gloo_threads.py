"""For the end of a training script, also of one that must not import torchpass."""

import re
import time
from contextlib import suppress
from pathlib import Path


def wait_for_gloo_to_rest():
    """Its threads need the GIL to drop their last operation, which can abort a process that is ending."""

    def states():
        statuses = (task.joinpath("status") for task in Path("/proc/self/task").iterdir())
        with suppress(OSError):
            texts = [text for status in statuses if "pt_gloo_runloop" in (text := status.read_text())]
            return [re.findall(r"State:\s+(\w)|ctxt_switches:\s+(\d+)", text) for text in texts]

    before = None
    while (now := states()) is None or now != before or any(state[0][0] != "S" for state in now):
        before = now
        time.sleep(0.01)
