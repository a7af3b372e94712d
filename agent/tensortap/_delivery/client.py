"""Sends batches to one OTLP receiver from one thread, and never during a fork.

gRPC hangs or aborts a child that is forked in the middle of a request, or while a channel closes.
This is for the whole process, since an agent also sends while it starts and stops.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensortap._base.forks import reset_in_child
from tensortap._base.guard import guard
from tensortap._delivery.batch import Batch, halves
from tensortap._delivery.destination import Destination
from tensortap._delivery.transport import (
    Accepted,
    Outcome,
    Refused,
    Transport,
    TryAgain,
    transport_to,
)

_FORK_PATIENCE = 0.25  # for attempts to finish by themselves
_ENDING_TIME = 1.0  # after that

_changed = threading.Condition()
_forking: set[int] = set()  # threads
_busy: list["ForkBarrier"] = []  # once for each thread that is in its transport


class ForkBarrier:
    """One thread's. `disconnect` ends the attempt in progress, from any thread."""

    def __init__(self, disconnect: Callable[[], None]) -> None:
        self._disconnect = disconnect
        self._stopped = False

    @contextmanager
    def one(self) -> Iterator[bool]:
        """Wait out any fork, and give whether the block may send, which it may until `stop`."""
        with _changed:
            _changed.wait_for(lambda: not _forking)
            allowed = not self._stopped
            _busy.append(self)
        try:
            yield allowed
        finally:
            self._leave()

    def stop(self, deadline: float) -> None:
        """End the attempt in progress. An idle connection is for its own thread to close."""
        self._stopped = True
        self._end(deadline)

    def _end(self, deadline: float) -> None:
        # Repeated, because an attempt that was just starting connects again.
        while self._join():
            try:
                self._disconnect()
            finally:
                self._leave()
            with _changed:
                _changed.wait_for(lambda: self not in _busy, 0.01)
            if time.monotonic() >= deadline:
                return

    def _join(self) -> bool:
        """Only during an attempt, for which any fork is still waiting."""
        with _changed:
            if is_busy := self in _busy:
                _busy.append(self)
            return is_busy

    def _leave(self) -> None:
        with _changed:
            if self in _busy:  # In a child that this thread forked, it is not.
                _busy.remove(self)
            _changed.notify_all()


def _before_fork() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.wait_for(lambda: not _busy, _FORK_PATIENCE)
        late = set(_busy)
    deadline = time.monotonic() + _ENDING_TIME
    for attempts in late:
        with guard:
            attempts._end(deadline)


def _after_fork_in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _busy.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)
reset_in_child(_after_fork_in_child)


_SMALL = 1024  # bytes; a receiver that finds this too large has another reason


@dataclass(slots=True)
class Delivery:
    """How far one batch has come, so that a retry leaves out the parts that were settled."""

    parts: list[Batch] = field(repr=False)  # still to send, the next one last
    refused: int = 0  # records
    reason: str = ""


class Client:
    def __init__(self, destination: Destination, transport: Transport | None = None) -> None:
        self.destination = destination
        self._transport = transport or transport_to(destination)
        self.attempts = ForkBarrier(self._transport.disconnect)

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
