"""The source for InfiniBand, RoCE and EFA ports, from sysfs."""

import re
import time
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from torchpass_launcher.config.health_policy import Policy
from torchpass_launcher.config.settings import MINUTE, HealthSettings
from torchpass_launcher.health.findings import Counter, Look, Sign
from torchpass_launcher.protocol.findings import Port
from torchpass_launcher.wording import count, names

_ACTIVE = 4
_LINK_UP = 5
_FLAP_WINDOW = 10 * MINUTE
_TRIES = 3
_DROPS = "counters/link_downed"
_TOPS = {
    _DROPS: 2**8 - 1,
    "counters/symbol_error": 2**16 - 1,
    "counters/port_rcv_errors": 2**16 - 1,
    "counters/link_error_recovery": 2**8 - 1,
    "counters/local_link_integrity_errors": 2**4 - 1,
}
"""InfiniBand's own counters are narrow, and stop when they are full."""
_ERRORS = (
    *(name for name in _TOPS if name != _DROPS),
    "hw_counters/rx_icrc_encapsulated",  # mlx5
    *("hw_counters/rdma_read_wr_err", "hw_counters/rdma_write_wr_err"),  # EFA
)
_RETRANSMITS = tuple(
    f"hw_counters/{name}"
    for name in (
        *("local_ack_timeout_err", "packet_seq_err", "out_of_sequence", "roce_adp_retrans"),  # mlx5
        *("to_retransmits", "seq_err_naks_rcvd"),  # bnxt_re
        *("retrans_timeout_events", "unresponsive_remote_events", "impaired_remote_conn_events"),  # EFA
        "rx_drops",  # EFA
    )
)
"""Congestion, or a fault at the other end, raises these too."""


class Sighting(Struct, frozen=True):
    """A port that was up, and its counters at a time on the monotonic clock."""

    at: float
    counters: dict[str, float]


class Ports:
    def __init__(self, settings: HealthSettings, earlier: Mapping[str, Sighting] | None = None) -> None:
        """`earlier` holds the `sightings` of another process since this node booted."""
        self.summary: tuple[Port, ...] = ()
        self.sightings: dict[str, Sighting] = dict(earlier or {})
        """By the port's path."""
        self._settings = settings
        self._ports: dict[Path, _Port] = {}

    def looks(self) -> Iterator[Look]:
        root = self._settings.infiniband
        while True:
            yield self.look(time.monotonic())
            if not (root and (Path(root).is_dir() or self._ports or self._settings.min_ports)):
                return
            time.sleep(self._settings.interval)

    def look(self, now: float) -> Look:
        """A port is watched from when it is first seen up. One that never is may have no cable."""
        if not self._settings.infiniband:
            return Look(now)
        root = Path(self._settings.infiniband)
        known = {path for path in map(Path, self.sightings) if path.is_relative_to(root)}
        paths = [path for path in sorted({*root.glob("*/ports/*"), *known}) if not self._is_ignored(path)]
        for path in paths:
            if path not in self._ports and (path in known or _is_up(path)):
                self._ports[path] = _Port(path, Policy(self._settings), self.sightings.get(str(path)))
        signs = [sign for port in self._ports.values() for sign in port.signs(now)]
        up = sum(port.is_up for port in self._ports.values())
        if up < (wanted := self._settings.min_ports or 0):
            verb = "is" if up == 1 else "are"
            signs.append(
                Sign("ib_down", "", f"{count(up, 'port')} {verb} up, and health.min_ports is {wanted}")
            )
        self.sightings = {str(path): Sighting(now, port.values) for path, port in self._ports.items()}
        self.summary = tuple(
            Port(_name(path), port.rate) if (port := self._ports.get(path)) else Port(_name(path), None)
            for path in paths
        )
        return Look(now, tuple(signs), tuple(self._gaps(root)))

    def _gaps(self, root: Path) -> Iterator[str]:
        if blind := [_name(path) for path, port in self._ports.items() if port.is_up and not port.values]:
            yield f"no error counter can be read for port {names(blind)}"
        if any((root.parent / "cxi").glob("*")):
            yield "Slingshot ports are not watched"

    def _is_ignored(self, port: Path) -> bool:
        words = (port.parents[1].name, _name(port))
        return any(fnmatchcase(word, each) for word in words for each in self._settings.ignore_devices)


class _Port:
    def __init__(self, path: Path, policy: Policy, earlier: Sighting | None) -> None:
        self.is_up = _is_up(path)
        self.rate = _number(path / "rate") or 0.0
        """At the first look."""
        self.values: dict[str, float] = {}
        """Of the counters that could be read at the last look."""
        self._path = path
        self._policy = policy
        self._earlier = earlier
        self._drops_seen = Counter(_FLAP_WINDOW)
        self._counters = {_DROPS: Counter(_FLAP_WINDOW)}
        for signal, files in (("ib_errors", _ERRORS), ("ib_retransmits", _RETRANSMITS)):
            self._counters |= {name: Counter(policy.rule(signal).window) for name in files}
        self._failures = dict.fromkeys(self._counters, 0)
        self._filled_at: dict[str, float] = {}
        """The rate at which each full counter last rose."""

    def signs(self, now: float) -> Iterator[Sign]:
        was_up, self.is_up, rate = self.is_up, _is_up(self._path), _number(self._path / "rate")
        if not self.is_up:
            yield self._sign("ib_down", f"is down ({_text(self._path / 'state') or 'it has gone'})")
        elif rate and rate < self.rate:
            yield self._sign("ib_slow", f"has gone from {self.rate:g} to {rate:g} Gb/s")
        self._read_counters(now)
        # Not every port has counters, so the drops that were seen count too.
        self._drops_seen.add(now, self._drops_seen.total + (was_up and not self.is_up))
        drops = max(self._drops_seen.rise, self._counters[_DROPS].rise if _DROPS in self.values else 0)
        if drops >= (self._policy.rule("ib_flap").limit or 0):
            yield self._sign(
                "ib_flap", f"has gone down {drops:.0f} times in {_FLAP_WINDOW / MINUTE:g} minutes"
            )
        if errors := self._rate("ib_errors", _ERRORS):
            yield self._sign("ib_errors", f"has {errors:.0f} errors a minute")
        if resent := self._rate("ib_retransmits", _RETRANSMITS):
            yield self._sign("ib_retransmits", f"has {resent:.0f} timeouts and lost packets a minute")
        if self._filled_at:
            full = ", ".join(Path(name).name for name in self._filled_at)
            yield self._sign("ib_saturated", f"can count no more in {full}. Reset that with perfquery -R")

    def _read_counters(self, now: float) -> None:
        """A file that keeps failing is left alone: on some adapters each try writes to the kernel's log."""
        earlier, self._earlier, self.values = self._earlier, None, {}
        for name, counter in self._counters.items():
            if self._failures[name] >= _TRIES:
                continue
            if (value := _number(self._path / name)) is None:
                self._failures[name] += self.is_up
                continue
            self._failures[name], self.values[name] = 0, value
            if earlier and name in earlier.counters and (name != _DROPS or now < earlier.at + _FLAP_WINDOW):
                counter.add(earlier.at, earlier.counters[name])
            counter.add(now, value)
            if value == _TOPS.get(name):
                self._filled_at.setdefault(name, counter.per_minute)
            else:
                self._filled_at.pop(name, None)

    def _rate(self, signal: str, files: tuple[str, ...]) -> float:
        """0 if it is under the limit. Errors that have filled a counter are taken to go on as they were."""
        read = (name for name in files if name in self.values)
        rate = sum(self._filled_at.get(name, self._counters[name].per_minute) for name in read)
        return rate if rate >= (self._policy.rule(signal).limit or 0) else 0.0

    def _sign(self, signal: str, text: str) -> Sign:
        return Sign(signal, _name(self._path), f"port {_name(self._path)} {text}")


def _name(port: Path) -> str:
    return f"{port.parents[1].name}:{port.name}"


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
