"""The way of errors: each is encoded by its own thread, and is on disk when `put` returns."""

from collections.abc import Callable, Sequence
from typing import Generic

from tensortap._guard import guard
from tensortap.delivery.lane import MAX_BATCH_BYTES, Encode, Lane, Record
from tensortap.delivery.spool.journal import Journal


class ErrorLane(Generic[Record]):
    """What the `journal` cannot take goes through `lane`, in memory."""

    def __init__(
        self,
        lane: Lane[Record],
        journal: Journal | None,
        encoders: Sequence[Encode[Record]],
        wake: Callable[[], None],
    ) -> None:
        self.lane, self.journal = lane, journal
        self._encoders, self._wake = encoders, wake

    def put(self, record: Record) -> None:
        """This takes no lock, so that signal handlers may call it."""
        if journal := self.journal:
            with guard:
                for encode in self._encoders:
                    (encoded,) = encode([record])
                    if len(encoded) <= MAX_BATCH_BYTES:
                        if journal.append(encoded):
                            return
                        break
        self.lane.put(record)

    def work(self, *, flushing: bool) -> None:
        journal, sender = self.journal, self.lane.sender
        if journal is None or sender is None or journal.is_empty:
            return
        # While the sender is busy the file grows, so a storm makes few, large requests.
        if flushing or not sender.call_when_idle(self._wake):
            journal.cut()
        journal.take(sender.put_file)
        if not journal.is_empty:
            sender.call_when_idle(self._wake)
