"""The words and figures that the terminal and the page have in common."""

import itertools
import time
from collections.abc import Iterable, Sequence

from torchpass_launcher.protocol.status import FailureCost
from torchpass_launcher.report.summary import FailingNode, Figures, InterruptionLine, JobSummary, Summary
from torchpass_launcher.wording import count, names

_PHASE_COLUMNS = ("Detect", "Prepare", "Transfer", "Reconnect")
INTERRUPTION_COLUMNS = ("When", "Cause", "Rung", "Step", "Redone", "Downtime", *_PHASE_COLUMNS, "Repeated")
JOB_COLUMNS = ("Job", "State", "Wall clock", "Useful", "Interruptions", "Lossless", "Net GPU-hours")
PERIOD_COLUMNS = ("Job", "User", "State", "Wall clock", "Interruptions", "Saved", "Idle", "Net GPU-hours")
NODE_COLUMNS = ("Node", "Kinds", "Jobs", "Failures")

_UNKNOWN = "?"
_NOT_RECOVERED = {"cancelled": "cancelled", "ended": "ended the job", "ongoing": "under way"}
_KEEPS_FAILING = 2
_LONGEST_TEXT = 1000


def bounded(text: str) -> str:
    """A record's text may be of any length."""
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return "0 s" if seconds < 0.005 else f"{seconds:.2f} s" if seconds < 9.995 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min" + (f" {rest} s" if rest else "")
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h" + (f" {minutes} min" if minutes else "")


def moment(when: float, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(layout, time.localtime(when))


def percent(share: float) -> str:
    """Never 100% for less than all."""
    return f"{min(share, 0.999) if share < 1 else share:.1%}".replace(".0%", "%")


def gpu_hours(hours: float) -> str:
    return f"{hours:,.3f}" if abs(hours) < 10 else f"{hours:,.1f}"


def ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def rung(line: InterruptionLine) -> str:
    return _NOT_RECOVERED.get(line.outcome) or (line.rung or _UNKNOWN).replace("_", " ")


def cause(line: InterruptionLine) -> str:
    is_elsewhere = line.to and line.to != line.nodes and line.outcome == "recovered"
    return f"{line.cause}; now on {names(line.to)}" if is_elsewhere else line.cause


def interruption_row(line: InterruptionLine) -> tuple[str, ...]:
    lacking = _UNKNOWN if line.outcome == "recovered" else "-"
    preparation = duration(line.preparation_seconds)
    if line.background_seconds:
        meanwhile = f"({duration(line.background_seconds)})"
        preparation = meanwhile if preparation == duration(0) else f"{preparation} {meanwhile}"
    return (
        moment(line.time, "%m-%d %H:%M:%S"),
        cause(line),
        rung(line),
        lacking if line.step is None else str(line.step),
        lacking if line.steps_redone is None else str(line.steps_redone),
        duration(line.downtime_seconds),
        _UNKNOWN if line.detection_seconds is None else duration(line.detection_seconds),
        preparation,
        duration(line.transfer_seconds),
        duration(line.reconnection_seconds),
        "~" * line.is_repeated_estimated + duration(line.repeated_seconds),
    )


def footnotes(job: JobSummary, shown: Sequence[InterruptionLine]) -> list[str]:
    notes = {
        f"Only the latest {len(shown)} are shown; --json has all.": len(shown) < len(job.interruptions),
        "Times in brackets passed while training went on.": any(each.background_seconds for each in shown),
        "~ marks an estimate: the record does not show the steps.": job.figures.is_repeated_estimated,
        f"Passed over {count(job.damaged_lines, 'damaged line')} of events.jsonl.": job.damaged_lines,
    }
    return [note for note, applies in notes.items() if applies]


def state(job: JobSummary) -> str:
    if job.state == "stale":
        return "no ending is on record, and no news: it was killed, or is suspended or cut off"
    if not job.reason:
        return job.state
    return job.reason if job.reason.startswith(job.state) else f"{job.state}: {job.reason}"


def extent(job: JobSummary) -> str:
    if job.started is None or job.ended is None:
        return "Nothing is on record yet."
    launches = f", in {job.launches} launches" if job.launches > 1 else ""
    return f"{count(job.gpus, 'rank')}, from {moment(job.started)} to {moment(job.ended)}{launches}"


def time_split(figures: Figures) -> list[tuple[str, float, str]]:
    """Each part's name, its share of the wall clock, and both in words."""
    parts = {
        "useful compute": figures.useful_seconds,
        "repeated compute": figures.repeated_seconds,
        "downtime": figures.downtime_seconds,
        "protection": figures.protection_seconds,
    }
    split = []
    for name, seconds in parts.items():
        if seconds is None:
            split.append((name, 0.0, "unknown, and counted as useful"))
            continue
        share = seconds / figures.wall_seconds if figures.wall_seconds else 0.0
        about = "~" if figures.is_repeated_estimated and name.endswith("compute") else ""
        about = "at least " if figures.is_protection_partial and name == "protection" else about
        split.append((name, share, f"{about}{duration(seconds)} ({percent(share)})"))
    return split


def lossless(figures: Figures, target: float) -> str:
    if figures.lost_no_progress_share is None:
        return "no interruption"
    verdict = "meets" if figures.meets_target else "misses"
    of_all = f"{figures.lost_no_progress} of {count(figures.interruptions, 'interruption')}"
    words = f"{of_all} ({percent(figures.lost_no_progress_share)}): {verdict} the target of {percent(target)}"
    if not figures.steps_redone:
        return words
    others = "other" if figures.interruptions - figures.lost_no_progress == 1 else "others"
    who = f"The {others}" if figures.lost_no_progress else "The job"
    return f"{words}. {who} redid {count(figures.steps_redone, 'step')}"


def failure_cost(cost: FailureCost) -> str:
    steps = count(cost.steps, "finished step") if cost.steps else "no finished step"
    work = steps if cost.seconds is None else f"{steps}, and about {duration(cost.seconds)} of work in all"
    return f"most likely no finished step; at worst {work}" if cost.has_small_snapshots else work


def savings(figures: Figures) -> str:
    saved, idle = gpu_hours(figures.gpu_hours_saved), gpu_hours(figures.gpu_hours_idle)
    spent = (
        f" and {gpu_hours(figures.gpu_hours_protection)} in protection" if figures.protection_seconds else ""
    )
    return f"{saved} against checkpoint restart, less {idle} in idle spares{spent}"


def assumptions(summary: Summary) -> list[str]:
    interval, restart = summary.assumptions.checkpoint_interval_seconds, summary.assumptions.restart_seconds
    counting = [
        "An interruption lost no progress if no step was redone. An announced move redoes none. "
        "A failure goes back to the latest snapshot, which may be a step or more behind.",
    ]
    comparison = [
        f"Without torchpass the job would write a checkpoint every {duration(interval)} "
        f"(--checkpoint-interval), and a restart would take {duration(restart)} (--restart-time).",
        "A failure would cost it a restart and half an interval, or the time since the interruption before "
        "if that is less. A drain would cost it only a restart.",
        "Each rank has one GPU. What the script's checkpoints cost is left out.",
    ]
    return counting if summary.totals.has_gpus is False else counting + comparison


def job_row(job: JobSummary) -> tuple[str, ...]:
    figures = job.figures
    return (
        job.job,
        job.state,
        duration(figures.wall_seconds),
        percent(time_split(figures)[0][1]),
        str(figures.interruptions),
        str(figures.lost_no_progress),
        "-" if figures.has_gpus is False else gpu_hours(figures.gpu_hours_net),
    )


def period(summary: Summary) -> str:
    assert summary.since is not None
    until = "now" if summary.until is None else moment(summary.until)
    return f"{count(len(summary.jobs), 'job')} from {moment(summary.since)} until {until}"


def period_rows(summary: Summary, most: int) -> list[tuple[str, ...]]:
    """Those with the most idle GPU-hours first."""
    rows = []
    for job in sorted(summary.jobs, key=lambda job: -job.figures.gpu_hours_idle)[:most]:
        figures = job.figures
        hours = (figures.gpu_hours_saved, figures.gpu_hours_idle, figures.gpu_hours_net)
        cells = ("-" if figures.has_gpus is False else gpu_hours(each) for each in hours)
        rows.append(
            (job.job, job.user, job.state, duration(figures.wall_seconds), str(figures.interruptions), *cells)
        )
    return rows


def period_footnotes(summary: Summary, most: int) -> list[str]:
    notes = {
        f"Only the {most} with the most idle GPU-hours are shown; --json has all.": len(summary.jobs) > most,
        f"Jobs may be missing: see the {count(len(summary.problems), 'warning')}.": summary.problems,
    }
    return [note for note, applies in notes.items() if applies]


def node_rows(nodes: Iterable[FailingNode]) -> list[tuple[str, ...]]:
    """Of those that keep failing."""
    return [
        (
            each.node,
            ", ".join(f"{times} {kind}" for kind, times in each.kinds.items()),
            names(each.jobs),
            str(each.failures),
        )
        for each in nodes
        if each.failures >= _KEEPS_FAILING
    ]
