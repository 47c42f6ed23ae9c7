"""A script's words are read as bash reads them, and what cannot be known is marked."""

import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchpass_launcher.launch.batch.shell import read_commands
from torchpass_launcher.launch.batch.values import UNKNOWN

SHOW = r"show() { printf '%s\0' show ${1+" + '"$@"' + r"}; printf '\1'; }; export -f show"


def shown(script):
    return [each.words for each in read_commands(script, {"GIVEN": "4"}) if each.words[0] == "show"]


@pytest.mark.parametrize(
    "script",
    [
        "show a \\\n  b\\\nc # d \\\nshow e#f '#' \\# \"\" ''",
        'A=\'1  2\'; B="$A x"; show $A "$A" \'$A\' ${B}y "\\$A \\a" a\\ b',
        'export N=$GIVEN M=2; show $((N - 1)) $(( $N * M )) ${UNSET:-$N} ${N:-9} ${U:-"a"}',
        r"show $(( (GIVEN + 2) * ${GIVEN} / 5 % 3 )) $(((1 - 8) / 2)) $(expr $GIVEN \* 2) $[GIVEN + 1]",
        'N=3; E=; show $N $E ${E:-5} "$E"',
        'A=(--x 1 # it\'s one\n \'b\'\n); A+=("$GIVEN"); E=(); show "${A[@]}" "${E[@]}" ${A[*]}',
        "A=a; A+=' b'; A=c true; show $A",
        "show a 2>&1 </dev/null b | cat; show c && show d & wait",
        "cat <<-'END' >/dev/null\nshow not this's\n\tEND\nshow this <<<word",
        "N=2; X=$(echo '4(x2)' | cut -d'(' -f1); if [[ -n $X ]]; then show $N; fi",
        'N=7; main() { X="$(dirname "$(echo a b)")"; show $N ${U:-${N}}; }; main',
        'CMD="show \\\n --n $GIVEN"; bash -ec "true; $CMD \'a b\'"; eval $CMD; $CMD',
    ],
)
def test_words_are_those_of_bash(script):
    real = subprocess.run(
        ["bash", "-c", f"{SHOW}\n{script}"],
        env={"GIVEN": "4", "PATH": "/usr/bin:/bin"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
    )
    assert shown(script) == [line.split("\0")[:-1] for line in real.stdout.split("\1")[:-1]] != []


@pytest.mark.parametrize(
    "script",
    [
        "N=$(nproc)",
        "N=`nproc`",
        "N=$UNSET",
        "N=$1",
        "N=${GIVEN%4}",
        "N=$((GIVEN / 0))",
        "N=${SLURM_ARRAY_TASK_ID:-0}",
        "N=1; if test -e x; then N=2; fi",
        "N=1; test -e x && N=2",
        "N=1; case $1 in a) N=2;; esac",
        "N=1; for N in 2 3; do true; done",
        "N=5; ((N--))",
        "N=5; let N=N-1",
        "N=1; read -r N <file",
        "N=$((GIVEN ** 2))",
        ": ${N:=3}",
        "N=('b c')",
        "main() { local N=7",
    ],
)
def test_what_depends_on_running_the_script_is_unknown(script):
    assert shown(f"{script}\nshow $N") == [["show", UNKNOWN]]


@pytest.mark.parametrize("line", ['A=$(echo "a)")', "A=(\n  one  # step 1) of two\n)", "A=$(echo a#b)"])
def test_a_bracket_in_quotes_or_in_a_comment_closes_nothing(line):
    assert shown(f"{line}\nshow a") == [["show", "a"]]


def test_a_variable_cannot_grow_without_bound():
    [[_, word]] = shown("N=ab\n" + "N=$N$N\n" * 60 + "show $N")
    assert UNKNOWN in word


@pytest.mark.parametrize("start", ['"', "$(", "${", "N=("])
def test_what_is_never_closed_does_not_hold_up_the_reading(start):
    assert shown("show a\n" + start + "$N 'b' (c) \\$ " * 200)[0] == ["show", "a"]


@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"\"'`\\$(){}<>&|;#= \n1aN", "$((", "${", "<<", "for ", "fi", "eval "])))
def test_any_text_is_read_to_its_end(pieces):
    text = "".join(pieces)
    with suppress(RecursionError):
        assert all(1 <= each.line <= text.count("\n") + 1 for each in read_commands(text, {}))
