"""What the write guard adds to the things that a healthy step does with files."""

import statistics
import tempfile
from contextlib import closing
from pathlib import Path

from support.guarded import Job

_ROUNDS, _CALLS = 7, 2000
_SET_UP = "import timeit, time; log = open('log', 'a'); Path('sample').write_bytes(bytes(4096))"
_WORK = {
    "Nothing": "pass",
    "Reads a small file": "Path('sample').read_bytes()",
    "Prints a line and flushes it": "print('step', 0.5, file=log, flush=True)",
    "Opens a log, adds a line and closes it": "with open('other', 'a') as file: print('step', file=file)",
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, closing(Job(Path(folder))) as job:
        plain, guarded = job.start(LD_PRELOAD="", TORCHPASS_SETUP_DIR=""), job.start()
        for process in (plain, guarded):
            process(_SET_UP)
        guarded.snapshot(0)
        for name, work in _WORK.items():
            steps = {plain: work, guarded: f"guard.mark((0, 0))\n{work}"}
            timing = "result = timeit.timeit({!r}, timer=time.process_time, number={}, globals=globals())"
            rounds = [
                [each(timing.format(step, _CALLS)) for each, step in steps.items()] for _ in range(_ROUNDS)
            ]
            without, within = (statistics.median(each) / _CALLS * 1e6 for each in zip(*rounds, strict=True))
            print(f"| {name} | {without:.0f} | {within:.0f} |")


if __name__ == "__main__":
    main()
