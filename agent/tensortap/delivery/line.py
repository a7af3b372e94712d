"""One thread's way to one receiver."""

from dataclasses import dataclass, field

from tensortap._guard import guard
from tensortap.delivery.attempts import Attempts
from tensortap.delivery.batch import Batch, halves
from tensortap.delivery.destination import Destination
from tensortap.delivery.transport import (
    Accepted,
    Outcome,
    Refused,
    Transport,
    TryAgain,
    transport_to,
)

_SMALL = 1024  # bytes; a receiver that finds this too large has another reason


@dataclass(slots=True)
class Delivery:
    """How far one batch has come, so that a retry leaves out the parts that were settled."""

    parts: list[Batch] = field(repr=False)  # still to send, the next one last
    refused: int = 0  # records
    reason: str = ""


class Line:
    def __init__(self, destination: Destination, transport: Transport | None = None) -> None:
        self.destination = destination
        self._transport = transport or transport_to(destination)
        self.attempts = Attempts(self._transport.disconnect)

    def deliver(self, delivery: Delivery) -> TryAgain | None:
        """Send what is left of a batch, halving what is too large. None means that it is done."""
        while delivery.parts:
            part = delivery.parts[-1]
            outcome = self.send(part.payload)
            if isinstance(outcome, TryAgain):
                return outcome
            delivery.parts.pop()
            if isinstance(outcome, Accepted):
                refused = min(outcome.rejected, part.records)
            elif outcome.too_large and (both := halves(part.payload)):
                delivery.parts += reversed(both)
                continue
            else:
                refused = part.records
                if outcome.too_large and len(part.payload) < _SMALL:
                    refused += sum(other.records for other in delivery.parts)
                    delivery.parts.clear()
            if refused:
                delivery.refused += refused
                delivery.reason = outcome.reason
        return None

    def send(self, payload: bytes) -> Outcome:
        """Make one attempt, once no thread is forking."""
        outcome: Outcome = Refused("an error in the agent")
        with self.attempts.one() as allowed, guard:
            outcome = self._transport.send(payload) if allowed else TryAgain("stopped")
        if isinstance(outcome, Refused) and outcome.unauthorized:
            return TryAgain(outcome.reason)  # Someone will mend the token, and want the data.
        return outcome

    def hang_up(self) -> None:
        """For the sending thread. Like an attempt, this must not meet a fork."""
        with self.attempts.one(), guard:
            self._transport.disconnect()
