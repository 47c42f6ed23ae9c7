"""own_loop.py in a process that notes what it was given, and may have a child that is hard to end."""

import os
import runpy
import signal
import subprocess
from pathlib import Path

from harness import FEATURES, RANK, note

note("start", environment=dict(os.environ))
signal.signal(signal.SIGUSR1, lambda *_: note("signal"))
if "daemon" in FEATURES:
    subprocess.run(["setsid", "--fork", "env", "--ignore-signal", "sleep", "infinity"], check=True)
runpy.run_path(str(Path(__file__).with_name("own_loop.py")))
if "fails_at_end" in FEATURES and RANK == 1:
    raise OSError("the results cannot be written")
