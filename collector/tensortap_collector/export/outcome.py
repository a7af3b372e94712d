"""What a destination can answer, whichever transport carried the request."""

import enum
from dataclasses import dataclass
from typing import Protocol

from tensortap_collector.otlp.batch import Signal


@dataclass(frozen=True, slots=True)
class Accepted:
    response: bytes  # a serialised OTLP response, which may report a partial success


@dataclass(frozen=True, slots=True)
class TryLater:
    reason: str
    delay_seconds: float = 0  # the least wait that the destination asked for


class Objection(enum.Enum):
    """What a refusal is about, which decides whether a smaller request could fare better."""

    CONTENT = enum.auto()
    SIZE = enum.auto()
    SIGNAL = enum.auto()
    CREDENTIALS = enum.auto()


@dataclass(frozen=True, slots=True)
class Refused:
    """The same request must not be sent again."""

    reason: str
    objection: Objection


Outcome = Accepted | TryLater | Refused


class Transport(Protocol):
    async def send(self, signal: Signal, payload: bytes) -> Outcome:
        """Send one serialised OTLP request, once."""

    async def close(self) -> None: ...
