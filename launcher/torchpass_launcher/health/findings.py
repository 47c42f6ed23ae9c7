"""From what a source sees at one look to what counts under the policy."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from torchpass_launcher.config.health_policy import ACTING, Policy
from torchpass_launcher.config.settings import MINUTE
from torchpass_launcher.protocol.findings import Finding, Key, topic_of
from torchpass_launcher.wording import printable

_LONGEST_TEXT = 300


@dataclass(frozen=True)
class Sign:
    """Something that is the case now."""

    signal: str
    subject: str
    """The GPU, port or check."""
    text: str
    is_of_gpu: bool = False
    clean_at: float | None = None
    """When it was last seen not to be so, by the monotonic clock."""


@dataclass(frozen=True)
class Look:
    began: float
    signs: tuple[Sign, ...] = ()
    gaps: tuple[str, ...] = ()
    """What cannot be watched, and why."""


class Judge:
    """Of one source's signs. Each becomes a finding once it has lasted for its rule's time."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._since: dict[Key, float] = {}
        self._found: dict[Key, Finding] = {}

    def weigh(self, signs: Iterable[Sign], now: float) -> tuple[tuple[Finding, ...], tuple[str, ...]]:
        """The findings, and the topics of signs that will act if they last."""
        since: dict[Key, float] = {}
        found: dict[Key, Finding] = {}
        suspected = set()
        for sign in signs:
            key, rule = (sign.signal, sign.subject), self._policy.rule(sign.signal)
            since[key] = self._since.get(key, now)
            if now - since[key] < (rule.sustain or 0.0):
                suspected |= {topic_of(*key)} if rule.action in ACTING else set()
            elif rule.action != "ignore":
                doubt = sign.clean_at if rule.taints and rule.action == "fail" else None
                text = printable(sign.text)[:_LONGEST_TEXT]
                # Its first words stay, so that a figure that drifts is not news at each look.
                finding = self._found.get(key) or Finding(*key, text, rule.action, sign.is_of_gpu, doubt)
                is_first_failure = sign.signal == "check" and key not in self._since
                found[key] = replace(finding, is_first_failure=is_first_failure)
        self._since, self._found = since, found
        return tuple(found.values()), tuple(sorted(suspected))


class Series:
    """The recent values of one quantity."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._samples: deque[tuple[float, float]] = deque()

    def add(self, now: float, value: float) -> None:
        self._samples.append((now, value))
        while len(self._samples) > 2 and self._samples[1][0] <= now - self._window:
            self._samples.popleft()

    @property
    def rise(self) -> float:
        return self._samples[-1][1] - self._samples[0][1]

    @property
    def per_minute(self) -> float:
        seconds = max(self._samples[-1][0] - self._samples[0][0], self._window)
        return MINUTE * self.rise / seconds if seconds else 0.0


class Counter(Series):
    """Counts from its first reading on. A reset of the hardware's counter takes nothing away."""

    def __init__(self, window: float = 0.0) -> None:
        super().__init__(window)
        self.total = 0.0
        self._last: float | None = None

    def add(self, now: float, value: float) -> None:
        self.total += 0.0 if self._last is None else max(0.0, value - self._last)
        self._last = value
        super().add(now, self.total)
