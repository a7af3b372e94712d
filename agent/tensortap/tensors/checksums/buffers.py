"""Tells a model's constant buffers from its state, and finds the constant that is damaged.

Nothing declares which a buffer is. Caches, counters and running statistics change by design, some
only on a rare input. So a change is a fault only where the buffer's kind rules it out, or where
a buffer that steps had left alone turns wholly zero and stays so.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tensortap.tensors.checksums.scan import Checksum, Kind, Parameter

# After so many steps a state would have moved. The count is of those that ended with a slice.
_STEPS_TO_SETTLE = 2


@dataclass(slots=True)
class _History:
    latest: Checksum
    since: int  # the count of steps when it took this value
    constant: bool  # as far as is known
    changes: bool = False  # by design
    zeroed: bool = False  # but that has yet to last


class BufferChecksums:
    """Learns which of a model's buffers are constants, and reports damage to those.

    It outlives announced updates, since what a buffer has shown of itself stays true.
    """

    def __init__(self, on_damage: Callable[[Checksum], None]) -> None:
        self._on_damage = on_damage
        self._histories: dict[str, _History] = {}
        self.steps = 0
        self.constants: tuple[Checksum, ...] = ()  # those to compare with other replicas'

    def is_state(self, buffer: Parameter) -> bool:
        """Whether nothing more can be learnt from reading it."""
        history = self._histories.get(buffer.name)
        return buffer.kind is Kind.UNKNOWN and history is not None and history.changes

    def enter(self, checksums: Iterable[Checksum], *, announced: bool = False) -> None:
        for now in checksums:
            if history := self._histories.get(now.name):
                self._follow(history, now, announced)
            else:
                constant = now.kind is not Kind.UNKNOWN
                self._histories[now.name] = _History(now, self.steps, constant)
        self.constants = tuple(
            one.latest
            for one in self._histories.values()
            if one.constant and not (one.changes or one.zeroed)
        )

    def _follow(self, history: _History, now: Checksum, announced: bool) -> None:
        before, history.latest = history.latest, now
        zeroed = now.value == 0 != before.value and now.place.shape == before.place.shape
        if now.kind is Kind.UNKNOWN:
            self._follow_unknown(history, before, zeroed=zeroed and not announced)
        elif zeroed:  # even in an update, which may reload the parameters and forget the buffers
            self._on_damage(now)
        elif now.value != before.value:
            if now.kind is Kind.ROTARY or announced:
                history.changes = True
            elif now.place == before.place and before.value:
                self._on_damage(now)

    def _follow_unknown(self, history: _History, before: Checksum, *, zeroed: bool) -> None:
        now = history.latest
        if zeroed and history.constant:
            history.zeroed, history.since = True, self.steps
        elif now != before:  # Also a write of the same value shows that it is a state.
            history.changes = True
        elif self.steps - history.since >= _STEPS_TO_SETTLE:
            history.constant = True
            if history.zeroed:
                history.zeroed = False
                self._on_damage(now)
