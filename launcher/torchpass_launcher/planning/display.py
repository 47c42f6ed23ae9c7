"""A plan, for the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from torchpass_launcher.config.units import format_duration
from torchpass_launcher.planning.plan import LEVEL, PUBLISHED_RATE, Forecast, Plan
from torchpass_launcher.planning.snapshots import BOOKKEEPING_SECONDS, SnapshotEstimate
from torchpass_launcher.report.views.phrases import duration
from torchpass_launcher.wording import count

_COLUMNS = ("No\nrestart", "Swaps", "Restarts", "Hours to\nfinish", "Useful\ntime", "Useful\nnode-hours")
_FEW_FAILURES = 10


def show(plan: Plan) -> None:
    job, failures = plan.assumptions, _figure(plan.expected_failures)
    console = Console(highlight=False, markup=False)
    console.print(
        f"{count(job.nodes, 'node')} for {job.hours:g} h can expect {failures} failures. {_advice(plan)}:\n",
        soft_wrap=True,
    )
    console.print(f"  #SBATCH --nodes={job.nodes + plan.spares} --no-kill", style="bold")
    console.print(f"  torchpass-run --nnodes {job.nodes} --spares {plan.spares} ...", style="bold")
    for line in _queue_lines(plan) if plan.spares < plan.spares_for_confidence else ():
        console.print(line, soft_wrap=True)
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in _COLUMNS:
        table.add_column(heading, justify="right")
    table.add_row("torchrun", *(_cells(plan.torchrun) if plan.torchrun else ["0%", "", "", "never"]))
    for each in plan.torchpass:
        is_chosen = each.spares == plan.spares
        label = count(each.spares, "spare") + (" *" if is_chosen else "")
        table.add_row(label, *_cells(each), style="bold" if is_chosen else "")
    console.print(table)
    for line in [
        *(_snapshot_lines(job.snapshots) if job.snapshots else ()),
        "Assumed:",
        *_rate_lines(plan),
        f"  A swap costs {format_duration(job.swap_seconds)} (--swap-time), "
        f"and a restart {format_duration(job.restart_seconds)} (--restart-time).",
        f"  Snapshots add {100 * job.snapshot_overhead:g}% to a step (--overhead).",
        f"  torchrun goes back to a checkpoint, written every {format_duration(job.checkpoint_seconds)} "
        "(--checkpoint-interval).",
        *(_model_lines(job.snapshots) if job.snapshots else ()),
        "  Nodes fail one at a time, and spares as often as the others.",
    ]:
        console.print(line, soft_wrap=True)


def _advice(plan: Plan) -> str:
    if plan.spares == plan.spares_for_confidence:
        return f"For {100 * plan.assumptions.confidence:g}% confidence, hold {count(plan.spares, 'spare')}"
    if plan.spares:
        return f"Hold {count(plan.spares, 'spare')}, since another would cost more node-hours than it saves"
    return "Hold no spare, since one would cost more node-hours than it saves"


def _queue_lines(plan: Plan) -> list[str]:
    confidence, needed = 100 * plan.assumptions.confidence, count(plan.spares_for_confidence, "spare")
    return [
        "",
        f"Use the queue {'beyond that' if plan.spares else 'instead'}. Where the site sets spares.partition, "
        "the job asks for a node when it needs one.",
        "Elsewhere it requeues, and goes on from its latest snapshot.",
        f"To finish without a restart, with {confidence:g}% confidence, would take {needed}.",
    ]


def _snapshot_lines(estimate: SnapshotEstimate) -> list[str]:
    state, cost = _gigabytes(estimate.state_bytes), duration(estimate.cost_seconds)
    crossing = f"crosses in {duration(estimate.crossing_seconds)}" if estimate.sent_bytes else "is not sent"
    steps, limit = estimate.interval_steps, "the link" if estimate.is_limited_by_link else "the overhead"
    interval = f"{count(steps, 'step')} ({duration(steps * estimate.model.step_seconds)})"
    return [
        "Snapshots, estimated:",
        f"  State        {state} a node; a copy costs {cost}, and {crossing}",
        f"  Interval     {interval}, set by {limit}",
        f"  Host memory  {_gigabytes(estimate.host_memory_bytes)} a node",
        f"  A failure    redoes {duration(estimate.mean_redone_seconds)} on average, and at most "
        f"{duration(estimate.most_redone_seconds)}; a spare fetches for {duration(estimate.fetch_seconds)}",
        "",
    ]


def _model_lines(estimate: SnapshotEstimate) -> list[str]:
    model = estimate.model
    return [
        "  Each swap and each requeue also redoes the average above.",
        f"  A parameter has {model.bytes_per_parameter:g} bytes of state (--bytes-per-parameter), "
        f"and the link carries {_gigabytes(model.link_bytes_per_second)}/s (--link).",
        f"  A node has {count(model.gpus_per_node, 'GPU')} (--gpus-per-node), "
        f"and each copies {_gigabytes(model.copy_bytes_per_second)}/s to it (--copy-rate).",
        f"  Each snapshot also takes {BOOKKEEPING_SECONDS:g} s in Python.",
    ]


def _gigabytes(size: float) -> str:
    return f"{_figure(size / 1e9)} GB"


def _cells(forecast: Forecast) -> list[str]:
    return [
        _percent(forecast.chance_of_no_restart),
        f"{forecast.swaps:,.2f}",
        f"{forecast.restarts:,.2f}",
        f"{forecast.hours_to_finish:,.1f}",
        _percent(forecast.useful_share),
        _percent(forecast.useful_share_of_allocation),
    ]


def _percent(share: float) -> str:
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def _rate_lines(plan: Plan) -> list[str]:
    rate, measured = plan.assumptions.failure_rate, plan.measured
    start = f"  {_figure(rate)} failures in 1,000 node-days"
    if not measured:
        source = ", as Meta has published for one cluster (--failure-rate, --from)."
        return [start + (source if rate == PUBLISHED_RATE else ".")]
    low, high = map(_figure, measured.interval)
    seen = f"{count(measured.jobs, 'job')} met {measured.failures} in {_figure(measured.node_days)} node-days"
    lines = [f"{start}: {seen} ({LEVEL:.0%} interval {low} to {high})."]
    if not measured.failures:
        lines.append(f"  With no failure to go by, that is the lower of {high} and Meta's {PUBLISHED_RATE}.")
    elif measured.failures < _FEW_FAILURES:
        lines.append(f"  That is few to go by. For a cautious plan, use --failure-rate {high}.")
    return lines


def _figure(number: float) -> str:
    return f"{number:.3g}" if number < 999 else f"{number:.0f}"
