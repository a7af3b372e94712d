"""TensorRT's IProfiler."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tensortap import _agent
from tensortap._guard import count, guard
from tensortap.integrations.tensorrt.bindings import trt
from tensortap.models.model import labels
from tensortap.profiler import clock, context
from tensortap.profiler.api import event
from tensortap.profiler.span import SpanRecord
from tensortap_proto import attributes as names

_MOST_LAYERS = 16_384

# The names and nanoseconds reported in the open run.
_run: ContextVar[list[tuple[str, int]] | None] = ContextVar("tensortap.tensorrt", default=None)


class Profiler(trt.IProfiler):  # type: ignore[misc]
    """Records each layer's time as a `node` span under the open event.

    TensorRT gives durations only, after the layers have run. Inside `run` the spans are laid end
    to end; elsewhere each ends when it is reported. `forward_to` is another IProfiler.
    """

    def __init__(self, *, forward_to: Any = None) -> None:
        trt.IProfiler.__init__(self)
        self._next = forward_to

    @contextmanager
    def run(self, name: str = "tensorrt.execute", /, **keywords: Any) -> Iterator[None]:
        """Make an execution one span, with its layers under it. Keywords are those of `event`."""
        layers: list[tuple[str, int]] = []
        with event("session", name, **keywords):
            token = _run.set(layers)
            try:
                yield
            finally:
                _run.reset(token)
                with guard:
                    _record(layers)

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        with guard:
            layers = _run.get()
            if not 0 <= ms < math.inf or len(layers or ()) >= _MOST_LAYERS:
                count("tensorrt.layers_dropped")
            elif layers is None:
                _record([(layer_name, round(ms * 1e6))])
            else:
                layers.append((layer_name, round(ms * 1e6)))
        if self._next is not None:
            with guard:
                self._next.report_layer_time(layer_name, ms)


def _record(layers: Sequence[tuple[str, int]]) -> None:
    if (agent := _agent.running) is None:
        return
    attributes = {names.CATEGORY: "node", **labels(context.model.get())}
    parent = context.current_parent()
    start = clock.now_ns() - sum(duration for _, duration in layers)
    for name, duration in layers:
        agent.record_span(SpanRecord(name, start, start + duration, parent, attributes))
        start += duration
