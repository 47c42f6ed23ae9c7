"""The source for InfiniBand and RoCE ports, from sysfs."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from torchpass_launcher.config.health_policy import Policy
from torchpass_launcher.config.settings import MINUTE, HealthSettings
from torchpass_launcher.health.findings import Counter, Look, Sign

_ACTIVE = 4
_LINK_UP = 5
_FLAP_WINDOW = 10 * MINUTE
_ERRORS = ("symbol_error", "port_rcv_errors", "link_error_recovery", "local_link_integrity_errors")


class Ports:
    def __init__(self, settings: HealthSettings) -> None:
        self._settings = settings
        self._ports: dict[Path, _Port] = {}

    def looks(self) -> Iterator[Look]:
        while True:
            yield self.look(time.monotonic())
            if not (self._settings.infiniband and Path(self._settings.infiniband).is_dir()):
                return
            time.sleep(self._settings.interval)

    def look(self, now: float) -> Look:
        """A port is watched from when it is first seen up. One that never is may have no cable."""
        root = self._settings.infiniband
        for path in sorted(Path(root).glob("*/ports/*")) if root else ():
            if path not in self._ports and _is_up(path):
                self._ports[path] = _Port(path, Policy(self._settings))
        return Look(now, tuple(sign for port in self._ports.values() for sign in port.signs(now)))


class _Port:
    def __init__(self, path: Path, policy: Policy) -> None:
        self._path = path
        self._name = f"{path.parents[1].name}:{path.name}"
        self._policy = policy
        self._rate = _number(path / "rate")
        self._drops, self._drops_seen = Counter(_FLAP_WINDOW), Counter(_FLAP_WINDOW)
        self._errors = {name: Counter(policy.rule("ib_errors").window) for name in _ERRORS}
        self._was_up = True

    def signs(self, now: float) -> Iterator[Sign]:
        is_up, rate = _is_up(self._path), _number(self._path / "rate")
        if not is_up:
            yield self._sign("ib_down", f"is down ({_text(self._path / 'state') or 'it has gone'})")
        elif rate and self._rate and rate < self._rate:
            yield self._sign("ib_slow", f"has gone from {self._rate:g} to {rate:g} Gb/s")
        # Not every port has counters, so the drops that were seen count too.
        self._drops_seen.add(now, self._drops_seen.total + (self._was_up and not is_up))
        self._was_up = is_up
        drops = max(
            self._drops_seen.rise, self._drops.rise if self._count(self._drops, "link_downed", now) else 0
        )
        if drops >= (self._policy.rule("ib_flap").limit or 0):
            yield self._sign(
                "ib_flap", f"has gone down {drops:.0f} times in {_FLAP_WINDOW / MINUTE:g} minutes"
            )
        errors = sum(each.per_minute for name, each in self._errors.items() if self._count(each, name, now))
        if errors >= (self._policy.rule("ib_errors").limit or 0):
            yield self._sign("ib_errors", f"has {errors:.0f} errors a minute")

    def _count(self, counter: Counter, name: str, now: float) -> bool:
        value = _number(self._path / "counters" / name)
        if value is not None:
            counter.add(now, value)
        return value is not None

    def _sign(self, signal: str, text: str) -> Sign:
        return Sign(signal, self._name, f"port {self._name} {text}")


def _is_up(port: Path) -> bool:
    return _number(port / "state") == _ACTIVE and _number(port / "phys_state") in (_LINK_UP, None)


def _number(path: Path) -> float | None:
    """The one that the file starts with. A counter may read "N/A (no PMA)"."""
    match = re.match(r"[0-9]+(\.[0-9]+)?", _text(path))
    return float(match[0]) if match else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
