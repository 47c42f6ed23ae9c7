"""What a coordinator remembers of asking the queue for spares. Its successor needs none of it."""

from dataclasses import dataclass, field

from torchpass_launcher.protocol.scheduler import SparesWish


@dataclass
class SpareRequests:
    wish: SparesWish | None = None
    """The last that was sent."""
    unanswered: int = 0
    ask_at: float = 0.0
    coming: tuple[str, ...] = ()
    tries: int = 0
    """Submissions since the slots last changed hands."""
    tried_at: float = 0.0
    holders: tuple[str, ...] = ()
    refusal: str = ""
    shunned: tuple[str, ...] = ()
    knows_flags: bool = False
    is_closed: bool = False
    requests_since: dict[int, float] = field(default_factory=dict)
