"""Slurm runs the installed health check itself, with no wrapper and so with next to no environment."""

import json

import pytest

from support.fake_nvml import DRIVER_NOT_LOADED, FakeNvml
from support.fake_ports import write_port
from support.slurm_plugin import make_install
from support.waiting import wait_until


@pytest.fixture
def site(tmp_path):
    (directory := tmp_path / "site").mkdir(0o755)
    return directory


def configure(cluster, nvml, **health):
    nvml.install(cluster)
    cluster.write_system_config(json.dumps({"health": {"interval": 0.2} | health}))


def drain_reason(cluster, node):
    """Empty if it is not drained."""
    state, _, reason = cluster.run(["sinfo", "-h", "-N", "-n", node, "-o", "%T|%E"]).stdout.partition("|")
    return reason.strip() if "drain" in state else ""


def wait_for_drain(cluster, node):
    return wait_until(lambda: drain_reason(cluster, node), f"{node} to be drained")


def test_only_what_root_finds_drains_a_node_and_an_admins_reason_stays(make_cluster, site):
    nvml = FakeNvml(site, ["n1", "n2", "n3"], gpus=2)
    program = make_install(site) / "health-check"
    cluster = make_cluster(
        nodes=3, conf=f"HealthCheckProgram={program}\nHealthCheckInterval=8", expose=[site]
    )
    cluster.drain("n3", "fan swap")
    nvml.remove_last("n2")
    nvml.set("n3", init=DRIVER_NOT_LOADED)
    check = {"name": "scratch; $(id)", "command": ["sh", "-c", "test $TORCHPASS_NODE != n2"]}
    configure(cluster, nvml, checks=[check])

    assert wait_for_drain(cluster, "n2") == (
        "torchpass: GPU 1 is missing: Slurm counts 2, and NVML finds 1 GPU; "
        "the check scratch; $(id) exits with status 1"
    )

    users = cluster.write("users.yaml", json.dumps({"health": {"checks": [check | {"command": ["false"]}]}}))

    def by_hand(node, *options):
        env = {"TORCHPASS_CONFIG": users}
        done = cluster.run([program, *options], user="root", node=node, env=env, check=False)
        return done.returncode, done.stdout.strip()

    no_driver = "torchpass: Slurm counts 2 GPUs, but the driver does not load: Driver Not Loaded"
    assert (by_hand("n1"), by_hand("n3")) == ((0, ""), (1, no_driver))
    assert [drain_reason(cluster, node) for node in ("n1", "n3")] == ["", "fan swap"]


@pytest.mark.long
def test_the_epilog_and_the_prolog_keep_a_bad_node_from_the_next_job(make_cluster, site):
    nvml, ports = FakeNvml(site, ["n1", "n2"], gpus=2), site / "infiniband"
    write_port(ports, "mlx5_0")
    write_port(ports, "uncabled", is_up=False)
    program = make_install(site) / "health-check"
    cluster = make_cluster(nodes=2, conf=f"Prolog={program}\nEpilog={program}", expose=[site])
    configure(cluster, nvml, infiniband=str(ports), policy=[{"name": "ib_down", "sustain": 0.5}])

    def run_on_n1(meanwhile):
        job = cluster.sbatch("echo started; until rm go; do sleep 0.1; done", "--nodelist=n1", "--gres=gpu:1")
        job.wait_for_output("started")
        meanwhile()
        cluster.write("go", "")
        assert job.wait() == "COMPLETED"
        wait_until(lambda: not cluster.run("squeue -h -t completing").stdout, "the Epilog's end")
        return drain_reason(cluster, "n1")

    config = cluster.directory / "etc/torchpass/config.yaml"
    good = config.read_text()
    assert run_on_n1(lambda: config.write_text("health: {interval: soon}")) == ""
    config.write_text(good)
    assert run_on_n1(lambda: write_port(ports, "mlx5_0", is_up=False)) == (
        "torchpass: port mlx5_0:1 is down (1: DOWN)"
    )

    nvml.raise_uncorrected_error("n2")
    dry_run = cluster.run([program, "--dry-run"], user="root", node="n2", check=False)
    assert (dry_run.returncode, drain_reason(cluster, "n2")) == (1, "")
    job = cluster.sbatch("touch ran", "--nodelist=n2")
    assert "uncorrected ECC error" in wait_for_drain(cluster, "n2")
    wait_until(lambda: job.state() not in ("RUNNING", "COMPLETING"), "the job to be turned away")
    assert "uncorrected ECC error" in drain_reason(cluster, "n2")
    assert not (cluster.home / "ran").exists()
