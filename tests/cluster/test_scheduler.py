"""The scheduler package against a real Slurm, called as the job's owner."""

import json
import os
import re
import shlex
from collections import Counter

import pytest

from support.waiting import wait_until
from torchpass_launcher.scheduler.hostlist import expand

pytestmark = pytest.mark.nodes(3)

PRELUDE = """
import dataclasses, os, subprocess, sys
import msgspec
from torchpass_launcher.scheduler.allocation import Allocation
from torchpass_launcher.scheduler.listing import list_jobs
from torchpass_launcher.scheduler.slurm import Slurm
from torchpass_launcher.scheduler.srun import current_nodes, srun_command

def show(value):
    print(msgspec.json.encode(value).decode(), flush=True)
"""
LAUNCH = f"""{PRELUDE}
allocation = Allocation.from_environment(os.environ)
allocation = dataclasses.replace(allocation, job_nodes=current_nodes(allocation.job_id))
task = 'echo $SLURMD_NODENAME cpus=$SLURM_CPUS_ON_NODE gpus=$CUDA_VISIBLE_DEVICES $SHOW >> tasks'
argv, env = srun_command(allocation, os.environ, sys.argv[1:], ["bash", "-c", task])
sys.exit(subprocess.run(argv, env=env).returncode)
"""
WHERE = f"""{PRELUDE}
sys.stdout = open("where", "a")
found = Allocation.from_environment(os.environ)
show([found.step and found.step.node, found.inside_step])
"""
EVERYTHING = ["n1 cpus=4 gpus=0,1", "n2 cpus=4 gpus=0,1", "n3 cpus=4 gpus=0,1"]


def evaluate(cluster, expression, env=None):
    return json.loads(cluster.run(["python", "-c", f"{PRELUDE}\nshow({expression})"], env=env).stdout)


def poll(job, lead=600, env=None):
    flags = evaluate(job.cluster, f"Slurm({job.id!r}, {lead}).poll({job.cluster.nodes})", env)
    return {node: (flag["kind"], flag["reason"]) for node, flag in flags.items()}


def release(job, *nodes):
    return evaluate(job.cluster, f"Slurm({job.id!r}, 0).release({nodes})")


def start_job(cluster, *options):
    job = cluster.sbatch("echo started; sleep infinity", f"--nodes={len(cluster.nodes)}", *options)
    job.wait_for_output("started")
    return job


def reserve(cluster, name, nodes, start, flags="maint,ignore_jobs"):
    settings = f"reservationname={name} nodes={nodes} starttime={start} flags={flags}"
    cluster.scontrol("create", "reservation", *settings.split(), "duration=600", "users=trainer")


def lines(path):
    return sorted(path.read_text().splitlines())


def on_a_terminal(cluster, command):
    cluster.run(["script", "--quiet", "--return", "--command", command, "/dev/null"])


@pytest.mark.nodes(1)
def test_host_lists_expand_as_scontrol_does(cluster):
    for text in ["n[08-11,3],m1", "r[1-2]n[01-02]", "a[1-2]b[3-4]c[5-6]d[7-8]", "n[9-10],n9", "[1-2]", "a b"]:
        assert expand(text) == cluster.scontrol("show", "hostnames", text).split()


@pytest.mark.nodes(5)
@pytest.mark.slurm_conf("RebootProgram=/bin/true")
def test_poll_reports_each_kind_of_flag(cluster):
    job = start_job(cluster, "--no-kill")
    assert poll(job) == {}

    cluster.drain("n1", "fan swap")
    cluster.scontrol("update", "nodename=n2", "state=fail", "reason=ECC")
    cluster.scontrol("update", "nodename=n3", "state=down", "reason=dead")
    cluster.scontrol("reboot", "ASAP", "reason=kernel", "n4")
    cluster.scontrol("reboot", "n5")

    flags = poll(job)
    assert [kind for kind, _ in flags.values()] == ["drain", "fail", "down", "reboot", "reboot"]
    assert [flags[node][1] for node in ("n1", "n2", "n3", "n4")] == ["fan swap", "ECC", "dead", "kernel"]

    cluster.resume("n1")
    assert "n1" not in poll(job)


@pytest.mark.long
@pytest.mark.optional
@pytest.mark.skipif(not os.environ.get("TEST_PYSLURM"), reason="TEST_PYSLURM names no folder with pyslurm")
def test_a_real_pyslurm_gives_the_flags_that_sinfo_does(make_cluster):
    folder = os.environ["TEST_PYSLURM"]
    cluster = make_cluster(nodes=5, conf="RebootProgram=/bin/true", expose=[folder])
    job = start_job(cluster, "--no-kill")
    cluster.drain("n1", "fan swap")
    cluster.scontrol("update", "nodename=n2", "state=fail", "reason=ECC")
    cluster.scontrol("update", "nodename=n3", "state=down", "reason=dead")
    cluster.scontrol("reboot", "ASAP", "reason=kernel", "n4")
    asking = f"[(slurm := Slurm({job.id!r}, 0)).poll({cluster.nodes}), slurm.take_remarks()]"

    flags, [remark] = evaluate(cluster, asking, {"PYTHONPATH": folder})

    assert remark["text"] == "node states come from pyslurm"
    assert len(flags) == 4 and flags == evaluate(cluster, asking)[0]


@pytest.mark.long
@pytest.mark.slurm_conf("FederationParameters=fed_display")
def test_a_poll_and_a_look_at_the_job_ask_only_this_cluster(cluster):
    def requests():
        by_type = cluster.run("sdiag", user="root").stdout
        counts = re.findall(r"^\s+(REQUEST_\w+_INFO\w*) +\( *\d+\) count:(\d+)", by_type, re.MULTILINE)
        return Counter({name: int(count) for name, count in counts if name != "REQUEST_STATS_INFO"})

    job = start_job(cluster)
    before = requests()
    assert poll(job) == {}
    polled = requests()
    evaluate(cluster, f"Slurm({job.id!r}, 0).facts()")

    assert (polled - before).total() == 3
    assert 0 < (requests() - polled).total() <= 2


def test_poll_is_blind_to_the_users_settings_and_keeps_any_reason(cluster):
    job = start_job(cluster)
    cluster.scontrol("update", "partitionname=main", "hidden=yes")
    reason = "Xid 48 | gpu=0\nn3|idle+drain|" + "long " * 60
    cluster.drain("n2", reason + os.fsdecode(b"\xff"))
    reserve(cluster, "firmware", "n1", "now+5minutes")
    settings = {
        "SINFO_FORMAT": "%P",
        "SINFO_PARTITION": "other",
        "SQUEUE_STATES": "pending",
        "SQUEUE_USERS": "root",
        "SLURM_TIME_FORMAT": "relative",
        "TZ": "UTC-11",
    }

    flags = poll(job, env=settings)

    assert flags.keys() == {"n1", "n2"}
    assert flags["n1"][0] == "maintenance"
    assert flags["n2"] == ("drain", reason + "\ufffd")


@pytest.mark.nodes(5)
def test_maintenance_counts_once_it_is_near_and_inside_the_jobs_time(cluster):
    job = start_job(cluster, "--time=60")
    reserve(cluster, "active", "n1", "now")
    reserve(cluster, "soon", "n2", "now+30minutes")
    reserve(cluster, "afterwards", "n3", "now+90minutes")
    reserve(cluster, "course", "n4", "now", flags="ignore_jobs")
    reserve(cluster, "floating", "n5", "now+5minutes", flags="maint,ignore_jobs,time_float")
    wait_until(lambda: "maintenance" in cluster.node_state("n5"), "Slurm to mark the node all the same")

    assert poll(job, lead=600).keys() == {"n1"}
    flags = poll(job, lead=86400)
    assert flags.keys() == {"n1", "n2"}
    assert flags["n2"][0] == "maintenance"
    assert "soon" in flags["n2"][1]


def test_a_job_inside_a_maintenance_reservation_is_left_alone(cluster):
    reserve(cluster, "burn_in", "n[1-3]", "now")
    job = start_job(cluster, "--reservation=burn_in")
    wait_until(lambda: "maintenance" in cluster.node_state("n2"), "the reservation to begin")

    assert poll(job) == {}


@pytest.mark.slurm_conf("PrivateData=reservations")
def test_a_private_reservation_is_seen_once_it_begins(cluster):
    job = start_job(cluster)
    settings = "reservationname=secret nodes=n2 starttime=now duration=60 flags=maint,ignore_jobs users=root"
    cluster.scontrol("create", "reservation", *settings.split())
    wait_until(lambda: "maintenance" in cluster.node_state("n2"), "the reservation to begin")

    assert poll(job) == {"n2": ("maintenance", "a maintenance reservation is active")}


@pytest.mark.nodes(4)
def test_release_hands_back_all_but_the_batch_host(cluster):
    job = start_job(cluster)
    cluster.drain("n2")

    kept = release(job, "n1", "n2", "n4")

    assert list(kept) == ["n1"]
    assert "DOWN" in kept["n1"]
    assert job.nodes() == evaluate(cluster, f"current_nodes({job.id!r})") == ["n1", "n3"]
    assert job.state() == "RUNNING"
    wait_until(lambda: cluster.node_state("n2") == {"idle", "drain"}, "n2 to be drained")
    assert list(cluster.home.glob("*resize*")) == []
    assert release(job, "n2") == {}


def test_a_refused_release_comes_back_as_the_reason(cluster):
    job_id = cluster.run("sbatch --parsable --nodes=3 --wrap 'sleep infinity'", user="root").stdout.strip()
    wait_until(lambda: evaluate(cluster, f"current_nodes({job_id!r})"), "root's job to start")

    kept = evaluate(cluster, f"Slurm({job_id!r}, 0).release(['n3'])")

    assert kept["n3"].startswith("scontrol failed: ")
    assert evaluate(cluster, f"current_nodes({job_id!r})") == cluster.nodes


def test_release_leaves_the_other_tasks_of_an_array_alone(cluster):
    job = cluster.sbatch("echo $SLURM_JOB_ID >> ids; sleep infinity", "--nodes=3", "--array=0-1", "--mem=100")
    ids = cluster.home / "ids"
    wait_until(lambda: ids.exists() and len(lines(ids)) == 2, "both tasks to start")
    [other] = set(lines(ids)) - {job.id}

    assert release(job, "n3") == {}

    assert evaluate(cluster, f"current_nodes({job.id!r})") == ["n1", "n2"]
    assert evaluate(cluster, f"current_nodes({other!r})") == cluster.nodes


@pytest.mark.nodes(1)
def test_a_job_is_found_by_its_id_even_after_it_ends(cluster):
    directory = cluster.write("a run|2/file", "").parent
    job = cluster.sbatch("true", f"--chdir={directory}")
    job.wait()

    assert evaluate(cluster, "[str(each.work_dir) for each in list_jobs('--states=all')]") == [str(directory)]
    assert evaluate(cluster, "current_nodes('999')") is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--cpus-per-task=4 --gres=gpu:2", EVERYTHING),
        ("--ntasks-per-node=4 --gpus-per-node=2 --gpu-bind=single:2 --mem-per-cpu=100", EVERYTHING),
        ("--ntasks-per-node=2 --cpus-per-task=2 --gpus-per-task=1", EVERYTHING),
        ("--ntasks=12 --gpus=6 --export=NONE", EVERYTHING),
        ("--gpus-per-node=2 --cpus-per-gpu=2", EVERYTHING),
        ("--gpus=6 --ntasks-per-gpu=2", EVERYTHING),
        ("--exclusive --ntasks-per-node=1 --gres=gpu:2", EVERYTHING),
        ("--exclusive", EVERYTHING),
        ("--cpus-per-task=4 --threads-per-core=1 --gres=gpu:2", EVERYTHING),
        ("--cpus-per-task=3 --gres=gpu:1", [f"n{i} cpus=3 gpus=0" for i in (1, 2, 3)]),
        ("--ntasks=5 --cpus-per-task=2 --gpus-per-task=1", [*EVERYTHING[:2], "n3 cpus=2 gpus=0"]),
    ],
)
def test_each_task_gets_all_that_the_job_holds_on_its_node(cluster, options, expected):
    cluster.write("launch.py", LAUNCH)
    job = cluster.sbatch(f"PATH={shlex.quote(cluster.path)} python launch.py", "--nodes=3", *options.split())

    assert job.wait() == "COMPLETED"
    assert lines(cluster.home / "tasks") == expected


@pytest.mark.parametrize("gpus", ["--gres=gpu:2", "--gpus=6", "--gpus-per-task=1"])
def test_srun_works_again_after_a_release(cluster, gpus):
    cluster.write("launch.py", LAUNCH)
    cluster.write("release.py", f"{PRELUDE}\nassert not Slurm(os.environ['SLURM_JOB_ID'], 0).release(['n2'])")
    script = "python release.py && python launch.py"
    job = cluster.sbatch(script, "--nodes=3", "--ntasks-per-node=2", "--cpus-per-task=2", gpus)

    assert job.wait() == "COMPLETED"
    assert lines(cluster.home / "tasks") == [EVERYTHING[0], EVERYTHING[2]]
    assert job.output() == ""


def test_tasks_keep_cpus_per_task_on_unequal_nodes(cluster):
    cluster.write("launch.py", LAUNCH)
    wrapper = """bash -c 'SHOW=$SLURM_CPUS_PER_TASK exec "$@"' -"""
    job = cluster.sbatch(f"python launch.py {wrapper}", "--nodes=3", "--ntasks=5", "--cpus-per-task=2")

    assert job.wait() == "COMPLETED"
    assert lines(cluster.home / "tasks") == ["n1 cpus=4 gpus= 2", "n2 cpus=4 gpus= 2", "n3 cpus=2 gpus= 2"]


def test_extra_arguments_override_and_wrap(cluster):
    cluster.write("launch.py", LAUNCH)
    job = cluster.sbatch("python launch.py --cpus-per-task=2 env SHOW=wrapped", "--nodes=3", "-c4")

    assert job.wait() == "COMPLETED"
    assert lines(cluster.home / "tasks") == [f"{node} cpus=2 gpus= wrapped" for node in cluster.nodes]


@pytest.mark.parametrize(
    "shell",
    [
        "salloc -N3 -c4 --gres=gpu:2",
        "salloc -N3 -c4 --gres=gpu:2 srun --interactive --preserve-env --pty",
        "srun -N3 -c4 --gres=gpu:2 --pty",
    ],
)
def test_an_interactive_shell_can_start_the_tasks(cluster, shell):
    cluster.write("launch.py", LAUNCH)
    on_a_terminal(cluster, f"{shell} bash -c 'if [ -t 0 ]; then python launch.py; fi'")

    assert lines(cluster.home / "tasks") == EVERYTHING


def test_steps_and_jobs_started_from_a_pty_shell_are_not_mistaken_for_it(cluster):
    cluster.write("where.py", WHERE)
    cluster.write(
        "shell.sh",
        "set -e\n"
        "python where.py\n"
        "srun --overlap --unbuffered bash -c 'python where.py; true'\n"
        "sbatch --wait --nodes=3 --ntasks=3 --mem=100 --wrap 'python where.py'\n",
    )
    on_a_terminal(cluster, "srun -N1 --mem=100 --pty bash shell.sh")

    found = [json.loads(line) for line in (cluster.home / "where").read_text().splitlines()]
    assert found == [[None, True], ["n1", True], [None, False]]


def test_a_launcher_that_is_itself_the_pty_task_is_part_of_the_step(cluster):
    cluster.write("where.py", WHERE)
    on_a_terminal(cluster, "srun -N3 --pty python where.py")

    assert list(map(json.loads, lines(cluster.home / "where"))) == [[node, True] for node in cluster.nodes]
