"""Runs many seeded schedules: `make simulate`. An interrupt prints the summary so far."""

import argparse
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from simulation import schedules


@dataclass
class Summary:
    faults: Counter = field(default_factory=Counter)
    rungs: Counter = field(default_factory=Counter)
    endings: Counter = field(default_factory=Counter)
    failures: dict = field(default_factory=dict)
    """For each broken invariant, the seeds that break it."""
    count: int = 0
    donations: int = 0
    fabric_uses: int = 0

    def add(self, seed):
        world = schedules.build(seed)
        try:
            world.run()
        except Exception as error:
            self.failures.setdefault(str(error).partition("\n")[0] or repr(error), []).append(seed)
        else:
            self.endings[f"exit {world.ending.status}" if world.ending else "no member left"] += 1
        self.faults.update(world.faults)
        self.rungs.update(world.invariants.rungs)
        self.count += 1
        self.donations += world.invariants.donations
        self.fabric_uses += world.invariants.fabric_uses


def run(seeds):
    summary = Summary()
    for seed in seeds:
        summary.add(seed)
    return summary


def replay(seed):
    world, verdict = schedules.build(seed), ""
    try:
        world.run()
    except Exception:
        verdict = traceback.format_exc(limit=-2)
    return "\n".join([f"seed {seed}: {world.shape}", *world.transcript.take_lines(), verdict])


def main():
    parser = argparse.ArgumentParser(description="With a COUNT of 1, prints that seed's transcript.")
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", help="without it, all kinds of job take turns")
    options = parser.parse_args()
    began, summary = time.process_time(), Summary()
    kinds = [0, schedules.WITH_BUDGET, schedules.WITH_REPLICAS, schedules.WITH_FABRIC, schedules.WITH_NCCL]
    firsts = kinds if options.first_seed is None else [options.first_seed]
    seeds = [firsts[number % len(firsts)] + number // len(firsts) for number in range(options.count)]
    with suppress(KeyboardInterrupt):
        for seed in seeds:
            summary.add(seed)
    failed = sorted(seed for each in summary.failures.values() for seed in each)
    for seed in seeds if options.count == 1 else failed[:1]:
        print(replay(seed))
    for title, counts in (("faults", summary.faults), ("rungs", summary.rungs), ("endings", summary.endings)):
        print(f"{title}: " + ", ".join(f"{name} {number:,}" for name, number in counts.most_common()))
    for broken, seeds in summary.failures.items():
        print(f"FAILED {len(seeds)} times: {broken} (seeds {', '.join(map(str, seeds[:5]))})")
    print(f"{summary.count:,} schedules, {len(failed)} failed, {time.process_time() - began:.0f} s of CPU")
    return 1 if failed or summary.count < options.count else 0


if __name__ == "__main__":
    sys.exit(main())
