"""What the doctor says of batch scripts, and of a site as its real Slurm described itself."""

import json
from pathlib import Path

import pytest

from support.paths import RECORDINGS, ROOT
from torchpass_launcher.config.settings import Settings, SlurmSettings, SparesSettings
from torchpass_launcher.doctor import slurm_site
from torchpass_launcher.doctor.script.checks import Script
from torchpass_launcher.errors import UsageError

RECORDED = json.loads((RECORDINGS / "slurm_site.json").read_text())["site"]
AWKWARD = slurm_site.parse_site(RECORDED["config"], RECORDED["partitions"], has_plugin=False)
EXAMPLES = sorted((ROOT / "sbatch_examples").glob("*.sbatch"))

HEAD = "#!/bin/bash\n#SBATCH --nodes=5 --gpus-per-node=8 --no-kill --open-mode=append\n"
RUN = "torchpass-run --spares 1 train.py"
SRUN = "srun --no-kill -K0 --wait=0"
FOUR_AND_ONE = "training on 4 nodes, with 1 spare"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(text, env=(), sbatch_args=()):
        Path("job.sbatch").write_bytes(text.encode())
        return Script("job.sbatch", dict(env), sbatch_args)

    return make


def problems(findings):
    found = [each for each in findings if each.level != "ok"]
    assert all(each.fix for each in found)
    return [f"{each.level} {each.line}: {each.text}. {each.fix}" for each in found]


def assert_finds(findings, *expected):
    __tracebackhide__ = True
    found = problems(findings)
    assert len(found) == len(expected), found
    for line, wanted in zip(found, expected, strict=True):
        assert all(part in line for part in wanted.split("...")), found


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_are_ready(path):
    findings = Script(str(path), {}).check(Settings(), {})
    assert [each for each in findings if each.level in ("warning", "error")] == []
    assert any(each.text.startswith("training on") for each in findings)


@pytest.mark.parametrize(
    "text",
    [
        HEAD + RUN,
        "#!/bin/sh\n\n# A job.\n#SBATCH -N5 -k # don't die\n##SBATCH -N9\n#SBATCH --open-mode append\n" + RUN,
        "#!/bin/sh\n#SBATCH -N 2\n#SBATCH -vN 5 --no-k --open=append -J 'a b'\n" + RUN,
        "#!/bin/sh\n#SBATCH -n 40 --tasks-per-node=8 -k --open-mode=append\n" + RUN,
        "#!/bin/sh\n#SBATCH -N4 --torchpass --open-mode=append\ntorchpass-run --nnodes $SLURM_NNODES t.py",
        "#!/bin/sh\n#SBATCH -N4 -n4 --torchpass\n"
        + f"{SRUN} -N $SLURM_NNODES torchpass-run t.py $SLURM_NTASKS",
        HEAD + "torchpass-run --nnodes $SLURM_NNODES --spares 1 t.py",
        HEAD + "N=$((SLURM_NNODES - 1))\nexec ~/bin/torchpass-run \\\n  --nnodes=$N \\\n  t.py --spares 9",
        HEAD + 'torchpass-run --nnodes 4:5 --nproc_per_node "$SLURM_GPUS_ON_NODE" "$SCRIPT" "$@" >log 2>&1',
        HEAD + f"echo torchrun t.py\n# srun torchrun t.py\nsrun -K1 hostname\n{SRUN} {RUN} --wait 5 -K1",
        HEAD + f"srun -lk -c 8 --kill-on-bad-exit=0 -W 0 --container-image x.sqsh apptainer exec -K1 a {RUN}",
        HEAD + "HEAD=$(scontrol show hostnames | head -1)\n"
        'export LAUNCHER="torchpass-run --nnodes 4 --node_rank \\$SLURM_PROCID --rdzv_endpoint $HEAD:$PORT"\n'
        'ARGS=(--no-kill -K0)\nsrun "${ARGS[@]}" --jobid $SLURM_JOB_ID bash -c "$LAUNCHER train.py"',
        HEAD
        + "for node in $NODES; do\n srun -N1 -w $node torchpass-run --nnodes 4 --master-addr a t.py &\ndone",
        HEAD + f"{RUN}\nsbatch <<END\n#!/bin/sh\n#SBATCH -N1\ntorchrun eval.py\nEND",
    ],
)
def test_sound_scripts_get_no_complaint(script, text):
    findings = script(text).check(Settings(), {})
    assert_finds(findings)
    assert [each.text for each in findings].count(FOUR_AND_ONE) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEAD.replace(" --no-kill", "") + RUN, ["error...without --no-kill...Add #SBATCH --no-kill"]),
        (
            HEAD.replace(" --no-kill", "") + f"set -e\n#SBATCH --no-kill\n{RUN}",
            ["error...without --no-kill", "warning 4...after the first command"],
        ),
        (
            HEAD.replace(" --no-kill", "") + f"#SBATCH -t 5 \\\n  --no-kill\n{RUN}",
            ["error...without --no-kill", "warning 3...backslash"],
        ),
        (HEAD + f" #SBATCH -t 5\n{RUN}", ["warning 3...indented"]),
        ((HEAD + "torchpass-run \\\n --spares 1 t.py\n").replace("\n", "\r\n"), ["error...DOS...dos2unix"]),
        ("\ufeff" + HEAD + RUN, ["error 1...byte order mark"]),
        (HEAD.partition("\n")[2] + RUN, ["error 1...#!"]),
        (HEAD + f"#SBATCH --time=5 five minutes\n{RUN}", ["error 3...'five'"]),
        (HEAD + f"#SBATCH --nodes=$N\n{RUN}", ["note...--sbatch-args", "error 3...does not expand"]),
        (HEAD + f"#SBATCH hetjob\n{RUN}", ["error 3...heterogeneous"]),
        (HEAD + f"#SBATCH --open-mode=truncate\n{RUN}", ["warning 3...split the job's output"]),
        (HEAD + f"#SBATCH --no-requeue\n{RUN}", ["note 3...exits with 75"]),
        (HEAD + f"#SBATCH --ntasks=4\n{RUN}", ["error 3...lower --nodes=5 to 4"]),
        (HEAD + f"#SBATCH -G h100:32\n{RUN}", ["error 3...cannot share --gpus=32"]),
        (HEAD + f"#SBATCH -N 5-6\n{RUN}", ["warning 3...checked for 5 only"]),
        (
            HEAD + "\ntorchpass-run \\\n --nnodes 4 --spares 2 t.py",
            ["error 4...need 6 nodes, and the job has 5. Ask sbatch for --nodes=6, or use --spares 1."],
        ),
        (HEAD + "torchpass-run --nnodes $SLURM_NNODES t.py", ["warning 3...no spare...--nodes=6"]),
        (HEAD + "torchpass-run --nnodes $(cat n) t.py", ["note 3...not checked"]),
        (HEAD + "torchpass-run $OPTIONS t.py", ["note 3...not checked"]),
        (HEAD + "torchpass-run --spares one t.py", ["error 3...whole number"]),
        (HEAD + "torchpass-run --standalone t.py", ["warning 3...trains alone"]),
        (
            HEAD
            + "#SBATCH --gres=tmp:9,gpu:a100:4\ntorchpass-run --spares 1 --nproc-per-node 4 --spare-gpus 1 t",
            ["error 4...need 5 GPUs, and a node gets 4...--nproc-per-node 3"],
        ),
        (HEAD + f"#SBATCH --torchpass-spares=2\n{RUN}", ["error 4...could mean those or more"]),
        (HEAD + "torchpass-run --standalone --spares 1 t.py", ["error 3...only a process on this host"]),
        (HEAD + f"N=$SLURM_NNODES\n{RUN} $N", ["error 3...counts the spares...N=$((SLURM_NNODES - 1))"]),
        (HEAD + f"{SRUN} apptainer exec -B /a --nv --cleanenv a.sif {RUN}", ["error 3...`--cleanenv` hides"]),
        (HEAD + "torchpass-run --srun-args 'env -i A=1' --spares 1 t.py", ["error 3...`env -i` hides"]),
        (HEAD + "srun accelerate launch --multi_gpu t.py", ["error 3...does not protect...--fix"]),
        (HEAD + "python train.py", ["warning...no line of the script calls"]),
        (HEAD + f"{SRUN} torchrun --nnodes 4 t.py", ["error 3...Write torchpass-run instead"]),
        (HEAD + f"srun {RUN}", ["error 3...no --no-kill...`srun --no-kill -K0 --wait=0`"]),
        (HEAD + f"srun -k -K {RUN}", ["error 3...by --kill-on-bad-exit,"]),
        (HEAD + f"{SRUN} -K1 {RUN}", ["error 3...by --kill-on-bad-exit=1"]),
        (HEAD + f"OPTS='-k --wait 60'\nsrun $OPTS sh -c '{RUN}'", ["error 4...60 s after"]),
        (HEAD + f"export SLURM_KILL_BAD_EXIT=1\nsrun -k {RUN}", ["error 4...by SLURM_KILL_BAD_EXIT"]),
        (HEAD + f"srun $OPTS {RUN}", ["warning 3...Check that they include", "note 3...not checked"]),
        (HEAD + "torchpass-run --srun-args -W9 --spares 1 t.py", ["error 3...out of --srun-args"]),
        (HEAD + f"#SBATCH --ntasks-per-node=8\n{SRUN} {RUN}", ["error 4...8 launchers on one node"]),
        (HEAD + f"{SRUN} -n4 torchpass-run t.py", ["warning 3...on 4 of 5 nodes"]),
        (HEAD + f"{SRUN} -N6 {RUN}", ["error 3...asks for 6 nodes"]),
    ],
)
def test_each_fault_comes_with_its_line_and_its_fix(script, text, expected):
    findings = script(text).check(Settings(), {})
    assert_finds(findings, *expected)
    assert not {"ok", "error"} <= {each.level for each in findings}


def test_a_job_of_one_node_needs_no_way_to_outlive_it(script):
    text = "#!/bin/sh\n#SBATCH -N1 --open-mode=append\nsrun -K1 torchpass-run --standalone --nnodes 3 t.py"
    assert [each.text for each in script(text).check(Settings(), {})] == [
        "training on this one node, with --standalone"
    ]


def test_the_command_line_and_the_environment_count(script):
    text = "#!/bin/sh\n#SBATCH -N2\ntorchpass-run --nnodes $N t.py"
    given = script(text, {"N": "4", "SBATCH_OPEN_MODE": "append", "SLURM_NNODES": "1"}, ["-N5", "--no-kill"])
    assert [each.text for each in given.check(Settings(), {})] == ["the job outlives a node", FOUR_AND_ONE]


def test_the_sites_settings_bear_on_a_script(script):
    assert_finds(
        script(HEAD + f"srun --no-kill {RUN}").check(Settings(), AWKWARD.config),
        "note...cannot be requeued",
        "error 3...the site's KillOnBadExit",
        "error 3...the site's WaitTime...60 s",
    )
    assert_finds(script(HEAD + f"#SBATCH --requeue\n{SRUN} {RUN}\n{RUN}").check(Settings(), AWKWARD.config))
    assert_finds(script(HEAD + RUN).check(Settings(spares=SparesSettings(max=0)), {}), "error 3...spares.max")
    assert_finds(script(HEAD + "torchpass-run t").check(Settings(spares=SparesSettings(partition="s")), {}))


def test_paths_are_found_from_where_the_script_goes(script, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/train.py").write_text("import torch")
    flags = "--state-dir runs/job-$SLURM_JOB_ID --site-config site.yaml"
    given = script(
        HEAD
        + f"cd work\nexport NCCL_NVLS_ENABLE=0\ntorchpass-run {flags} --no-transparent --spares 1 train.py"
    )

    assert_finds(given.check(Settings(), {}), "note 5...train.py does not import torchpass_hpc")
    assert given.state_dir == str(tmp_path / "work/runs")
    assert given.site_config == str(tmp_path / "work/site.yaml")
    assert given.exports == {"NCCL_NVLS_ENABLE": "0"}
    assert script(HEAD + f"#SBATCH -D /work\n{RUN}").state_dir == "/work/.torchpass"
    for start in ("cd $(pwd -P); torchpass-run", "torchpass-run --state-dir /scratch/$PROJECT/run"):
        assert script(HEAD + f"{start} t.py").state_dir is None


@pytest.mark.parametrize(
    ("text", "told"), [("#!\0", "not a batch script"), ("X='eval $X'; eval $X", "too deeply")]
)
def test_what_is_no_script_is_refused(script, text, told):
    with pytest.raises(UsageError, match=told):
        script(text)


def test_an_awkward_site():
    settings = Settings(spares=SparesSettings(partition="above"))
    assert_finds(
        slurm_site.check_site(AWKWARD, settings, slurm_site.partition_of(AWKWARD, None, {})),
        "note...batch host",
        "note...without slurmdbd",
        "note...KillOnBadExit=1",
        "note...WaitTime=60",
        "note...JobRequeue=0",
        "note...KillWait (3 sec)",
        "warning...PrivateData=nodes",
        "note...PrivateData=reservations",
        "note...no --torchpass-spares",
        "note...no health check",
        "warning...can preempt training jobs in main...PriorityTier=1",
    )


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        (Settings(spares=SparesSettings(partition="absent")), "which Slurm does not have"),
        (Settings(spares=SparesSettings(partition="closed")), "closed is DOWN"),
        (Settings(slurm=SlurmSettings(node_state_file="/dev/null")), "/dev/null is of no use"),
    ],
)
def test_settings_that_do_not_suit_the_site(settings, told):
    assert told in problems(slurm_site.check_site(AWKWARD, settings, "main"))[-1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-N5", []),
        ("-N3 -p small", ["error 2...partition small gives it 2"]),
        ("-p absent", ["error 2...no partition absent...main, small"]),
        ("-N5 --torchpass", ["error 2...does not know --torchpass", "error 2...needs 6 nodes"]),
    ],
)
def test_a_job_that_slurm_would_not_take(script, options, expected):
    given = script(f"#!/bin/sh\n#SBATCH {options}\n")
    partition = slurm_site.partition_of(AWKWARD, given.request, {})
    added = given.added_spares(Settings())
    assert_finds(slurm_site.check_fit(AWKWARD, given.request, added, partition), *expected)
