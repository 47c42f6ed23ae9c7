"""Counts that include the spare, on their way into a training. Real bash says whether they arrive."""

from pathlib import Path

import pytest

from support.batch_scripts import training_sees
from torchpass_launcher.launch.batch.counts import Size, Trace, correct, counts_with_spares

RUN = "torchpass-run --spares 1 train.py"
NODES = "$(scontrol show hostnames $SLURM_JOB_NODELIST)"
COUNTS = counts_with_spares({"SLURM_NTASKS": "10"}, 5, 1, None)
START = {"PWD": "", "SLURM_TORCHPASS_NODES": ""}


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def corrected(text, is_hidden=False):
    texts = {"": text}
    found = correct(texts, START, Size(5, 1, COUNTS, is_hidden), lambda flows: flows)
    return texts, found


@pytest.mark.parametrize(
    "text",
    [
        f"{RUN} --batch $((640 / SLURM_NNODES))",
        f'N=$SLURM_JOB_NUM_NODES\nW=$(( $N * 8 ))\nA="--batch $((6400 / W))"\n{RUN} $A',
        f"{RUN} --nnodes=${{SLURM_NNODES:-1}}",
        f"{RUN} ${{SLURM_TORCHPASS_NODES:-$SLURM_NNODES}}",
        f"{RUN} $(expr 640 \\* 2 / $SLURM_NTASKS)",
        f"{RUN} `expr 640 / ${{SLURM_NNODES}}`",
        f'{RUN} $(awk "BEGIN {{print 0.1 * $SLURM_NNODES}}")',
        f"{RUN} $((640 / SLURM_NNODES - 1))",
        f"export ACCUMULATE=$((640 / SLURM_NNODES))\n{RUN}",
        f"export ACCUMULATE=${{ACCUMULATE:-$((640 / SLURM_NNODES))}}\n{RUN}",
        f"set -a\nACCUMULATE=$SLURM_NNODES\n{RUN}",
        f"ACCUMULATE=$SLURM_NNODES {RUN}",
        f"srun env ACCUMULATE=$SLURM_NNODES {RUN}",
        f': "${{B:=$((640 / SLURM_NNODES))}}"\n{RUN} $B',
        f'let "B = 640 / SLURM_NNODES"\n{RUN} $B',
        f"B=640; ((B /= SLURM_NNODES))\n{RUN} $B",
        f'A=(--batch $SLURM_NNODES)\nA+=(--more)\n{RUN} "${{A[@]}}"',
        f"if true; then B=$SLURM_NNODES; else B=1; fi\n{RUN} $B",
        f"main() {{\n  local B=$SLURM_NNODES\n  {RUN} $B\n}}\nmain",
        f'if [ "$SLURM_NNODES" -le 4 ]; then B=8; else B=4; fi\n{RUN} $B',
        f"B=8; ((SLURM_NNODES > 4)) && B=4\n{RUN} $B",
        f"case $SLURM_NNODES in\n 4) B=8;;\n *) B=4;;\nesac\n{RUN} $B",
        f"nodes=({NODES})\n{RUN} ${{#nodes[@]}}",
        f"N=$(scontrol show hostnames | wc -l)\n{RUN} $N",
        f"scontrol show hostnames >hosts\n{RUN} $(wc -l <hosts)",
        f"srun bash -c '{RUN} $SLURM_NNODES'",
        f'CMD="{RUN} \\$SLURM_NNODES"\nsrun bash -c "$CMD"',
        f'cat >ds.json <<END\n{{"batch": $((8 * SLURM_NNODES))}}\nEND\n{RUN} --config=ds.json',
        f'echo X >ds.json\nsed -i "s/X/$SLURM_NNODES/" ds.json\n{RUN} ds.json',
        f"ALL=$((80 * SLURM_NNODES))\n{RUN} $ALL $((ALL / SLURM_NNODES))",
        f"W=$((SLURM_NNODES * 8))\n{RUN} $(((6400 + W - 1) / W))",
        f"{RUN} $((6400 / SLURM_NNODES / SLURM_NTASKS))",
        f"run() {{ {RUN} --batch $1; }}\nrun $((640 / SLURM_NNODES))",
        f'function run {{ {RUN} "$@"; }}\nmain()\n{{\n run "$1"\n}}\nmain $SLURM_NNODES',
        f"run() {{\n  {RUN} $B\n}}\nB=$((640 / SLURM_NNODES))\nrun",
        f"share() {{ echo $(($1 / SLURM_NNODES)); }}\n{RUN} $(share 640)",
        f'set -- --batch $((640 / SLURM_NNODES))\n{RUN} "$@"',
        f"""{RUN} $(python3 -c 'import os; print(640 // int(os.getenv("SLURM_NNODES", 1)))')""",
        f"N=$(printenv SLURM_NNODES)\n{RUN} $N $SLURM_NNODES",
        f'run() {{ shift; {RUN} "$@"; }}\nrun name $SLURM_NNODES',
        f"printf -v B %d $((640 / SLURM_NNODES))\n{RUN} $B",
        f"read B <<< $((640 / SLURM_NNODES))\n{RUN} $B",
        f"read -r -d '' A <<END || true\n--batch $((640 / SLURM_NNODES))\nEND\n{RUN} $A",
        f"echo $((640 / SLURM_NNODES)) | tee ds.json\n{RUN} ds.json",
        f"export CONFIG=ds.json\necho $((640 / SLURM_NNODES)) >$CONFIG\n{RUN}",
    ],
)
def test_a_count_that_reaches_the_training_is_found_and_its_correction_is_right(text):
    without_spare = training_sees(text, 4, 2)
    assert training_sees(text, 5, 2) != without_spare

    texts, found = corrected(text)

    assert found and all(each.corrected in texts[""] and each.corrected not in text for each in found)
    assert training_sees(texts[""], 5, 2) == without_spare
    assert corrected(texts[""])[1] == []


@pytest.mark.parametrize(
    "text",
    [
        f'echo "$SLURM_NNODES nodes" | tee log.txt\n{RUN} --log log.txt',
        f"N=$SLURM_NNODES\nprintf %s $N\n{RUN}",
        "torchpass-run --nnodes $SLURM_NNODES --rdzv-id $SLURM_NTASKS --spares 1 train.py",
        f"srun -N $SLURM_NNODES --ntasks=$SLURM_NTASKS {RUN}",
        f"export N=$SLURM_NNODES\nsrun --nodes=$N {RUN}",
        f"export WORLD_SIZE=$((SLURM_NNODES * 8))\n{RUN}",
        'export GO="torchpass-run --nnodes $SLURM_NNODES"\nexport CMD="$GO train.py"\nsrun bash -c "$CMD"',
        'export FLAGS="--nproc_per_node 8 --nnodes $SLURM_NNODES"\ntorchpass-run $FLAGS train.py',
        'F=--standalone\nif [ $SLURM_NNODES -gt 1 ]; then F="--nnodes $SLURM_NNODES"; fi\n'
        "torchpass-run $F t.py",
        f"if [ $SLURM_NNODES -gt 1 ]; then export NCCL_DEBUG=INFO; fi\n{RUN}",
        f"{RUN} $((640 / (SLURM_NNODES - 1))) $((SLURM_NTASKS - 2))",
        f"N=$SLURM_NNODES; S=1; W=$((N * 8))\n{RUN} $((N - S)) $((W - 8)) $(expr $N - 1)",
        f"{RUN} $((SLURM_NTASKS / SLURM_NNODES)) $SLURM_NTASKS_PER_NODE",
        f"nodes=({NODES})\nexport HEAD=${{nodes[0]}}\nfiles=(a b)\n{RUN} $HEAD ${{#files[@]}} $(ls | wc -l)",
        f"B=$SLURM_NNODES\nB=4\n{RUN} $B  # not $SLURM_NNODES\nexport LATER=$SLURM_NNODES",
        f"SLURM_NNODES=4\n{RUN} $SLURM_NNODES",
        "torchpass-run --spares 1 --no-python sh -c 'echo $SLURM_NNODES'",
        f'log() {{ echo "$@"; log; }}\nlog $SLURM_NNODES\n{RUN} "$@" $1',
        f"W=$((SLURM_NNODES * 8)); G=$((W * 4 + SLURM_NTASKS))\n{RUN} $((G / (W / 2)))",
        f"torchrun eval.py $SLURM_NNODES\n{RUN}",
    ],
)
def test_a_count_that_does_not_reach_the_training_is_left_alone(text):
    assert len(Trace({"": text}, START, Size(5, 1, COUNTS)).flows()) == 1
    assert corrected(text) == ({"": text}, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"N=$SLURM_NNODES\nsrun -N $N {RUN} $N", f"N=$SLURM_NNODES\nsrun -N $N {RUN} $((N - 1))"),
        (f"{RUN} $((SLURM_NNODES - 2))", f"{RUN} $((SLURM_NNODES - 1))"),
        (
            f"N=$SLURM_NNODES\nT=$((N - 1))\n{RUN} $T $N",
            f"N=$SLURM_NNODES\nT=$((N - 1))\n{RUN} $T $((N - 1))",
        ),
    ],
)
def test_the_spare_is_taken_off_once(text, expected):
    assert corrected(text)[0][""] == expected


@pytest.mark.parametrize("call", ["source ./more.sh", "bash more.sh", "srun -l ./more.sh"])
def test_other_scripts_are_followed(call):
    Path("more.sh").write_text(f"#!/bin/bash\nB=$SLURM_NNODES\n{RUN} $B\n")
    [found] = corrected(call)[1]
    assert (Path(found.path).name, found.line, found.corrected) == ("more.sh", 2, "B=$((SLURM_NNODES - 1))")


def test_the_plugin_corrects_the_batch_scripts_variables_but_not_a_steps_or_the_list_of_nodes():
    assert corrected(f"{RUN} $SLURM_NNODES", is_hidden=True)[1] == []
    assert corrected(f'srun bash -c "{RUN} $SLURM_NNODES"', is_hidden=True)[1] == []
    assert corrected(f"srun bash -c '{RUN} $SLURM_NNODES'", is_hidden=True)[1]
    assert corrected(f"{RUN} $(scontrol show hostnames | wc -l)", is_hidden=True)[1]


def test_a_functions_argument_that_only_reaches_nnodes_is_left_alone():
    text = 'run() { N=$1; shift; torchpass-run --nnodes $N --spares 1 "$@"; }\nrun $SLURM_NNODES train.py'
    assert corrected(text)[1] == []


def test_an_exported_copy_for_nnodes_is_no_reason_to_refuse():
    text = "export N=$SLURM_NNODES\ntorchpass-run --nnodes $N --spares 1 train.py"
    [flow] = Trace({"": text}, START, Size(5, 1, COUNTS)).flows()
    assert (flow.copies, flow.places, len(flow.nnodes)) == (["N"], {}, 1)
