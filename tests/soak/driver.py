"""The soak from start to end: a run with random faults, a run without, and what they show."""

import statistics
import time
from collections import Counter
from random import Random

from soak import faults, results, trees
from soak.growth import Growth
from soak.results import Finding
from soak.runs import PlainRun, ProtectedRun

RUNGS = ("live_swap", "warm_restart", "cold_restart")

_STEPS_BETWEEN_FAULTS = 13
"""With 10 or fewer, the job rightly blames the program."""
_MOST_REDONE = 2000
"""Under `auto`, where a snapshot costs about as much as a few of this script's steps."""
_LONGEST_DELAY = 0.1
_LONGEST_WRITE = 86
"""In steps: the script waits for a write before it begins the next of its kind, and two kinds may overlap."""


def soak(directory, count, seed, least_live=0.95, has_files=False, snapshot_every="auto", judges_growth=True):
    """Returns findings that must all hold. Raises AssertionError if the job hangs or fails."""
    plan, growth, closings = faults.plan(count, Random(seed)), Growth(), []
    arguments = ["--files"] * has_files
    most_redone = None if snapshot_every == "auto" else snapshot_every + _LONGEST_WRITE * has_files
    gap = _STEPS_BETWEEN_FAULTS
    job = ProtectedRun(directory / "protected", faults.lost_agents(count) + 1, snapshot_every, arguments)
    try:
        job.wait_for_steps(gap)
        for number, fault in enumerate(plan, 1):
            # Some faults meet a replay. A third failure of one rank there would rightly set its node aside.
            is_hasty = (
                number % 3 == 0 and faults.kill_the_replacement_too not in plan[number - 1 : number + 1]
            )
            is_hasty &= number < count  # Or the job would be told to end before a step that it has run.
            closings.append(_survive(job, fault, Random(f"{seed}.{number}"), gap, is_hasty))
            growth.sample(job.pids[faults.WITNESS])
            reasons = " | ".join(event["reason"] for event in closings[-1])
            print(f"{number:>4}  {fault.__name__}: {reasons}", flush=True)
        ours = job.finish()
    finally:
        job.kill()
    plain = PlainRun(directory / "plain", ours.steps_done, arguments)
    try:
        plain.wait_for_steps(ours.steps_done)
        theirs = plain.finish()
    finally:
        plain.kill()
    kinds = ", ".join(f"{n} {fault.__name__}" for fault, n in Counter(plan).most_common())
    return [
        Finding(True, f"{count} faults in {ours.steps_done} steps: {kinds}"),
        *_judge_recoveries(closings, least_live, most_redone),
        results.compare_losses(ours.ranks, theirs.ranks),
        results.compare_weights(ours.ranks, theirs.ranks),
        *([trees.compare(job.directory / "out", plain.directory / "out")] if has_files else []),
        *(growth.findings() if judges_growth else ()),
    ]


def _survive(job, fault, random, gap, may_be_replaying):
    """Returns the events that closed it, once the job has trained on, and mostly got past the fault."""
    time.sleep(random.uniform(0, _LONGEST_DELAY))
    before, earlier = job.pids, len(_closing_events(job))
    ranks = fault(job, random)
    job.wait_for(lambda: all(job.pids[rank] != before[rank] for rank in ranks), "new processes", 180)
    # What a killed process still wrote may be a step or two ahead.
    job.wait_for_steps((job.steps_done if may_be_replaying else job.furthest) + gap)
    events = job.wait_for(lambda: _closing_events(job)[earlier:], "the record of the recovery")
    if _rung(events) == "live_swap":
        replaced = {rank for rank, pid in enumerate(job.pids) if pid != before[rank]}
        assert replaced == ranks, f"ranks {replaced} have new processes, after a fault of ranks {ranks}"
    return events


def _closing_events(job):
    return [event for event in job.events() if event["event"] in ("recovery_finished", "move_finished")]


def _rung(events):
    return max((event["rung"] for event in events), key=RUNGS.index)


def _judge_recoveries(closings, least_live, most_redone):
    rungs = Counter(map(_rung, closings))
    share = rungs["live_swap"] / len(closings)
    counts = ", ".join(f"{rungs[rung]} {rung}" for rung in RUNGS)
    overlaps = sum(len(event.get("faults", ())) > 1 for events in closings for event in events)
    return [
        _judge_replays(closings, most_redone),
        Finding(True, f"{overlaps} recoveries had to deal with a second failure"),
        Finding(share >= least_live, f"{counts}: {share:.1%} live, where {least_live:.0%} is the least"),
    ]


def _judge_replays(closings, most_redone):
    """With no fixed bound: moves redo nothing, and snapshots keep coming, so that no failure redoes much."""
    events = [event for events in closings for event in events]
    moves = [event["steps_redone"] for event in events if event["event"] == "move_finished"]
    redone = [event["steps_redone"] for event in events if event["event"] == "recovery_finished"]
    if None in redone:
        return Finding(False, "a recovery has lost the training so far")
    bound = _MOST_REDONE if most_redone is None else most_redone
    return Finding(
        not any(moves) and max(redone) <= bound,
        f"{len(moves)} moves redid {sum(moves)} steps; of {len(redone)} failures, {redone.count(0)} redid "
        f"none, the median {statistics.median(redone):g} and the worst {max(redone)} of {bound} allowed",
    )
