"""`doctor --fix`: real `patch` applies its diff, and real bash gives the training what it gave it before."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.batch_scripts import training_sees
from torchpass_launcher.config.settings import Settings, SparesSettings
from torchpass_launcher.doctor.script.checks import Script
from torchpass_launcher.doctor.script.conversion import Conversion
from torchpass_launcher.doctor.script.edits import diff

HEAD = "#!/bin/bash\n#SBATCH --nodes=4  # all train\n#SBATCH --gpus-per-node=8\n"
TRAIN = "train.py --batch $((640 / SLURM_NNODES)) --name 'a b'"
TORCHRUN = "torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint $H:29500"
PLACES = "--num_machines $SLURM_NNODES --num_processes $((SLURM_NNODES * 8)) --main_process_ip $H"


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fixed(data, settings=None, sbatch_args=()):
    """The script after `patch`, and the findings of the conversion."""
    Path("job.sbatch").write_bytes(os.fsencode(data))
    script = Script("job.sbatch", {"H": "n1", "HF_HOME": "/nowhere"}, sbatch_args)
    conversion = Conversion(script, settings or Settings(), {})
    if change := diff(script.path, script.raw, conversion.text):
        subprocess.run(["patch", "--silent", "--fuzz=0", "-p0"], input=os.fsencode(change), check=True)
    assert Path("job.sbatch").read_bytes() == os.fsencode(conversion.text)
    return script.with_text(conversion.text), conversion.findings


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        (f"srun {TORCHRUN} {TRAIN}", "\ntorchpass-run --spares 1 --nnodes $((SLURM_NNODES - 1)) "),
        (
            f"#SBATCH -n4\nsrun -N4 -n 4 -K1 \\\n  torchrun \\\n  --nnodes 4 --nproc-per-node 8 {TRAIN}",
            "-n5\n",
        ),
        (f"srun -l --mpi=none {TORCHRUN} {TRAIN} 2>&1 | cat", '--srun-args "-l --mpi=none"'),
        (f"srun torchrun --nnodes=1:4 --nproc-per-node 8 {TRAIN}", "--nnodes=4 "),
        (f"srun python -u -m torch.distributed.run --nnodes 4 --nproc-per-node 8 {TRAIN}", "\ntorchpass-run"),
        (
            f"srun python -m torch.distributed.launch --use_env --nnodes 4 --nproc_per_node 8 {TRAIN}",
            "1 --nnodes",
        ),
        (f"srun -N $SLURM_NNODES --wait=60 nice {TORCHRUN} {TRAIN}", "--no-kill -K0 --wait=0 --nodes="),
        (
            f'GO="{TORCHRUN} --node_rank \\$SLURM_PROCID"\nOPTIONS="--wait=60 -K1"\n'
            f'srun $OPTIONS --jobid $SLURM_JOB_ID bash -c "$GO {TRAIN}"',
            "--no-kill -K0 --wait=0 bash -c",
        ),
        (
            f"if true; then\n  srun {TORCHRUN} {TRAIN}\nelse\n  srun {TORCHRUN} other.py\nfi",
            "else\n  torchpass-run",
        ),
        (
            f"srun accelerate launch --multi_gpu {PLACES} --mixed_precision bf16 {TRAIN}",
            "--accelerate-args=--multi_gpu --accelerate-args=--mixed_precision=bf16 train.py",
        ),
        (
            f'export GO="accelerate launch \\\n  {PLACES} \\\n  --rdzv_backend c10d \\\n  "\n'
            'CMD="$GO train.py"\nsrun $CMD',
            "--accelerate-args= ",
        ),
        ("#SBATCH --ntasks-per-node=8 -c 4\nsrun python -u train.py $SLURM_NNODES", "--slurm-tasks"),
        ("#SBATCH --ntasks-per-node=8 -c 4\nsrun python train.py", "export OMP_NUM_THREADS=4\n"),
        (
            f"#SBATCH --ntasks=32 --gpus-per-task=1\nsrun -n1 python -V\nsrun python {TRAIN}",
            "--virtual-local-rank",
        ),
        (f"srun torchpass-run --nnodes 4 --nproc-per-node 8 {TRAIN}", "\ntorchpass-run --spares 1"),
    ],
)
def test_the_converted_script_is_ready_and_trains_as_before(body, shown):
    script, findings = fixed(HEAD + body)

    assert findings == [] and shown in script.text
    assert {(each.level, each.text) for each in script.check(Settings(), {}) if each.check != "srun"} == {
        ("ok", "the job outlives a node"),
        ("ok", "training on 4 nodes, with 1 spare"),
    }
    assert {launch.parse()[0].nproc_per_node for launch in script.launches(0)} == {"8"}
    assert training_sees(script.text, 5) == training_sees(HEAD + body, 4)
    assert fixed(script.text)[0].text == script.text


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.removeprefix("#!/bin/bash\n"),
        lambda text: text.removesuffix("\n"),
        lambda text: text.replace("all train", "\udce9t\udce9 \f"),
    ],
    ids=["crlf", "bom", "no_first_line", "no_last_newline", "latin_1"],
)
def test_files_as_people_save_them(saved):
    script, _ = fixed(saved(f"{HEAD}srun {TORCHRUN} \\\n {TRAIN}\n"))
    assert {each.level for each in script.check(Settings(), {})} == {"ok"}


def test_a_half_converted_script_is_corrected_and_gets_no_second_spare():
    head = "#!/bin/bash\n#SBATCH -N 5 --ntasks={} --gpus=h100:{}\n"
    script, _ = fixed(head.format(4, 32) + "torchpass-run --standalone --spares 1 t.py $SLURM_NNODES\n")
    assert script.text == head.format(5, 40) + (
        "#SBATCH --no-kill\n#SBATCH --open-mode=append\ntorchpass-run --spares 1 t.py $((SLURM_NNODES - 1))\n"
    )


def test_sruns_options_that_are_not_known_are_overridden():
    script, _ = fixed(f"{HEAD}srun $MORE -K1 {TORCHRUN} {TRAIN}")
    assert (
        'srun $MORE --no-kill -K0 --wait=0 --nodes="$SLURM_NNODES" --ntasks="$SLURM_NNODES" ' in script.text
    )


def test_a_job_of_one_node_gets_a_second_as_its_spare():
    script, _ = fixed("#!/bin/bash\n#SBATCH -N1\ntorchrun --standalone --nproc-per-node 8 t.py\n")
    assert "-N2\n" in script.text and script.text.endswith(
        "torchpass-run --spares 1 --nproc-per-node 8 t.py\n"
    )


@pytest.mark.parametrize(
    "body",
    [
        "#SBATCH --ntasks=1\ntorchrun --nproc-per-node 2 t.py $SLURM_NTASKS",
        "if [ $SLURM_NNODES -gt 1 ]; then\n srun torchrun t.py many\nelse\n torchrun t.py one\nfi",
        "run() { torchrun t.py $1; }\nrun $(((64 + SLURM_NNODES - 1) / SLURM_NNODES))",
    ],
)
def test_a_second_node_does_not_change_what_a_job_of_one_trains(body):
    script, findings = fixed(text := f"#!/bin/bash\n#SBATCH -N1\n{body}\n")
    assert findings == [] and script.request.nodes == 2
    assert training_sees(script.text, 2) == training_sees(text, 1)


def test_the_number_of_workers_stays():
    script, _ = fixed("#!/bin/bash\n#SBATCH -N1 -n4\ntorchrun --nproc-per-node $SLURM_NTASKS t.py\n")
    assert "-N2 -n8\n" in script.text and "--nproc-per-node $((SLURM_NTASKS - 4)) " in script.text
    script, _ = fixed(f"{HEAD}srun --gres=gpu:4 torchrun --nnodes 4 --nproc-per-node gpu t.py\n")
    assert "\nsrun --gres=gpu:4 --no-kill -K0 --wait=0 torchpass-run --spares 1 " in script.text


@pytest.mark.parametrize(
    ("directive", "given"),
    [
        ("#SBATCH --torchpass\n", {}),
        ("", {"settings": Settings(spares=SparesSettings(partition="spare"))}),
        ("", {"sbatch_args": ["-N4"]}),
    ],
)
def test_no_spare_is_added_where_one_comes_anyway_or_the_size_cannot_be_raised(directive, given):
    script, _ = fixed(f"{HEAD}{directive}srun {TORCHRUN} {TRAIN}", **given)
    assert script.text.startswith(HEAD) and script.text.endswith(f"\ntorchpass-run{TORCHRUN[8:]} {TRAIN}")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"for node in a b; do srun -N1 -w $node {TORCHRUN} t.py & done", "does not run on all"),
        ("srun torchrun --standalone t.py", "does not train on all"),
        ("srun python -m torch.distributed.launch --nnodes 4 t.py", "--local-rank"),
        ("srun accelerate launch --config_file absent.yaml t.py", "--num_machines"),
        ("#SBATCH --ntasks-per-node=4 --gpus-per-task=2\nsrun python t.py", "several GPUs"),
    ],
)
def test_what_could_train_differently_is_left_as_it_is_and_named(body, reason):
    script, [finding] = fixed(HEAD + body)
    assert finding.level == "error" and reason in finding.text
    assert script.request.nodes == 4 and script.text.endswith(body.rpartition("\n")[2])


def test_the_command_prints_only_the_diff_and_changes_no_file():
    text = f"{HEAD}srun {TORCHRUN} {TRAIN}\n"
    Path("my job.sbatch").write_text(text)
    command = [Path(sys.executable).with_name("torchpass"), "doctor", "my job.sbatch", "--fix"]
    done = subprocess.run(command, env={"H": "n1"}, capture_output=True, text=True, check=True)

    assert os.listdir() == ["my job.sbatch"] and Path("my job.sbatch").read_text() == text
    assert done.stdout.startswith("--- my job.sbatch") and "training on 4 nodes, with 1 spare" in done.stderr
    subprocess.run(["patch", "--silent", "-p0"], input=done.stdout, text=True, check=True)
    assert "--nodes=5  # all train" in Path("my job.sbatch").read_text()


def test_spares_are_added_in_whole_segments():
    original = f"{HEAD}#SBATCH --segment=2\nsrun {TORCHRUN} {TRAIN}\n"
    text = fixed(original)[0].text

    assert "--nodes=6" in text and "--spares 2 " in text and "640 / (SLURM_NNODES - 2)" in text
    assert "--nodes=4" in fixed(original, Settings(spares=SparesSettings(max=1)))[0].text
