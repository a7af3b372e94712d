"""Events as verbose log lines."""

from tensortap.logs.logger import Logger
from tensortap.profiler import context
from tensortap.profiler.open_span import OpenSpan

LEVEL_RULE = "Profiler.*=verbose"


def log_event(event: OpenSpan, elapsed_ns: int) -> None:
    shape = event._shape
    # The line belongs to this event, which one from `begin` would not otherwise be.
    token = context.variable.set({context.span_key: event})
    try:
        Logger(f"Profiler.{shape.category}").verbose(
            "%s took %.3f ms",
            shape.name,
            elapsed_ns / 1e6,
            request_id=event._request_id,
            attributes=shape.attributes,
        )
    finally:
        context.variable.reset(token)
