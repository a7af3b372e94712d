"""One thread's way to one receiver, which other threads can pause and stop."""

import threading
import time
from dataclasses import dataclass, field

from tensortap._guard import guard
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
        self._changed = threading.Condition()
        self._pauses = 0
        self._sending = self._stopped = False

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
        """Make one attempt, once the line is not paused."""
        if not self._begin_attempt():
            return TryAgain("stopped")
        outcome: Outcome = Refused("an error in the agent")
        with guard:
            outcome = self._transport.send(payload)
        self._finish_attempt()
        if isinstance(outcome, Refused) and outcome.unauthorized:
            return TryAgain(outcome.reason)  # Someone will mend the token, and want the data.
        return outcome

    def pause(self) -> None:
        """Start no further attempt until `resume`."""
        with self._changed:
            self._pauses += 1

    def settle(self, deadline: float) -> None:
        """While paused, let the attempt in progress finish by `deadline`, or else end it."""
        if not self._wait_for_attempt(deadline - time.monotonic()):
            self._end_attempt(deadline + 1)

    def resume(self) -> None:
        with self._changed:
            self._pauses = max(self._pauses - 1, 0)
            self._changed.notify_all()

    def stop(self, deadline: float) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self._end_attempt(deadline)

    def hang_up(self) -> None:
        """For the sending thread. Like an attempt, this must not meet a fork."""
        began = self._begin_attempt()
        with guard:
            self._transport.disconnect()
        if began:
            self._finish_attempt()

    def _begin_attempt(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or not self._pauses)
            self._sending = not self._stopped
            return self._sending

    def _finish_attempt(self) -> None:
        with self._changed:
            self._sending = False
            self._changed.notify_all()

    def _wait_for_attempt(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._sending, timeout)

    def _end_attempt(self, deadline: float) -> None:
        # Repeated, because an attempt that was just starting connects again.
        self._transport.disconnect()
        while not self._wait_for_attempt(0.01) and time.monotonic() < deadline:
            self._transport.disconnect()
