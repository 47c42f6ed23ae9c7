"""A worker under --run-path, which torchrun makes a multiprocessing child of its own.

Arguments: the start method, the script, the script's arguments.
"""

import multiprocessing
import os
import sys
import sysconfig

if __name__ == "__main__":
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = sysconfig.get_path("scripts")

    from torch.distributed.elastic.multiprocessing.errors import record
    from torch.distributed.run import run_script_path

    if sys.argv[1] != "fork":
        multiprocessing.set_start_method(sys.argv[1])
    sys.stdin = open(os.devnull)  # noqa: SIM115
    record(run_script_path)(*sys.argv[2:])
