"""Whether the processes that live through the swaps hold more and more."""

from collections import defaultdict

import psutil

from soak.results import Finding

_SLACK = {"threads": 4, "descriptors": 8, "MiB": 8}
"""For pools that fill up, and for the coordinator's role, which may pass to the watched agent."""
_LEAST_SAMPLES = 4


class Growth:
    def __init__(self):
        self._samples = defaultdict(lambda: defaultdict(list))

    def sample(self, worker_pid):
        worker = psutil.Process(worker_pid)
        server, agent = worker.parents()[:2]
        for name, process in {"rank": worker, "fork server": server, "agent": agent}.items():
            values = (process.num_threads(), process.num_fds(), process.memory_info().rss / 2**20)
            self._samples[name][process].append(dict(zip(_SLACK, values, strict=True)))

    def findings(self):
        """A restart of all ranks ends the watched one too, so its longest life is judged."""
        return [judge(name, max(lives.values(), key=len)) for name, lives in self._samples.items()]


def judge(name, samples):
    """The least of the second quarter against the least of the last: a leak lifts the floor, a burst not."""
    if len(samples) < _LEAST_SAMPLES:
        return Finding(False, f"no {name} has lived through {_LEAST_SAMPLES} faults")
    quarter = len(samples) // 4
    early, late = (
        {kind: min(sample[kind] for sample in part) for kind in _SLACK}
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    changes = ", ".join(f"{early[kind]:.4g} -> {late[kind]:.4g} {kind}" for kind in _SLACK)
    holds = all(late[kind] - early[kind] <= slack for kind, slack in _SLACK.items())
    return Finding(holds, f"one {name} over {len(samples)} faults: {changes}")
