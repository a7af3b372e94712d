"""The repeats of one error, and the record that stands for them."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensortap.logs.record import LogRecord, Severity
from tensortap.profiler.span import Attributes, SpanEvent, SpanRecord
from tensortap_proto import attributes as names

Sample: TypeAlias = LogRecord | SpanRecord  # A span has no event, or just its exception.

_MAX_EXAMPLE = 200


@dataclass(slots=True, eq=False)
class Fold:
    group: Hashable
    size: int
    mixed_at: str | None  # the place whose errors these are, if they have nothing else in common
    sample: Sample | None = None  # the first occurrence, which went out on its own
    idle: bool = False
    count: int = 0
    first_ns: int = 0
    last_ns: int = 0
    request_ids: dict[str, None] = field(default_factory=dict)

    def take(self) -> Sample:
        """Return the record for the repeats so far, and start counting again."""
        sample, now = self.sample, self.last_ns
        assert sample is not None
        repeats, self.count = self.count, 0
        request_ids, self.request_ids = tuple(self.request_ids), {}
        tally: dict[str, Any] = {names.ERROR_COUNT: repeats, names.ERROR_FIRST_TIME: self.first_ns}
        if request_ids:
            tally[names.REQUEST_ID] = request_ids

        if self.mixed_at is not None:
            # An issue of their own, since it would be wrong to add them to the sample's.
            example = sample.message if isinstance(sample, LogRecord) else sample.error or ""
            message = (
                f"Error storm in {self.mixed_at}, with too many different messages to keep\n"
                f"One of them: {example[:_MAX_EXAMPLE]}"
            )
            tally[names.FINGERPRINT] = ("storm", self.mixed_at)
            return LogRecord(now, Severity.ERROR, message, {names.CATEGORY: "tensortap", **tally})
        if isinstance(sample, LogRecord):
            return LogRecord(now, sample.severity, sample.message, _impersonal(sample) | tally)
        events = [SpanEvent(e.name, now, _impersonal(e) | tally) for e in sample.events]
        attributes: Attributes = _impersonal(sample) | ({} if events else tally)
        return dataclasses.replace(
            sample, start_ns=now, end_ns=now, attributes=attributes, events=events
        )


def _impersonal(record: Sample | SpanEvent) -> dict[str, Any]:
    return {key: value for key, value in record.attributes.items() if key != names.REQUEST_ID}
