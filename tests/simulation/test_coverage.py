"""Every job's log says once what it would survive, or why nothing. The commands are those of scenario.py."""

import re

import pytest

from simulation.scenario import play


def said(shape, *commands):
    transcript = play("\n".join([f"job {shape}", *commands, "finish"]))
    return re.findall(r"\[(?:un)?protected\] (.*)", transcript)


@pytest.mark.parametrize(("spares", "is_advised"), [(0, True), (1, False)])
def test_a_protected_job_is_told_of_spares_only_if_it_has_none(spares, is_advised):
    [line] = said(f"steps=50 spares={spares}")

    assert line.startswith("protected by a live swap") and ("--spares 1" in line) == is_advised


@pytest.mark.parametrize(
    ("shape", "advice"),
    [
        ("batch_host=n1 can_requeue=0", "With sbatch --requeue"),
        ("batch_host=n1 can_requeue=1 time_limit=9000", "With --chain N"),
    ],
)
def test_it_is_told_what_else_would_add_more(shape, advice):
    [line] = said(f"steps=50 spares=1 {shape}")

    assert advice in line


@pytest.mark.parametrize("commands", [(), ("run 4", "fail_script n2")])
def test_an_unprotected_job_is_told_once_even_if_it_restarts(commands):
    [line] = said("steps=200 script=unprotected max_restarts=1", *commands)

    assert line.startswith("not protected: ")


def test_a_job_whose_requeues_bring_no_progress_ends_before_it_starts_a_worker():
    transcript = play("job resume_from=4 stalled=no-progress\nfinish")

    assert "[job_ended] no-progress" in transcript and "Start#" not in transcript
    assert re.search(r"\b75\b", transcript.splitlines()[-1])
