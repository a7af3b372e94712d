"""The trace of an engine's step: `NAME.step`, with a span for each of the engine's calls in it.

They are ordinary events. An engine makes hundreds a second from values that are known to be plain,
so they are built directly, without `event`'s checks of its arguments.
"""

from collections.abc import Sequence
from typing import Any

from tensortap._base import context
from tensortap._base.records import Shape
from tensortap._base.values import clean_attributes
from tensortap._core.models import labels
from tensortap._core.step import ModelKey, Step
from tensortap.profiler.api import event
from tensortap.profiler.event import Event
from tensortap_proto import attributes as names


class StepTrace:
    """Follows one step at a time."""

    def __init__(self, engine: str) -> None:
        self._engine, self._name = engine, f"{engine}.step"
        self._labels: tuple[ModelKey | None, dict[str, Any]] = None, {}
        self._calls: dict[str, Shape] = {}  # by method
        self._attributes: dict[str, Any] = {}
        self._span: Event | None = None
        self._call: Event | None = None

    def begin(self, step: Step, model: ModelKey, new_requests: Sequence[str]) -> None:
        """This makes the span the step's parent."""
        if model is not self._labels[0]:
            self._labels = model, clean_attributes(labels(model))
        attributes = self._attributes = self._labels[1].copy()
        if step.load is not None:
            attributes[names.STEP_REQUESTS] = len(step.request_ids)
            attributes[names.STEP_TOKENS] = step.load
        # Listing every request in every step would dwarf all other telemetry.
        if new_requests:
            new = list(dict.fromkeys(new_requests))
            attributes |= clean_attributes({names.STEP_NEW_REQUEST_IDS: new})
        shape = Shape("session", self._name, attributes)
        span = self._span = Event()._prepare(shape, None).__enter__(False)
        step.parent = context.identify(span, None)

    def begin_call(self, step: Step, method: str) -> None:
        if (shape := self._calls.get(method)) is None:
            shape = self._calls[method] = event("op", f"{self._engine}.{method}")._shape
        self._call = Event()._prepare(shape, step.parent).__enter__()

    def end_call(self, error: BaseException | None) -> None:
        call, self._call = self._call, None
        if call:
            call.__exit__(None if error is None else type(error), error, None)

    def end(self, step: Step, error: BaseException | None) -> None:
        span, self._span, attributes = self._span, None, self._attributes
        if span and span.is_recording():  # so nothing else reads its attributes yet
            # Only now, since an engine may learn these during the step.
            if step.phase is not None:
                attributes[names.STEP_PHASE] = step.phase
            if step.queued is not None:
                attributes[names.STEP_QUEUED] = step.queued
            if step.kv_cache_usage is not None:
                attributes[names.STEP_KV_CACHE_USAGE] = step.kv_cache_usage
            span.end(error=error)
