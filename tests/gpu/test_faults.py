"""Jobs of three or four ranks go through moves and failures, and end with plain torchrun's bits and files."""

import psutil
import pytest

from gpu.jobs import ON_GPU, OVER_THE_FABRIC, SCRIPT, SMALL, assert_ends_like, changes, move
from support.agents import lose_while_held
from support.local_job import site_settings
from support.training import SCRIPTS

DDP = "zero_first"
# At step 5 the survivors read a gradient and log it. At step 8 nothing in the script waits for the device.
KILL = "1:5:backward:SIGKILL"
FREEZE = "0:8:backward:SIGSTOP"
EACH_STEP = {"TORCHPASS_SNAPSHOT_EVERY": "1"}
WITHOUT_THE_LIBRARY = {
    "import torchpass_hpc as tp": "",
    "tp.register(": "dict(",
    "tp.steps(range(STEPS))": "range(STEPS)",
    "with tp.step():": "if True:",
}


@pytest.fixture
def start(train, reference):
    """Gives the job, and torchrun's results. Those come first, so a fault of the machine shows as one."""

    def run(features, faults, holds=(), nodes=3, nproc=1, script=SCRIPT, env=None, options=(), sizes=SMALL):
        expected = reference(features, SCRIPT, nodes * nproc, **sizes)
        env = sizes | {"TEST_FAULTS": faults, "TORCHPASS_SNAPSHOT_EVERY": "auto"} | (env or {})
        return train(features, holds, script, nodes, nproc, env=env, options=options), expected

    return run


def replaced(job):
    return [event["ranks"] for event in job.events("recovery_finished")]


def steps_ahead(results):
    """Those in which rank 0 had queued its backward pass before the GPU had done it."""
    return sum(note["is_ahead"] for note in results.notes(0, "queue"))


def test_torchrun_repeats_itself(reference, record):
    """If this fails, the other tests cannot tell anything about torchpass."""
    first, second = reference(DDP, SCRIPT, 3, **SMALL), reference(DDP, SCRIPT, 3, **SMALL, TEST_RUN="2")
    record(ranks=3)
    second.assert_identical_to(first)


@pytest.mark.parametrize(
    ("features", "nodes", "nproc", "env"),
    [
        pytest.param(DDP, 3, 1, {}, id="ddp"),
        pytest.param("fsdp2 zero_first", 3, 1, EACH_STEP, id="fsdp2"),
        pytest.param("hsdp device_id", 2, 2, {}, id="hsdp"),
    ],
)
def test_a_move_a_kill_and_a_freeze(start, record, features, nodes, nproc, env):
    job, expected = start(features, f"{KILL} {FREEZE}", [2], nodes, nproc, env=env)
    move(job, f"n{nodes}")
    assert_ends_like(job, expected, ["live_swap"] * 3, strikes=2)
    assert replaced(job) == [[1], [0]]
    if ON_GPU:
        record(steps_ahead=steps_ahead(job.results), steps_ahead_under_torchrun=steps_ahead(expected))
        assert steps_ahead(expected) > 0


def test_compile(start):
    """The model is wide enough, on the CPU too, for the compiler to split its graph at DDP's buckets."""
    job, expected = start("compile", KILL, [2], sizes=SMALL if ON_GPU else SMALL | {"TEST_WIDTH": "256"})
    move(job, "n3")
    assert_ends_like(job, expected, ["live_swap"] * 2, strikes=1)
    assert replaced(job) == [[1]]


def test_transparent(start, tmp_path):
    source = (SCRIPTS / SCRIPT).read_text()
    for line, plain in WITHOUT_THE_LIBRARY.items():
        assert line in source
        source = source.replace(line, plain)
    script = tmp_path / "plain.py"
    script.write_text(source)

    env = {"PYTHONPATH": str(SCRIPTS)}
    job, expected = start(DDP, KILL, [2], script=script, env=env, options=["--transparent"])
    move(job, "n3")
    assert_ends_like(job, expected, ["live_swap"] * 2, strikes=1)
    assert replaced(job) == [[1]]


def test_the_fabric(train, reference, tmp_path):
    """TCP would hide its failure from every other test."""
    variables = SMALL | OVER_THE_FABRIC
    expected = reference("fsdp2", SCRIPT, 3, **variables)
    settings = site_settings(tmp_path, transfer={"fabric": "always", "fabric_min_size": 1})
    job = train("fsdp2", [2, 7], SCRIPT, spares=2, env=variables | EACH_STEP | settings)
    move(job, "n3")
    lose_while_held(job, "n2")
    assert_ends_like(job, expected, ["live_swap"] * 2)
    assert [event["reason"] for event in job.events("fabric_failed")] == []
    assert [event["fabric"] for event in changes(job)] == ["nccl" if ON_GPU else "gloo"] * 2


def test_an_illegal_memory_access(start, record):
    job, expected = start(DDP, "1:4:forward:bug")
    assert_ends_like(job, expected, ["live_swap"], strikes=1)
    fault = job.events("worker_fault")[0]
    record(fault=fault["kind"], signals=sorted({event["signal"] for event in job.events("health_signal")}))
    assert replaced(job) == [[1]]
    # One of torch's threads or destructors may meet the error first, and abort the process.
    assert fault["kind"] in (("device", "killed") if ON_GPU else ("killed",))


def test_a_stall_that_only_the_collectives_timeout_shows(start):
    job, expected = start(DDP, "1:6:forward:stall", env=EACH_STEP | {"TEST_TIMEOUT": "25"})
    assert_ends_like(job, expected, ["live_swap"], strikes=1)
    assert replaced(job) == [[1]]


@pytest.mark.long
def test_warm_restarts(start, tmp_path):
    env = EACH_STEP | site_settings(tmp_path, recovery={"live_swap": False})
    job, expected = start(DDP, KILL, [2], env=env)
    move(job, "n3")
    assert_ends_like(job, expected, ["warm_restart"] * 2, strikes=1)


@pytest.mark.long
def test_a_survivor_in_a_long_backward_pass_keeps_its_process(start):
    job, expected = start(DDP, "0:6:backward:dawdle")
    job.wait_for(job.results.strikes, "rank 0 to be in its backward pass")
    ((_, pid),) = job.results.processes(1)
    psutil.Process(pid).kill()
    assert_ends_like(job, expected, ["live_swap"], strikes=1)
    assert replaced(job) == [[1]]
