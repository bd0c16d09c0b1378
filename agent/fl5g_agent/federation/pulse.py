"""What the trainer tells the agent about itself, as a line of JSON every second or so."""

import msgspec

STARVED = (
    "the trainer is starved of CPU, with under a fifth of a core; it carries on, and sits out any round "
    "whose deadline it misses"
)


class Pulse(msgspec.Struct):
    connected: bool = False
    last_contact: float | None = None
    certificate_expires: float | None = None
    training: bool = False
    pinned: bool = False
    messages: int = 0
    stalled: bool = False
    error: str | None = None
