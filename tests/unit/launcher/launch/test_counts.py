"""Counts that include the spare, on their way into a training. Real bash says whether they arrive."""

import re
from pathlib import Path

import pytest

from support.batch_scripts import training_sees
from torchpass_launcher.launch.batch.corrections import correct
from torchpass_launcher.launch.batch.counts import Trace
from torchpass_launcher.launch.batch.places import Size, counts_with_spares
from torchpass_launcher.launch.batch.programs import passes_on

RUN = "torchpass-run --spares 1 train.py"
NODES = "$(scontrol show hostnames $SLURM_JOB_NODELIST)"
HIDDEN = "$(printf %s-run torchpass)"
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
        # Loops.
        f"n=0\nfor h in {NODES}; do n=$((n+1)); done\n{RUN} $((640 / n))",
        f"n=0\nfor h in `scontrol show hostnames`\ndo\n  ((n += 8))\ndone\nexport ACCUMULATE=$n\n{RUN}",
        f'all=({NODES}); n=0\nfor h in "${{all[@]}}"; do let ++n; done\n{RUN} $n',
        f"n=0\nwhile read -r h; do n=$((n+1)); done < <(scontrol show hostnames)\n{RUN} $n",
        f'H={NODES}\nwhile read h; do n=$(expr ${{n:-0}} + 1); done <<< "$H"\n{RUN} $n',
        f"scontrol show hostnames >h\nwhile IFS= read h; do : $((n++)); done <h\n{RUN} $n",
        f"for i in $(seq $SLURM_NNODES); do B=$((B + 8)); done\n{RUN} $B",
        f"for i in $(seq $SLURM_NNODES); do last=$i; done\n{RUN} $last",
        f'for i in $(seq 0 $((SLURM_NNODES - 1))); do S="$S s$i"; done\nexport ACCUMULATE=$S\n{RUN}',
        f"N=$SLURM_NNODES\nfor ((i = 0; i < N; i++)); do true; done\n{RUN} $i",
        f"B=1\nwhile [ $((B * SLURM_NNODES)) -lt 20 ]; do B=$((B * 2)); done\n{RUN} $B",
        f"n=0\nwhile true; do n=$((n+1)); [ $n -ge $SLURM_NNODES ] && break; done\n{RUN} $n",
        f"for B in $((640 / SLURM_NNODES)) 8; do {RUN} $B; done",
        f"for h in {NODES}; do for g in 0 1; do n=$((n+1)); done; done\n{RUN} $n",
        f"size() {{ local n=0; for h in {NODES}; do n=$((n+1)); done; echo $n; }}\n{RUN} $(size)",
        f"for h in {NODES}; do n=$((n+1)); done\nif [ $n -le 4 ]; then B=8; else B=4; fi\n{RUN} $B",
        f"for h in {NODES}; do n=$((n+1)); done\nexport ACCUMULATE=$((n * 8))\n"
        "torchpass-run --nnodes $n t.py",
        f'readarray -t A <<< "{NODES}"; for i in "${{!A[@]}}"; do n=$((i+1)); done; {RUN} $n',
        f"A=({NODES}); for ((i=0; i<${{#A[@]}}; i++)); do n=$((n+8)); done; {RUN} $n",
        f"for ((i=0; i<=SLURM_NNODES-1; i++)); do n=$((n+1)); done; {RUN} $n",
        f"for i in $(seq 0 $((SLURM_NNODES-1))); do last=$i; done; {RUN} $last",
        f"scontrol show hostnames >h; while read -u 3 h; do n=$((n+1)); done 3<h; {RUN} $n",
        f"exec 3< <(scontrol show hostnames); while read -u 3 h; do n=$((n+1)); done; {RUN} $n",
        f"scontrol show hostnames >h; exec 4<h; while read h <&4; do n=$((n+1)); done; {RUN} $n",
        f"exec 3< <(scontrol show hostnames); mapfile -u 3 A; {RUN} ${{#A[@]}}",
        # A launch that cannot be seen.
        f"{HIDDEN} --no-python sh -c true train.py $SLURM_NNODES",
        f"{HIDDEN} train.py $((640 / SLURM_NNODES))",
        f"export ACCUMULATE=$((640 / SLURM_NNODES))\nsrun -N $SLURM_NNODES {HIDDEN} train.py",
        f"echo $SLURM_NNODES >ds.json\ntimeout 9 {HIDDEN} train.py ds.json",
        # Arrays and lists.
        f'for h in {NODES}; do A+=("$h"); done\n{RUN} ${{#A[@]}}',
        f'for i in $(seq $SLURM_NNODES); do A+=(--shard $i); done\n{RUN} "${{A[@]}}"',
        f"declare -A A\nfor h in {NODES}; do A[$h]=8; done\n{RUN} ${{#A[@]}}",
        f"declare -A A\nA[batch]=$((640 / SLURM_NNODES))\n{RUN} ${{A[batch]}}",
        f"A=(0 64 32 16 8 4)\n{RUN} ${{A[$SLURM_NNODES]}}",
        f"mapfile -t A < <(scontrol show hostnames | sed s/$/-ib/)\n{RUN} ${{#A[@]}}",
        f"set -- {NODES}\n{RUN} $#",
        f"{RUN} --hosts $(scontrol show hostnames | paste -sd,)",
        f"{RUN} $(scontrol show hostnames | grep -c .)",
        f"{RUN} $(scontrol show hostnames | awk 'END {{print NR}}')",
        f'{RUN} $(scontrol show hostnames "${{SLURM_JOB_NODELIST:-}}")',
        # Files.
        f'for h in {NODES}; do echo "$h slots=8" >>hosts.json; done\n{RUN} --hostfile hosts.json',
        f'for h in {NODES}; do echo "$h slots=8"; done >hostfile\n{RUN} $(wc -l <hostfile)',
        f"scontrol show hostnames | while read h; do echo $h; done >h\n{RUN} $(cat h | wc -l)",
        f"scontrol show hostnames | awk '{{print $1, 8}}' >h\n{RUN} $(wc -l <h)",
        f"echo $((640 / SLURM_NNODES)) >b\n{RUN} $(cat b)",
        f"F=$(mktemp -p .)\necho $((640 / SLURM_NNODES)) >$F\n{RUN} $(<$F)",
        f"echo $((640 / SLURM_NNODES)) >b\nread B <./b\n{RUN} $B",
        f'echo "B=$((640 / SLURM_NNODES))" >vars\nsource ./vars\n{RUN} $B',
        f"printf 'B=%d' $((640 / SLURM_NNODES)) >vars\n. ./vars\n{RUN} $B",
        f"{{ echo a; echo $SLURM_NNODES; echo b; }} >t\ncp t ds.json\n{RUN} ds.json",
        f"config() {{ echo $SLURM_NNODES; }}\nconfig >ds.json\n{RUN} ds.json",
        f"cat >go.sh <<END\n{RUN} $((640 / SLURM_NNODES))\nEND\nsrun bash go.sh",
        f"cat >go.sh <<'END'\n{RUN} $((640 / SLURM_NNODES))\nEND\nsrun bash go.sh",
        f'eval "$(printf B=%d $SLURM_NNODES)"\n{RUN} $B',
        f'eval "B=\\$((640 / SLURM_NNODES))"\n{RUN} $B',
        f"SLURM_NNODES=1 true\n{RUN} $SLURM_NNODES",
        f"a() {{ b $1; }}; b() {{ c $1; }}; c() {{ d $1; }}; d() {{ e $1; }}\n"
        f"e() {{ {RUN} $1; }}\na $SLURM_NNODES",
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
        f"for h in {NODES}; do srun -w $h check || bad=$((bad+1)); done\n[ $bad -gt 0 ] && exit\n{RUN}",
        f"for h in {NODES}; do n=$((n+1)); done\necho $n\nsrun -N $n {RUN} $((n - 1))",
        f"for h in {NODES}; do n=$((n+1)); done\nexport n\ntorchpass-run --nnodes $n --spares 1 t.py",
        f"for h in {NODES}; do i=$((i+1)); srun -N1 -w $h {RUN} --index $i --host $h & done",
        f"for i in $(seq 0 $((SLURM_NNODES - 1))); do srun -r $i {RUN} $i & done",
        f"for h in {NODES}; do HEAD=${{HEAD:-$h}}; ip=$(dig $h); ip=${{ip% }}; done\n{RUN} $HEAD $ip",
        f"for h in {NODES}; do ips+=($(dig $h)); done\n{RUN} ${{ips[0]}} $ips",
        f"for h in {NODES}; do [ $h = $(hostname) ] && break; i=$((i+1)); done\nexport I=$i\n{RUN}",
        f"for h in {NODES}; do if [ $h = $HOSTNAME ]; then I=$i; fi; i=$((i+1)); done\n{RUN} $I",
        f"for h in {NODES}; do scp ds.json $h:; echo $h ok >>health.log; done\n{RUN} ds.json health.log",
        f"for ((i=0; i<${{SLURM_NNODES}}-1; i++)); do n=$((n+1)); done; {RUN} $n",
        f"mapfile -t A < <(scontrol show hostnames)\n{RUN} $A $(nodeset -e $L | cut -d' ' -f1)",
        f"for try in 1 2 3; do n=$((n+1)); echo $SLURM_NNODES; done\n{RUN} $n",
        f"export HOSTS={NODES}\n{RUN} $(echo $HOSTS | cut -d' ' -f1) ${{HOSTS%% *}}",
        f"export HOSTS=`scontrol show hostnames | head -n$SLURM_NNODES`\n{RUN}",
        f"scontrol show hostnames >h\nread A <h\n{RUN} $A $(head -n1 h) $(sed -n 1p h) $(awk NR==1 h)",
        f"set -- {NODES}\n{RUN} $1 $(scontrol show hostnames 2>/dev/null | sort | head -1)",
        f"declare -A A\nA[n]=$SLURM_NNODES\nA[lr]=1\nsrun -N ${{A[n]}} {RUN} ${{A[lr]}}",
        f"srun -N $SLURM_NNODES python prepare.py --config ds.json --out data\n{RUN} ds.json data",
        f"echo $SLURM_NNODES >b\necho 8 >b\necho $SLURM_NNODES >>$OTHER\n{RUN} $(cat b) $UNSET",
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


@pytest.mark.parametrize(
    "call", ["source ./more.sh", "bash more.sh", "srun -l ./more.sh", ". $(pwd)/more.sh"]
)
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


@pytest.mark.parametrize(
    "text",
    [
        f"scontrol show hostnames >hosts\n{RUN} --hostfile=hosts",
        f"echo $SLURM_NNODES >a\n{RUN} @a",
        f"echo $SLURM_NNODES >c/a.yaml\n{RUN} --config-dir c",
        f"""python -c "open('a.json', 'w').write('$SLURM_NNODES')"\n{RUN} a.json""",
    ],
)
def test_any_file_that_the_training_is_given_counts(text):
    texts, [found] = corrected(text)
    assert found.line == 1 and corrected(texts[""])[1] == []


def test_a_list_that_allows_for_fewer_spares_is_corrected():
    texts = {"": f"{RUN} $(scontrol show hostnames | head -n -1 | wc -l)"}
    [found] = correct(texts, START, Size(5, 2, COUNTS), lambda flows: flows)
    assert found.corrected == f"{RUN} $(scontrol show hostnames | head -n -2 | wc -l)"


def test_a_new_spare_is_taken_off_a_list_and_not_off_its_length_too():
    text = f"A=({NODES})\nfor h in ${{A[@]}}; do n=$((n+1)); done\n{RUN} $n ${{#A[@]}} $((SLURM_NNODES - 1))"
    texts = {"": text}
    correct(texts, START, Size(5, 1, COUNTS, is_new=True), lambda flows: flows)
    assert training_sees(texts[""], 5) == training_sees(text, 4)
    assert [each.advice for each in corrected(text)[1] if not each.corrected] == [
        "Compute that from $((SLURM_NNODES - 1)) instead"
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"python3 make.py >ds.json\n{RUN} ds.json",
        f"python3 make.py\n{RUN} --config own.json",
        f"B=$(python3 make.py)\n{RUN} $B",
        f"python3 - <<'END' >ds.json\nprint(os.environ['SLURM_NNODES'])\nEND\n{RUN} ds.json",
        f"python3 outer.py >ds.json\n{RUN} ds.json",
        f"B=$(python3 -m tools.size)\n{RUN} $B",
        f"B=$(./compiled)\n{RUN} $B",
        f"envsubst <template >ds.yaml\n{RUN} ds.yaml",
    ],
)
def test_a_program_that_looks_a_count_up_is_named_with_the_way_out(text):
    Path("make.py").write_text('import os\nopen("own.json", "w").write(os.environ["SLURM_NNODES"])\n')
    Path("tools").mkdir()
    Path("outer.py").write_text("import json, tools.size as size\n")
    Path("tools/size.py").write_text("from .inner import nodes\n")
    Path("tools/inner.py").write_text('nodes = os.environ["SLURM_NNODES"]\n')
    Path("compiled").write_bytes(b"\x7fELF\0getenv\0SLURM_NNODES\0")
    Path("template").write_text("nodes: ${SLURM_NNODES}\n")
    [found] = corrected(text)[1]
    assert "$SLURM_NNODES in " in found.problem and corrected(text, is_hidden=True)[1] == []

    setting = found.advice.split("`")[1]
    assert corrected(re.sub("python3|envsubst|./compiled", rf"{setting} \g<0>", text))[1] == []
    assert corrected(text.partition("train.py")[0] + "train.py")[1] == []


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        ("GO='eval $GO'; eval $GO", "nested too deeply"),
        ("".join(f"f{n}() {{ f{n + 1}; }}\n" for n in range(14)), "more than 12 deep"),
        ("echo" + " $SLURM_NTASKS" * 1000, "more than 1000 places"),
        ("source long.sh", "long.sh is longer than 256 KiB"),
    ],
    ids=["recursion", "calls", "places", "file"],
)
def test_a_script_that_cannot_be_followed_does_not_pass(start, reason):
    Path("long.sh").write_text("#\n" * 200_000)
    [found] = corrected(f"{start}\necho $SLURM_NNODES\n{RUN}")[1]
    assert reason in found.problem and found.advice


def test_a_file_that_is_too_long_to_follow_passes_only_if_no_count_is_read():
    Path("long.sh").write_text("#\n" * 200_000)
    assert corrected(f"source long.sh\n{RUN} $B")[1] == []

    Path("long.sh").write_text("#\n" * 200_000 + "B=$SLURM_NNODES\n")
    [found] = corrected(f"source long.sh\n{RUN} $B")[1]
    assert "long.sh is longer" in found.problem


@pytest.mark.parametrize(
    "launch",
    [
        "make train",
        f"srun --nodes $SLURM_NNODES {HIDDEN} --nnodes $SLURM_NNODES train.py",
        f'srun bash -c "{HIDDEN} --nnodes=$SLURM_NNODES train.py"',
    ],
)
def test_beside_a_launch_that_cannot_be_seen_a_count_may_still_be_printed(launch):
    text = f'say() {{ echo "$@"; }}\nsay $SLURM_NNODES\nscontrol show hostnames | tee hosts.log\n{launch}'
    assert corrected(text)[1] == []


@pytest.mark.parametrize(
    ("text", "is_passed_on"),
    [
        ('run(["train.py", str(640 // int(os.environ["SLURM_NNODES"]))])', True),
        ('n = int(os.environ["SLURM_NNODES"])\nrun(f"--nnodes {n} train.py --lr {n * 0.1}")', True),
        ("train:\n\ttorchpass-run train.py --shards $(SLURM_NNODES)", True),
        ('n = os.environ["SLURM_NNODES"]\nprint(n, "nodes")\nrun(["--nnodes", n, "train.py"])', False),
        ('n = int(os.environ["SLURM_NNODES"]) - 1\nrun(f"train.py {n}")  # not SLURM_NNODES', False),
        ('os.environ.pop("SLURM_NNODES")\nos.environ["SLURM_NNODES"] = "1"', False),
        ('n = int(os.environ["SLURM_NNODES"])\nrun([str(512 // n), "1e-4", "llama-7b"])', True),
        ('print(512 // int(os.environ["SLURM_NNODES"]), file=config)', True),
        ('train:\n\techo "batch: $$((512 / SLURM_NNODES))" > c.yaml', True),
        ("train:\n\tsrun -N $(SLURM_NNODES) torchpass-run train.py", False),
        ('"""Of SLURM_NNODES."""\nn = getenv("SLURM_NNODES")\nrun(["--nnodes",\n str(n), "-n\\n"])', False),
        ('n = int(os.environ.get("SLURM_NNODES", "2")) - SPARES\nrun([n])', False),
        ("train:\n\t@echo $(SLURM_NNODES)\n\ttorchpass-run --nnodes $(SLURM_NNODES) train.py", False),
    ],
)
def test_a_program_that_starts_the_launcher_may_print_a_count_or_give_it_to_nnodes(text, is_passed_on):
    assert passes_on("SLURM_NNODES", text) == is_passed_on


def test_a_function_that_a_helper_never_calls_does_not_count():
    Path("utils.py").write_text(
        "def load():\n    return 1\n\ndef size():\n    return _nodes()\n\n"
        "def _nodes():\n    return os.environ['SLURM_NNODES']\n"
    )
    text = f"{RUN} $(python helper.py)"
    Path("helper.py").write_text("from utils import load\nprint(load())\n")
    assert corrected(text)[1] == []

    Path("helper.py").write_text("import utils\nprint(utils.size())\n")
    assert corrected(text)[1]


@pytest.mark.parametrize(("name", "total", "spare"), [("SLURM_GPUS", "40", 8), ("SLURM_NPROCS", "10", 2)])
def test_the_other_totals_lose_the_spares_share(name, total, spare):
    texts, size = {"": f"{RUN} $((640 / {name}))"}, Size(5, 1, counts_with_spares({name: total}, 5, 1, None))
    assert correct(texts, START, size, lambda flows: flows)
    assert texts[""] == f"{RUN} $((640 / ({name} - {spare})))"
