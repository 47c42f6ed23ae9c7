"""What each signal leads to, and from which threshold on. `health.policy` overrides it, field by field."""

import difflib
import re
from dataclasses import dataclass, replace

from torchpass_launcher.config.settings import MINUTE, HealthAction, HealthRule, HealthSettings


@dataclass(frozen=True)
class Rule:
    action: HealthAction
    limit: int | None = None
    sustain: float | None = 0.0
    """How long the signal must last before it counts. None for one that comes and is over."""
    taints: bool = False
    """Whether the GPU may have computed with wrong data."""

    @property
    def window(self) -> float:
        """Over which a rate is taken. One burst has left it again before it could count."""
        return (self.sustain or 0.0) / 2


# The worst first: that is the order in which spares are given out.
RULES = {
    "ecc_uncorrected": Rule("fail", sustain=None, taints=True),
    "xid_memory": Rule("fail", sustain=None, taints=True),
    "gpu_lost": Rule("fail"),
    "xid_fatal": Rule("fail", sustain=None),
    "gpu_reset": Rule("fail"),
    "gpu_driver": Rule("move"),
    "gpu_missing": Rule("move"),
    "fabric_down": Rule("move"),
    "gpu_drain": Rule("move"),
    "row_remap_failed": Rule("move"),
    "sram_threshold": Rule("move"),
    "ib_down": Rule("move", sustain=30.0),
    "nvlink_down": Rule("move", sustain=30.0),
    "check": Rule("move"),
    "retired_pages": Rule("move", limit=10),
    "ecc_corrected": Rule("move", limit=100, sustain=30.0),
    "ib_flap": Rule("move", limit=3),
    "nvlink_errors": Rule("move", limit=100, sustain=2 * MINUTE),
    "ib_errors": Rule("move", limit=100, sustain=2 * MINUTE),
    "fabric_degraded": Rule("move", sustain=2 * MINUTE),
    "hw_slowdown": Rule("move", sustain=2 * MINUTE),
    "temperature": Rule("move", limit=3, sustain=2 * MINUTE),
    "driver_hang": Rule("log"),
    "memory_repair": Rule("log"),
    "ib_slow": Rule("log", sustain=30.0),
    "ib_retransmits": Rule("log", limit=100, sustain=2 * MINUTE),
    "ib_saturated": Rule("log"),
    "sw_slowdown": Rule("log", sustain=2 * MINUTE),
    "temperature_trend": Rule("log", limit=2, sustain=2 * MINUTE),
    "straggler": Rule("log", limit=50, sustain=2 * MINUTE),
    "replica_mismatch": Rule("log", sustain=None),
    "xid_other": Rule("log", sustain=None),
    "xid_application": Rule("log", sustain=None),
}
XID_GROUPS = {
    "xid_application": (13, 31, 43, 45),
    "xid_memory": (48, 95, 140, 171, 172),
    "xid_fatal": (46, 62, 64, 79, 110, 119, 120, 136, 143, 151, 155, 156, 158, 167, 169),
}
ACTING: tuple[HealthAction, ...] = ("fail", "move")

_ONE_XID = re.compile(r"xid_([1-9][0-9]{0,3})")


class Policy:
    def __init__(self, settings: HealthSettings) -> None:
        self._overrides = {each.name: each for each in settings.policy}

    def rule(self, signal: str) -> Rule:
        """A single Xid's entry wins over its group's."""
        rule = RULES[group_of(signal)]
        for name in (group_of(signal), signal):
            if own := self._overrides.get(name):
                rule = replace(
                    rule,
                    action=own.action or rule.action,
                    limit=rule.limit if own.limit is None else own.limit,
                    sustain=own.sustain or rule.sustain,
                )
        return rule


def group_of(signal: str) -> str:
    """The row of RULES that a signal falls under."""
    if xid := _ONE_XID.fullmatch(signal):
        return next((group for group, codes in XID_GROUPS.items() if int(xid[1]) in codes), "xid_other")
    return signal


def severity(signal: str) -> int:
    """The lower, the worse."""
    return list(RULES).index(group_of(signal))


def objection(entry: HealthRule) -> str:
    """What is wrong with an entry of `health.policy`, if anything. It completes '"<name>" ...'."""
    name = entry.name
    rule = RULES.get(group_of(name))
    if rule is None:
        nearest = difflib.get_close_matches(name.lower(), RULES, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else "docs/health.md lists them."
        return f"is not a signal. {advice}"
    if group_of(name) == "xid_application" and entry.action in ACTING:
        return "is a fault of the program, which would follow it to any spare. Write ignore or log."
    if entry.limit is not None and rule.limit is None:
        return "has no limit. Remove that key."
    if entry.limit == 0:
        return "would always fire with a limit of 0. Write 1 or more."
    if entry.sustain is not None and rule.sustain is None:
        return "counts as soon as it happens. Remove sustain."
    return ""
