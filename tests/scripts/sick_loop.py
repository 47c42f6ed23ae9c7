"""own_loop.py, in which rank 1's first process is slow, and has a weight flipped at the end of step 5."""

import runpy
import sys
import time
from pathlib import Path

import harness

import torchpass_hpc as tp
from torchpass_hpc import attach


def suffer(step, place):
    if harness.RANK != 1 or tp.is_replacement():
        return
    if place == "forward":
        time.sleep(0.3)
    elif step == 5:
        (harness.OUT / "ready").touch()
        while not (harness.OUT / "flip").exists():
            time.sleep(0.02)
        sys._getframe(1).f_globals["net"][0].weight.data[0, 0] += 1


harness.strike = suffer
# A recovery ends a hold, so that no further step races with it.
harness._is_asked_to_stop = lambda: attach.runtime().worker.mailbox.abort
runpy.run_path(str(Path(__file__).with_name("own_loop.py")), run_name="__main__")
