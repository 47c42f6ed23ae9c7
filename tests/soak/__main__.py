"""`make soak`: random faults on real processes, with no wrong bit, no hang and no leak."""

import argparse
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from soak.driver import soak


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--files", action="store_true", help="write files in many ways, and compare them too")
    parser.add_argument(
        "--snapshot-every", type=lambda text: text if text == "auto" else int(text), default="auto"
    )
    args = parser.parse_args()
    if args.faults < 4:
        parser.error("growth cannot be judged over fewer than 4 faults")
    directory = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"{args.faults} faults, seed {args.seed}. A failure leaves its logs in {directory}", flush=True)
    least_live = 0.5 if args.files else 0.95  # A failure during an async_save is rightly a warm restart.
    findings = soak(directory, args.faults, args.seed, least_live, args.files, args.snapshot_every)
    for finding in findings:
        print(f"{'ok' if finding.holds else 'FAILED':>6}  {finding.text}")
    if not all(finding.holds for finding in findings):
        return 1
    shutil.rmtree(directory)
    return 0


sys.exit(main())
