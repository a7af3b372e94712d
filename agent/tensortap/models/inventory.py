"""Tells the collector what is loaded here.

Each message is the whole list, so the latest one is the truth, whatever was lost before it.
"""

import threading
import time
from collections.abc import Callable, Sequence

from tensortap import _agent
from tensortap.models.model import Key, Model, labels
from tensortap.profiler.clock import now_ns
from tensortap.profiler.span import AttributeValue, SpanEvent, SpanRecord
from tensortap_proto import attributes as names

_LISTED_OUTPUTS = 64


class Inventory:
    """A source that sends after a change, to each new agent, and regularly while any is loaded."""

    def __init__(self, models: Callable[[], Sequence[Model]]) -> None:
        self._models = models
        self._lock = threading.RLock()
        self._told: _agent.Agent | None = None  # the agent that has had a list, or is owed one
        self._left: _agent.Agent | None = None
        self._listed: list[Key] = []
        self._due = 0.0

    def note_change(self) -> None:
        with self._lock:
            self._told, self._due = _agent.running, 0.0
            _agent.add_source(self)

    def tick(self) -> None:
        with self._lock:
            agent, models = _agent.running, self._models()
            if agent is None or agent is self._left:
                return
            if agent is self._told:
                # A watched model can be collected without a word to the registry.
                changed = [model._key for model in models] != self._listed
                due = changed or time.monotonic() >= self._due
            else:
                due = bool(models)
            if due:
                self._send(agent, models)
            if not models:
                self._told = None
                _agent.remove_source(self)

    def drain(self, deadline: float) -> bool:
        self.tick()
        return True

    def leave(self) -> None:
        """Say that this worker holds nothing, because its agent is about to stop."""
        with self._lock:
            agent = self._left = _agent.running
            if agent and (agent is self._told or self._models()):
                self._send(agent, ())

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def _send(self, agent: _agent.Agent, models: Sequence[Model]) -> None:
        self._told, self._listed = agent, [model._key for model in models]
        self._due = time.monotonic() + names.INVENTORY_SECONDS
        now, events = now_ns(), [_event(model) for model in models]
        attributes = {names.CATEGORY: "session"}
        agent.record_span(SpanRecord(names.INVENTORY_SPAN, now, now, None, attributes, events))


def _event(model: Model) -> SpanEvent:
    attributes: dict[str, AttributeValue] = {**labels(model._key)}
    attributes[names.MODEL_PROVIDERS] = model.providers
    attributes[names.MODEL_OUTPUTS] = model.outputs[:_LISTED_OUTPUTS]
    return SpanEvent(model.name, model._since_ns, attributes)
