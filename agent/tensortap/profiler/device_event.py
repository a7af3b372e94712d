"""An event that also times the GPU work queued inside it."""

import functools
from types import TracebackType
from typing import Self

from tensortap._agent import Agent
from tensortap._guard import guard
from tensortap.profiler.event import Event, hold_weakly
from tensortap.profiler.span import EndedEvent
from tensortap.profiler.timings import Timer, start_timer
from tensortap_proto import attributes as names


class DeviceEvent(Event):
    __slots__ = ("__weakref__", "_timer")

    _timer: Timer | None

    def __enter__(self, make_current: bool = True) -> Self:
        if self._agent is not None:
            return super().__enter__(make_current)
        self._timer = None
        super().__enter__(make_current)
        if self._agent is not None:
            with guard:
                self._timer = start_timer()
            if self._timer is not None and not make_current:
                hold_weakly(self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._token is not None:
            self.end(error=error)
        super().__exit__(None, None, None)

    def _cut_short(self) -> None:
        self._timer = None  # Only its own thread may touch its stream.
        super()._cut_short()

    def _hand_over(self, agent: Agent, ended: EndedEvent) -> None:
        timer, self._timer = self._timer, None
        # A failure goes out at once, and may have left the GPU unusable.
        if timer is not None and ended.error is None:
            with guard:
                if timer.stop():
                    agent.timings.add(timer, functools.partial(_deliver, agent, ended))
                    return
        agent.record_event(ended)


def _deliver(agent: Agent, ended: EndedEvent, elapsed_ns: int | None) -> None:
    if elapsed_ns is not None:
        shape = ended.shape.with_attributes({names.DEVICE_DURATION: elapsed_ns})
        ended = ended._replace(shape=shape)
    agent.record_event(ended)
