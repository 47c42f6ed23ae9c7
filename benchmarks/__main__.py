"""Measures rows of the table in docs/benchmarks.md, on a test cluster of its own. Keep the machine idle."""

import argparse
import compileall
import shutil
import sys
from pathlib import Path

from benchmarks import figures
from benchmarks.bench import Bench, new_cluster
from benchmarks.rows import failures, launch, memory, profile, step_time, time_lost, transfer, whole_job
from benchmarks.systems import PEERS
from support.slurm_cluster import CHECKOUT, why_unavailable

_MEASUREMENTS = (time_lost, failures, step_time, profile, transfer, memory, launch, whole_job)
_ROWS = [row for measurement in _MEASUREMENTS for row in measurement.ROWS]
_WITH_PEERS = ("kill", "kill-fsdp2", "whole-job")


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(_ROWS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3, help="a whole job is run once in any case")
    parser.add_argument("--results", type=Path, default=figures.RESULTS, metavar="DIR")
    parser.add_argument(
        "--toy", action="store_true", help="small models, to see that it runs; needs --results"
    )
    parser.add_argument(
        "--under",
        action="append",
        choices=step_time.CONTESTANTS,
        default=[],
        help="for the rows on step time, in place of each row's own contestants; may be given again",
    )
    args = parser.parse_args()
    rows = args.rows or _ROWS
    if unknown := [row for row in rows if row not in _ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose among {', '.join(_ROWS)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.toy and args.results == figures.RESULTS:
        parser.error("--toy would overwrite the real figures; name another directory with --results")
    if "transfer" in rows and not shutil.which("iperf3"):
        parser.error("the row transfer needs iperf3: apt-get install iperf3")
    if (with_peers := [row for row in rows if row in _WITH_PEERS]) and not PEERS.exists():
        parser.error(f"the row {with_peers[0]} needs the peers: make .venv-bench/.installed")
    if reason := why_unavailable():
        sys.exit(reason)
    # The cluster's user cannot write bytecode, which an installed package would have.
    for package in ("torchpass_hpc", "launcher", "benchmarks/workload"):
        compileall.compile_dir(CHECKOUT / package, quiet=1)
    for measurement in _MEASUREMENTS:
        if wanted := [row for row in measurement.ROWS if row in rows]:
            with new_cluster() as cluster:
                for row, result in measurement.measure(
                    Bench(cluster, args.repeats, args.toy, args.under), wanted
                ):
                    figures.save(args.results, row, result)
                    print(f"{row}: saved in {args.results}", flush=True)


main()
