"""What depends on torch's release: the self-check, the new NCCL backend, and what a worker prints at exit."""

import json
from importlib.util import find_spec

import pytest
import torch.distributed as dist

SITE = """
import ctypes, pathlib, threading, types
from torchpass_hpc.imports import when_imported

STRUCK = pathlib.Path({struck!r})

def crash(*_):
    STRUCK.touch()
    ctypes.string_at(0)

def hang(*_):
    STRUCK.touch()
    threading.Event().wait()

def set_the_clock(self_check):
    # Its time runs out once the hang has begun, and no sooner.
    ticks, sleep = iter(range(0, 10**9, 100)), self_check.time.sleep
    monotonic = lambda: next(ticks) if {fault} is hang and STRUCK.exists() else 0
    self_check.time = types.SimpleNamespace(monotonic=monotonic, sleep=sleep)

when_imported("torchpass_hpc.comms.releases", lambda module: setattr(module, "TESTED", ()))
when_imported("torchpass_launcher.forkserver.self_check", set_the_clock)
if {fault}:
    when_imported("torchpass_hpc.comms.backends", lambda module: setattr(module, "install", {fault}))
"""
FAILED = "failed the self-check, so moves and failures will be warm restarts: "


@pytest.mark.parametrize(
    ("fault", "said", "rung"),
    [
        pytest.param(
            None, "passed the self-check, so live swaps are on", "live_swap", marks=pytest.mark.long
        ),
        ("crash", FAILED + "it crashed (Segmentation fault)", "warm_restart"),
        pytest.param("hang", FAILED + "it did not end within 60 s", "warm_restart", marks=pytest.mark.long),
    ],
    ids=["sound", "crash", "hang"],
)
def test_on_an_untested_release_the_self_check_chooses_the_rung(
    train, reference, tmp_path, fault, said, rung
):
    site, struck = tmp_path / "site", tmp_path / "planted"
    site.mkdir()
    (site / "sitecustomize.py").write_text(SITE.format(struck=str(struck), fault=fault))
    env = {"PYTHONPATH": str(site), "TEST_FAULTS": "1:3:forward:SIGKILL"}
    job = train("range", script="own_loop.py", nodes=2, spares=0, env=env)

    assert job.wait() == 0
    assert job.results.strikes() == 1 and struck.exists() == bool(fault)
    assert job.stderr.count(said) == 1
    assert [event["rung"] for event in job.events("recovery_finished")] == [rung]
    job.results.assert_identical_but_for_repeats(reference("range", "own_loop.py", 2), 1)


@pytest.mark.skipif(not find_spec("triton"), reason="needs make test-torch TORCH=2.16")
def test_a_worker_prints_nothing_as_it_exits(train):
    """With a CUDA build of torch 2.16, Triton would list each of its objects that was still held."""
    job = train(nodes=1, spares=0)
    assert job.wait() == 0
    assert [line for line in job.stderr.splitlines() if not line.startswith("torchpass: ")] == []


@pytest.mark.skipif(
    not hasattr(dist.distributed_c10d, "_create_nccl2_process_group"),
    reason="needs make test-torch TORCH=2.16",
)
def test_the_new_nccl_backend_is_rebuilt_on_its_gpu_and_never_connects_in_a_set_up_that_is_replayed(
    train, reference
):
    job = train(holds=[3], script="new_nccl.py", env={"TEST_FAULTS": "0:6:forward:SIGKILL"})
    assert job.migrate("n3").returncode == 0
    assert job.wait() == 0
    events = *job.events("move_finished"), *job.events("recovery_finished")
    assert [event["rung"] for event in events] == ["live_swap"] * 2

    def made(rank, process):
        calls = list(map(json.loads, (job.directory / f"nccl{rank}.jsonl").read_text().splitlines()))
        pid = list(dict.fromkeys(call["pid"] for call in calls))[process]
        return [
            (call["ranks"], call["device"], call["connects"], call["is_urgent"])
            for call in calls
            if (call["pid"], call["call"]) == (pid, "make")
        ]

    def backends(connects):
        return [([0, 1, 2], "cuda:0", connects, False), ([0, 1], "cuda:0", connects, True)]

    assert made(1, 0) == backends(connects=True) * 3
    assert made(0, 1) == backends(connects=False) + backends(connects=True)
    job.results.assert_identical_but_for_repeats(reference(script="new_nccl.py"), 1)
