"""A spare never changes what is trained: the launcher refuses, and `doctor --fix` converts."""

import itertools
import re

import pytest

from support.slurm_cluster import Cluster
from support.slurm_training import (
    QUICK_HEARTBEAT,
    SAY_RANK,
    USERS_SRUN,
    Launched,
    SlurmTraining,
    path_without_slurm,
)
from support.training import SCRIPTS

pytestmark = pytest.mark.nodes(3)

SAY_ARGUMENT = "--no-python sh -c 'echo trained $WORLD_SIZE $0 $NODES'"
# As TorchTitan's and PyTorch's own are laid out.
FOR_TORCHRUN = """\
#!/bin/bash
#SBATCH --job-name=pretrain

#SBATCH --ntasks=2
#SBATCH --nodes=2
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=2

hosts=( $(scontrol show hostnames $SLURM_JOB_NODELIST) )
first_ip=$(srun --nodes=1 --ntasks=1 -w "${hosts[0]}" hostname --ip-address)
export SHARDS=$((SLURM_NNODES * 4))
echo "shards $SHARDS"
srun torchrun --nnodes 2 --nproc_per_node 1 --rdzv_id 7 --rdzv_backend c10d \\
    --rdzv_endpoint "$first_ip:29500" $SCRIPT
"""


def test_a_spare_that_would_change_the_training_or_is_not_real_is_refused(cluster):
    attempts = [
        f"torchpass-run --spares 1 {SAY_ARGUMENT} $((60 / SLURM_NNODES))",
        f"torchpass-run --standalone --spares 1 {SAY_RANK}",
        f'torchpass-run --spares 1 --srun-args "env -i PATH=$PATH" {SAY_RANK}',
        f"{USERS_SRUN} env -i PATH=$PATH torchpass-run --spares 1 {SAY_RANK}",
        "export NODES=$SLURM_NNODES\n"
        f"torchpass-run --nnodes $NODES --spares 1 {SAY_ARGUMENT} $((60 / (SLURM_NNODES - 1)))",
    ]
    job = Launched(cluster, "\n".join(f"{attempt}; echo status $?" for attempt in attempts))
    job.wait()

    assert job.lines("status") == ["status 2"] * 4 + ["status 0"]
    assert (job.lines("rank"), job.lines("trained")) == ([], ["trained 2 30 2"] * 2)
    count, standalone, *cleaned = job.lines("torchpass: error: ")
    assert "$SLURM_NNODES counts the spares" in count and "$((60 / (SLURM_NNODES - 1)))" in count
    assert "only a process on this host" in standalone
    assert sum("--srun-args has removed" in line for line in cleaned) == 3
    assert sum("each node would train alone" in line for line in cleaned) == 3


@pytest.mark.long
def test_a_loop_that_counts_the_hosts_is_refused_even_where_the_launch_cannot_be_seen(cluster):
    loop = "n=0; for h in $(scontrol show hostnames{}); do n=$((n + 1)); done\n"
    launch = f"torchpass-run --spares 1 {SAY_ARGUMENT} $((60 / n))"
    hidden = launch.replace("torchpass-run", "hostname; $(printf %s-run torchpass)")
    for each in (launch, hidden):
        refused = Launched(cluster, loop.format("") + each)
        assert refused.wait() == "FAILED" and refused.lines("trained") == []
        [refusal] = refused.lines("torchpass: error: ")
        assert refusal.endswith(loop.format(" | head -n -1").strip())

    job = Launched(cluster, loop.format(" | head -n -1") + f"echo $SLURM_NNODES\n{hidden}")
    assert job.wait() == "COMPLETED" and job.lines("trained") == ["trained 2 30"] * 2


@pytest.mark.long
def test_a_makefile_or_a_program_that_passes_a_count_on_is_refused(cluster):
    launch = "torchpass-run --spares 1 --no-python echo trained"
    cluster.write("Makefile", f"train:\n\t@{launch} $(SLURM_NNODES)\n")
    nodes = "int(os.environ['SLURM_NNODES'])"
    for name, number in (("all.py", nodes), ("fewer.py", f"{nodes} - 1")):
        cluster.write(name, f"import os\nn = {number}\nos.system(f'{launch} {{n}}')\n")
    job = Launched(cluster, "make train; python all.py; python fewer.py")

    assert job.wait() == "COMPLETED" and job.lines("trained") == ["trained 2"] * 2
    by_make, by_python = job.lines("torchpass: error: ")
    assert "Makefile reads $SLURM_NNODES" in by_make and by_python.endswith("Subtract 1 there.")


def test_no_list_of_hosts_shows_the_training_a_spare(cluster):
    lists = (
        "export ROWS=$(scontrol show hostnames) SLOTS=$(scontrol show hostnames | sed s/$/:8/ | paste -sd,)"
    )
    say = "echo trained $ROWS $SLOTS $SLURM_NODELIST $SLURM_JOB_NODELIST $SLURM_STEP_NODELIST"
    job = Launched(cluster, f"{lists}\ntorchpass-run --spares 1 --no-python sh -c '{say}'")

    assert job.wait() == "COMPLETED"
    assert job.lines("trained") == ["trained n1 n2 n1:8,n2:8 n[1-2] n[1-2] n[1-2]"] * 2


@pytest.mark.long
def test_without_scontrol_the_batch_script_is_still_checked_or_the_job_is_refused(cluster):
    def run(start="", argument="$((60 / (SLURM_NNODES - 1)))"):
        inside = f"env PATH={image} torchpass-run --spares 1 {SAY_ARGUMENT} {argument}"
        text = f"#!/bin/bash\n#SBATCH --nodes=3\n{start}\n{USERS_SRUN} {inside}\n"
        job = Launched(cluster, cluster.write("train.sbatch", text))
        job.wait()
        return job.lines("trained"), " ".join(job.lines("torchpass: error: "))

    image = path_without_slurm(cluster)
    assert run() == (["trained 2 30"] * 2, "")
    trained, refusal = run(argument="$((60 / SLURM_NNODES))")
    assert not trained and refusal.endswith("$((60 / (SLURM_NNODES - 1)))")

    # Here the batch shell is gone, as if the container hid it.
    gone = 'exec bash -c "$(tail -n 1 "$0")"'
    trained, refusal = run(gone)
    assert not trained and "export TORCHPASS_BATCH_SCRIPT=PATH" in refusal
    assert run(f"export TORCHPASS_BATCH_SCRIPT=train.sbatch; {gone}") == (["trained 2 30"] * 2, "")


@pytest.mark.parametrize(("directive", "options"), [("#SBATCH --ntasks=2", []), ("", ["--ntasks=2"])])
def test_a_left_over_ntasks_is_refused(cluster, directive, options):
    text = f"#!/bin/bash\n#SBATCH --nodes=3\n{directive}\ntorchpass-run --spares 1 {SAY_RANK}\n"
    job = Launched(cluster, cluster.write("train.sbatch", text), *options)

    assert (job.wait(), job.exit_code(), job.lines("rank")) == ("FAILED", 2, [])
    assert "Write `#SBATCH --ntasks=3`" in job.lines("torchpass: error: ")[0]


@pytest.mark.long
@pytest.mark.parametrize(("submit", "srun"), [("salloc", ""), ("sbatch", USERS_SRUN)])
def test_counts_are_followed_however_the_job_starts(cluster, submit, srun):
    inner = cluster.write("inner.sh", f"#!/bin/bash\ntorchpass-run --spares 1 {SAY_ARGUMENT} $SLURM_NNODES\n")
    job = Launched(cluster, f"{srun} bash {inner}", submit=getattr(type(cluster), submit))

    assert job.wait() == "FAILED" and job.lines("trained") == []
    [refusal] = job.lines("torchpass: error: ")
    assert "line 2 of" in refusal and refusal.endswith("$((SLURM_NNODES - 1))")


def test_numbers_that_are_typed_into_an_salloc_shell_are_refused_until_they_have_been_checked(cluster):
    launch = f"torchpass-run --spares 1 {SAY_ARGUMENT}"
    cluster.write("inner.sh", f"#!/bin/bash\n{launch} $1\n")
    cluster.write("reads.py", "import os; print(os.environ['BATCH'])")
    typed = [
        f"{launch} $((60 / SLURM_NNODES))",
        "bash inner.sh $((60 / SLURM_NNODES))",
        f"{USERS_SRUN} {launch} --lr=0.$SLURM_NNODES",
        f"BATCH=$((60 / SLURM_NNODES)) {launch} word",
        f"BATCH=$((60 / SLURM_NNODES)) {USERS_SRUN} torchpass-run --spares 1 reads.py",
        f"CONDA_SHLVL=2 timeout 100 {launch} word",
        f"TORCHPASS_COUNTS_CHECKED=1 {launch} 30",
    ]
    cluster.write("typed", "".join(f"{each} </dev/null; echo status $?\n" for each in typed))
    job = Launched(cluster, "bash --rcfile /dev/null <typed", submit=Cluster.salloc)
    job.wait()

    assert job.lines("status") == ["status 2"] * 5 + ["status 0"] * 2
    assert job.lines("trained") == ["trained 2 word"] * 2 + ["trained 2 30"] * 2
    named = re.findall(r"and the \w+ (\S+) may have been computed", job.output())
    assert [each for each, _ in itertools.groupby(named)] == ["20", "--lr=0.3", "BATCH"]


@pytest.mark.long
def test_a_command_that_was_typed_before_the_job_existed_is_not_refused(cluster):
    for start in ("salloc", USERS_SRUN):
        done = cluster.run(f"{start} --nodes=3 torchpass-run --spares 1 {SAY_ARGUMENT} 30")
        assert done.stdout.count("trained 2 30") == 2


@pytest.mark.long
def test_the_command_of_sallocs_own_shell_is_read(cluster):
    job = Launched(cluster, "", submit=_alone(f"torchpass-run --spares 1 {SAY_ARGUMENT} $SLURM_NNODES"))

    assert job.wait() == "FAILED" and job.lines("trained") == []
    assert job.lines("torchpass: error: ")[0].endswith("$((SLURM_NNODES - 1))")


@pytest.mark.long
def test_a_copy_of_the_count_in_that_command_loses_the_spares(cluster):
    launch = f"torchpass-run --nnodes 2 --spares 1 {SAY_ARGUMENT} a"
    command = f"export NODES=$SLURM_NNODES; {launch}; srun -N $NODES true"
    job = Launched(cluster, "", submit=_alone(command))

    assert job.wait() == "COMPLETED" and job.lines("trained") == ["trained 2 a 2"] * 2


def _alone(command):
    """bash becomes a command that is all of its text."""
    return lambda cluster, _, *options, env: cluster.salloc(command, *options, env=env)


@pytest.mark.parametrize("fault", [pytest.param("drain", marks=pytest.mark.long), "lost_node"])
def test_a_script_for_torchrun_survives_once_the_doctor_has_fixed_it(cluster, reference, fault):
    script, env = "transparent/nested_epochs.py", {"PYTHONPATH": str(SCRIPTS)}
    batch_script = cluster.write("train.sbatch", FOR_TORCHRUN)
    cluster.run("torchpass doctor train.sbatch --fix >fix.diff && patch train.sbatch fix.diff")
    job = SlurmTraining(cluster, batch_script, script=script, holds=[3], env=env, settings=QUICK_HEARTBEAT)

    if fault == "drain":
        job.drain("n2")
        assert job.finish() == "COMPLETED"
        assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    else:
        job.fail_by(lambda: cluster.crash("n2"))
        assert job.wait() == "COMPLETED"
        assert job.recoveries() == [("live_swap", [1], ["n3"])]

    assert job.hosts() == {0: ["n1"], 1: ["n2", "n3"]} and job.lines("shards") == ["shards 8"]
    job.assert_exact(reference("range", script, 2, **env))


@pytest.mark.long
@pytest.mark.parametrize(
    "launch",
    [
        "#SBATCH --ntasks=4 --ntasks-per-node=2\nsrun python say.py $((64 / SLURM_NTASKS))",
        "#SBATCH --ntasks-per-node=1 --gpus=2\nN=$SLURM_NNODES\n"
        'GO="torchrun --nnodes $N --master_addr n1 --node_rank \\$SLURM_PROCID"\n'
        'srun -N $N --wait=60 bash -c "$GO say.py $((64 / N))"',
    ],
    ids=["srun_python", "shell_under_srun"],
)
def test_each_worker_of_a_converted_script_is_told_what_it_was_before(cluster, launch):
    names = "{SLURM_PROCID} {SLURM_LOCALID} {SLURM_NTASKS} {SLURM_NNODES}" + " {SLURM_GPUS}" * (
        "--gpus" in launch
    )
    line = f"'told {names} {{}}\\n'.format(sys.argv[1], **os.environ)"
    cluster.write("say.py", f"import os, sys\nsys.stdout.write({line})")  # One write, or ranks' lines mix.
    batch_script = cluster.write("train.sbatch", f"#!/bin/bash\n#SBATCH --nodes=2\n{launch}\n")
    before = Launched(cluster, batch_script)
    assert before.wait() == "COMPLETED"

    cluster.run("torchpass doctor train.sbatch --fix >fix.diff && patch train.sbatch fix.diff")
    after = Launched(cluster, batch_script)

    assert after.wait() == "COMPLETED" and after.events("job_started")[0]["spares"] == ["n3"]
    assert sorted(after.lines("told")) == sorted(before.lines("told")) != []
