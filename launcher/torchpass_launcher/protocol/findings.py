"""A health signal that counts under the policy, as an agent reports it to the coordinator."""

from msgspec import Struct

from torchpass_launcher.config.health_policy import ACTING, severity
from torchpass_launcher.config.settings import HealthAction, HealthSettings

Key = tuple[str, str]


class Port(Struct, frozen=True):
    name: str
    rate: float | None
    """In Gb/s, when it was first seen up. None if it never was."""


class Finding(Struct, frozen=True):
    signal: str
    subject: str
    text: str
    action: HealthAction
    is_of_gpu: bool = False
    tainted_since: float | None = None
    """From when on the GPU's results are in doubt, by its node's monotonic clock."""
    is_confirmed: bool = False
    """A coordinator has ruled out noise."""
    is_replaced: bool = False
    """A spare GPU has taken this one's place, for all but the workers that are running."""
    is_first_failure: bool = False
    """Of a check, whose next run has not ended yet."""

    @property
    def key(self) -> Key:
        return self.signal, self.subject

    @property
    def topic(self) -> str:
        return topic_of(*self.key)

    @property
    def acts(self) -> bool:
        return self.action in ACTING

    @property
    def urgency(self) -> tuple[bool, int]:
        return self.action != "fail", severity(self.signal)


def time_for_retry(finding: Finding, settings: HealthSettings) -> float:
    """A check that has failed once may pass next time. If that run takes longer than this, it is stuck."""
    timeouts = (check.timeout for check in settings.checks if check.name == finding.subject)
    return settings.interval + max(timeouts, default=0.0) if finding.is_first_failure else 0.0


def topic_of(signal: str, subject: str) -> str:
    """Equal for findings on two nodes that may have one cause."""
    return f"check {subject}" if signal == "check" else signal
