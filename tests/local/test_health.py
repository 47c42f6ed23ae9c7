"""Whole jobs whose nodes fall sick, through the real pynvml and real check commands."""

import pytest

from support import fake_nvml
from support.fake_nvml import FakeNvml, rising
from support.local_job import site_settings

NODES = [f"n{number}" for number in range(1, 7)]


@pytest.fixture
def watched(train, tmp_path):
    def start(nvml, holds, health=None, script="own_loop.py", features="range", env=None, **layout):
        check = {"name": "disk", "command": ["sh", "-c", f"! test -e {tmp_path}/bad-$TORCHPASS_NODE"]}
        policy = [{"name": "ecc_corrected", "sustain": 0.6}]
        health = {"interval": 0.2, "checks": [check], "policy": policy} | (health or {})
        env = nvml.env | site_settings(tmp_path, health=health, heartbeat={"timeout": 60}) | (env or {})
        return train(features, holds, script, env=env, **{"nodes": 2} | layout)

    return start


def details(job, event, *keys):
    return [tuple(each[key] for key in keys) for each in job.events(event)]


def wait_for_event(job, name, count=1):
    return job.wait_for(lambda: job.events(name)[count - 1 :], f"the event {name}")[0]


def test_sick_nodes_get_no_ranks_and_rising_ecc_moves_them_to_a_fitting_spare(watched, reference, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml", NODES)
    (tmp_path / "bad-n1").touch()
    nvml.set("n3", model="NVIDIA A100")
    for node in NODES:
        nvml.set(node, clique=int(node in ("n2", "n6")), temperature=fake_nvml.NOT_SUPPORTED)
    job = watched(nvml, holds=[4], spares=4)
    job.wait_until_held()
    assert job.events("job_started")[0]["nodes"] == {"n4": [0], "n2": [1]}

    nvml.raise_xid("n4", 31)
    nvml.set("n2", corrected=rising(1000))
    wait_for_event(job, "move_finished")
    nvml.set("n5", field230_0=4)
    wait_for_event(job, "node_set_aside", 2)
    refused = job.torchpass("migrate", "n4")
    assert (refused.returncode, "no spare has its GPU model, NVIDIA H100" in refused.stderr) == (2, True)
    job.let_go()

    assert job.wait() == 0
    assert details(job, "move_finished", "node", "to", "trigger", "rung") == [
        ("n2", "n6", "health", "live_swap")
    ]
    assert details(job, "node_set_aside", "node", "signal") == [("n1", "check"), ("n5", "gpu_drain")]
    assert details(job, "health_signal", "node", "signal") == [("n4", "xid_31"), ("n2", "ecc_corrected")]
    assert job.stderr.count("NVML does not report temperature") == 1
    assert job.results.takeovers() == {0: [], 1: [5]}
    job.results.assert_identical_to(reference("range", "own_loop.py", world_size=2))


def test_a_straggler_is_named_and_an_uncorrected_error_undoes_the_steps_since(watched, reference, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml", NODES)
    health = {"policy": [{"name": "straggler", "sustain": 0.5}], "probe_timeout": 300}
    job = watched(nvml, holds=[6], health=health, script="sick_loop.py")
    job.wait_for((tmp_path / "ready").exists, "step 5")
    job.wait_for(
        lambda: ("n2", "straggler") in details(job, "health_signal", "node", "signal"), "a straggler"
    )

    nvml.hold_after_a_clean_reading("n2")
    (tmp_path / "flip").touch()
    job.wait_until_held()
    nvml.set("n2", uncorrected=1, temperature=50)
    assert "uncorrected ECC error" in wait_for_event(job, "recovery_finished")["cause"]
    job.let_go()

    assert job.wait() == 0
    assert details(job, "recovery_finished", "rung", "to", "step") == [("live_swap", ["n3"], 5)]
    assert not job.events("move_started")
    clean = reference("range", "own_loop.py", world_size=2)
    for rank in (0, 1):
        assert job.results.outcome()[rank][7:] == clean.outcome()[rank][5:]
    assert job.results.outcome()[1][6] != clean.outcome()[1][6]


@pytest.mark.long
def test_one_bad_gpu_costs_one_gpu_and_the_next_costs_the_node(watched, reference, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml", NODES, gpus=4)
    nvml.set("n2", 1, remap_failed=1)
    job = watched(nvml, holds=[2, 6, 10], script="observed_loop.py", options=["--spare-gpus", 3])
    job.wait_until_held()
    nvml.set("n2", 0, corrected=rising(1000))
    wait_for_event(job, "move_finished")
    job.let_go()
    for count, gpu in enumerate((2, 3), 1):
        job.wait_until_held()
        nvml.raise_xid("n2", 79, gpu)
        wait_for_event(job, "health_signal", 2 + count)
        job.let_go()
        wait_for_event(job, "recovery_finished", count)

    assert job.wait() == 0
    assert details(job, "move_finished", "node", "to", "rung") == [("n2", "n2", "warm_restart")]
    assert details(job, "recovery_finished", "rung", "to") == [("live_swap", []), ("live_swap", ["n3"])]
    gpus = [start["environment"]["CUDA_VISIBLE_DEVICES"] for start in job.results.notes(1, "start")]
    assert gpus == ["0", "2", "3", "0"]
    job.results.assert_identical_but_for_repeats(reference("range", "own_loop.py", world_size=2), 2)


@pytest.mark.long
def test_a_hung_driver_and_a_check_that_fails_everywhere_stop_nothing(watched, reference, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml", NODES)
    nvml.set("n1", init="hang")
    check = {"name": "shared", "command": ["test", "!", "-e", str(tmp_path / "outage")]}
    job = watched(nvml, holds=[4], health={"probe_timeout": 3, "interval": 1, "checks": [check]})
    job.wait_until_held()
    (tmp_path / "outage").touch()
    wait_for_event(job, "health_widespread")
    job.wait_for(lambda: ("n1", "driver_hang") in details(job, "health_signal", "node", "signal"), "the hang")
    job.let_go()

    assert job.wait() == 0
    assert job.results.takeovers() == {0: [], 1: []}
    job.results.assert_identical_to(reference("range", "own_loop.py", world_size=2))


@pytest.mark.long
def test_log_only_changes_nothing(watched, reference, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml", NODES)
    (tmp_path / "bad-n1").touch()
    job = watched(nvml, holds=[4], health={"log_only": True})
    job.wait_until_held()
    nvml.raise_uncorrected_error("n2")
    assert "it would be treated as failed" in wait_for_event(job, "health_signal", 2)["reason"]
    job.let_go()

    assert job.wait() == 0
    assert job.events("job_started")[0]["nodes"] == {"n1": [0], "n2": [1]}
    assert job.results.takeovers() == {0: [], 1: []}
    job.results.assert_identical_to(reference("range", "own_loop.py", world_size=2))


@pytest.mark.long
def test_a_script_without_the_library_that_dies_of_its_gpu_restarts_on_a_spare(launch, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml", NODES)
    (tmp_path / "site.yaml").write_text("health: {interval: 1h}\nrecovery: {cold_restart: always}")
    once = f"""
    test $RANK = 1 && mkdir struck || exit 0
    printf {fake_nvml.LOST} > {nvml.directory}/n2/0.every; exit 1
    """
    options = ["--standalone", "--nnodes", 2, "--spares", 1, "--site-config", "site.yaml", "--no-python"]
    job = launch("torchpass-run", *options, "sh", "-c", once, env=nvml.env)

    assert job.wait() == 0
    assert details(job, "node_set_aside", "node", "signal") == [("n2", "gpu_lost")]
    assert details(job, "recovery_finished", "rung", "to") == [("cold_restart", ["n3"])]
