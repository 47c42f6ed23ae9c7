"""What the jobs here share. TEST_DEVICE=cuda puts them on GPUs; otherwise they are tiny, and use gloo."""

import os

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
ON_GPU = DEVICE == "cuda"
SCRIPT = "mixed_precision.py"
STEPS = 12
NO_HURRY = 900
"""Seconds to wait for a job. The test's own limit comes first."""

VARIABLES = {"TEST_DEVICE": DEVICE, "OMP_NUM_THREADS": "1"}
if ON_GPU:
    VARIABLES |= {
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",  # Jobs that run side by side would want the same port.
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCHINDUCTOR_COMPILE_THREADS": "2",
    }


def sized(width, depth, rows, steps):
    """The script's variables. On the CPU the model is always tiny."""
    sizes = (width, depth, rows, steps) if ON_GPU else (32, 2, 8, min(steps, 25))
    names = ("TEST_WIDTH", "TEST_DEPTH", "TEST_ROWS", "TEST_STEPS")
    return VARIABLES | dict(zip(names, map(str, sizes), strict=True))


SMALL = sized(width=512, depth=4, rows=256, steps=STEPS)
OVER_THE_FABRIC = {"TEST_FABRIC": "1"}
"""In a move a rank's old process sends to its new one, and they share a GPU however many there are."""


def changes(job):
    """The moves and recoveries, in order."""
    return [event for event in job.events() if event["event"] in ("move_finished", "recovery_finished")]


def move(job, node):
    done = job.migrate(node)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_ends_like(job, expected, rungs, strikes=0):
    """The faults have struck, those rungs have dealt with them, and the bits and files are torchrun's."""
    __tracebackhide__ = True
    assert job.wait(NO_HURRY) == 0, [event["reason"] for event in job.events("job_ended")]
    assert job.results.strikes() == strikes
    assert [event["rung"] for event in changes(job)] == rungs, [event["reason"] for event in changes(job)]
    assert not job.events("unprotected")
    # A step may have been finished on some ranks only, and is then repeated without being counted.
    most_repeats = sum(event["steps_redone"] + 1 for event in job.events("recovery_finished"))
    job.results.assert_identical_but_for_repeats(expected, most_repeats)
    assert _logs(job.results) == _logs(expected)


def _logs(results):
    return {path.name: path.read_text() for path in results.directory.glob("log*.txt")}
